"""Watch training from inside a program: a notebook, a test or a callback."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import msgspec

from gradwhy import config, observe, store
from gradwhy.api import frameworks
from gradwhy.api.results import Report
from gradwhy.diagnose import expectations
from gradwhy.errors import InputError, UnsupportedError
from gradwhy.evidence import Evidence, RunEnding
from gradwhy.launch.options import DEFAULT_BUDGET, Options, parse_size
from gradwhy.observe.observer import BaseObserver
from gradwhy.observe.process import endings
from gradwhy.observe.recording.recorder import Recorder
from gradwhy.present.history import History
from gradwhy.runs import reading
from gradwhy.store.buffer import FIGURES


class Run:
    """A report and a history. Each is worked out when it is asked for, from what has been recorded until then."""

    def __init__(self, recording: Callable[[], reading.Recording]) -> None:
        self._recording = recording

    @property
    def report(self) -> Report:
        return Report(self._recording().report())

    @property
    def history(self) -> History:
        return self._recording().history()

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_()


class Watch(Run):
    """A run in this process. Use it in a `with`, or call `start` and `stop`; it carries on if it is started again."""

    def __init__(self, framework: str, models: list[Any], options: Options) -> None:
        self._framework = framework
        self._models = models
        self._recorder = Recorder(options)
        self._observer: BaseObserver | None = None
        self._running = False

    def start(self) -> Self:
        if not self._running:
            try:
                framework = observe.load(self._framework)
            except UnsupportedError as error:
                self._recorder.evidence.unsupported, self._recorder.evidence.ending = [str(error)], "finished"
                return self
            endings.note(self._recorder.evidence, RunEnding())
            self._recorder.resume()
            observer = self._observer = self._observer or framework.new_observer(self._recorder)
            framework.join(observer)
            observer.keep_only(self._models)
            self._models, self._running = [], True
        return self

    def stop(self) -> None:
        self._stop(None)

    def _stop(self, error: BaseException | None) -> None:
        if self._running and self._observer is not None:
            self._running = False
            self._observer.stop()
            self._recorder.finish(endings.note(self._recorder.evidence, endings.of(error)))

    @property
    def _time(self) -> int:
        return self._recorder.evidence.time

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop(error)

    def _recording(self) -> reading.Recording:
        recorder, observer, options = self._recorder, self._observer, self._recorder.options
        if observer is None and not recorder.evidence.unsupported:
            raise InputError("this run has not begun: use `with gradwhy.watch() as run:`, or call `run.start()`")
        if self._running and observer is not None:
            observer.guard.run(observer.bring_up_to_date)
            if recorder.has_trained:
                recorder.write()
        buffer: store.Buffer = recorder.buffer.frozen()
        if options.save is not None and recorder.has_trained:
            buffer = store.LazyBuffer(Path(options.save), options.run, recorder.process, buffer.figures())
        evidence = msgspec.msgpack.decode(store.encode(recorder.evidence), type=Evidence)  # training may be changing it
        return reading.Recording([(evidence, buffer)], config.Config(**options.settings))

    def _latest_figures(self) -> tuple[int, dict[str, dict[str, float]]]:
        """The last step that was measured, and its figures by parameter, without the cost of a diagnosis."""
        evidence, recorded = self._recorder.evidence, self._recorder.buffer.figures()
        if not recorded:
            return -1, {}
        step = max(recorded)
        rows = zip(recorded[step].parameters.tolist(), recorded[step].values.tolist(), strict=True)
        return step, {
            evidence.name_of(evidence.parameters[number]): dict(zip(FIGURES, row, strict=True))
            for number, row in rows
            if number in evidence.parameters
        }

    def __repr__(self) -> str:
        return "<gradwhy run, not started>" if self._observer is None else self._opening() or super().__repr__()

    def _repr_html_(self) -> str | None:
        return None if self._observer is None or self._opening() else super()._repr_html_()

    def _opening(self) -> str:
        """A cell that ends in `start()` should not be told that no training was seen."""
        return "<gradwhy run, watching>" if self._running and not self._recorder.evidence.time else ""


def watch(
    model: Any = None,
    keep: str | Iterable[str] | None = None,
    every: int = 1,
    budget: str | int = DEFAULT_BUDGET,
    save: str | os.PathLike[str] | None = None,
) -> Watch:
    """Watch the training that runs inside `with gradwhy.watch() as run:`.

    All models and optimizers are found by themselves; `model`, or a list of them, only narrows what `keep` matches.
    `keep` names parameters, by globs, to copy exactly every `every` updates. The copies stay within `budget` by
    thinning out, unless `save` names a file for the run.
    """
    models = list(model) if isinstance(model, list | tuple) else [] if model is None else [model]
    framework = frameworks.choose("watch()", models)
    if isinstance(every, bool) or not hasattr(every, "__index__") or every < 1:
        raise InputError(f"every must be a whole number of at least 1, not {every!r}")
    if save is not None:
        if os.path.isdir(save):
            raise InputError(f"cannot write {save}: it is a folder")
        store.check_target(Path(save))
    options = Options(
        run=os.urandom(16).hex(),
        save=None if save is None else os.path.abspath(save),
        settings=config.load(Path())._asdict(),
        history=True,
        keep=config.globs(keep, "keep"),
        every=int(every),
        budget=parse_size(budget),
    )
    return Watch(framework, models, options)


def load(path: str | os.PathLike[str]) -> Run:
    """Open a saved run, finished or not. It needs no framework."""
    recording = reading.open_path(Path(path))
    return Run(lambda: recording)


def assert_learns(train: Callable[[], object], frozen: str | Iterable[str] = ()) -> Report:
    """Call `train()`, and fail with the report unless every parameter learned and those in `frozen` stood still."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    if not callable(train):
        raise InputError(f"assert_learns takes the function that trains, not {type(train).__name__}: leave out the ()")
    globs = config.globs(frozen, "frozen")
    run = watch()
    try:
        with run:
            _alive = train()  # a model that it returns can still be inspected when watching stops
    except Exception as error:
        if run.report.verdict == "problems":
            error.add_note(f"\n{run.report}")
        raise
    recording = run._recording()
    settings = recording.config._replace(ignore_parameters=(*recording.config.ignore_parameters, *globs))
    diagnosis = recording._replace(config=settings).report()
    if complaints := expectations.unmet(diagnosis, globs, settings):
        raise AssertionError("\n".join([*complaints, "", repr(Report(diagnosis))]))
    return Report(diagnosis)
