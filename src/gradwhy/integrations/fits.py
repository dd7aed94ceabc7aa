"""What the callbacks share: one run over any number of fits."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from gradwhy import config
from gradwhy.api.results import Report
from gradwhy.api.watch import Run, Watch, load, watch
from gradwhy.errors import InputError
from gradwhy.integrations.series import Series
from gradwhy.launch.options import DEFAULT_BUDGET
from gradwhy.observe.hooks.patches import Patches
from gradwhy.observe.process import attach
from gradwhy.present.history import History


class Fits:
    def __init__(self, keep: tuple[str, ...], every: int, budget: str | int, save: str | None) -> None:
        watch(None, keep, every, budget)  # bad arguments fail on the line that has them
        self.settings = keep, every, budget, save
        self.running = False
        self._watch: Watch | None = None
        self._first_rank = True
        self._patches = Patches()
        self._series = Series()
        self._earlier_file = _modified(save)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a spawned process, has the settings and a run of its own."""
        return Fits, self.settings

    @property
    def run(self) -> Run:
        save = self.settings[-1]
        if self._watch is not None:
            return self._watch
        if save is not None and _modified(save) not in (None, self._earlier_file):
            return load(save)  # a child process did the training
        raise InputError(
            "this callback has seen no training; if that runs in spawned processes, pass `save` to read it from here"
        )

    def start(self, first_rank: bool) -> None:
        if self._watch is None:
            keep, every, budget, save = self.settings
            self._watch = watch(None, keep, every, budget, save if first_rank else None)  # a file holds one run
        self._watch.start()
        self.running, self._first_rank = True, first_rank

    def stop(self, error: BaseException | None = None) -> None:
        if self.running and self._watch is not None:
            self.running = False
            self._patches.undo()
            self._watch._stop(error)
            if error is not None:
                self.show(only_problems=True)  # they may well explain the exception

    def show(self, only_problems: bool = False) -> None:
        if self._watch is None or not self._prints:
            return
        try:
            if (report := self._watch.report).verdict == "problems" or not only_problems:
                print(report)
        except Exception as error:  # the user's next line may be the one that saves the model
            print(f"there is no report, because gradwhy itself failed: {error!r}", file=sys.stderr)

    @property
    def _prints(self) -> bool:
        return self._first_rank and not attach.attached  # `gradwhy run` prints a report of its own

    def stop_if_raised_by(self, owner: object, *methods: str, unless: tuple[type[Exception], ...] = ()) -> None:
        """For a library with no event for an exception. The class is patched, as the object may get pickled."""

        def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)
            def call(instance: object, /, *args: Any, **kwargs: Any) -> Any:
                try:
                    return method(instance, *args, **kwargs)
                except BaseException as error:
                    if instance is owner and not isinstance(error, unless):
                        self.stop(error)
                    raise

            return call

        for name in methods:
            if hasattr(type(owner), name):
                self._patches.set(type(owner), name, guarded(getattr(type(owner), name)))

    def new_figures(self) -> dict[str, float]:
        """For a logger: empty unless something has been measured since the last call."""
        if self._watch is None or not self._first_rank:
            return {}
        return self._series.advance(*self._watch._latest_figures())


class BaseCallback:
    """The arguments and the results of a callback. It comes before the library's class among the bases."""

    def __init__(
        self,
        keep: str | Iterable[str] | None = None,
        every: int = 1,
        budget: str | int = DEFAULT_BUDGET,
        save: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self._fits = Fits(config.globs(keep, "keep"), every, budget, None if save is None else os.path.abspath(save))

    @property
    def report(self) -> Report:
        return self._fits.run.report

    @property
    def history(self) -> History:
        return self._fits.run.history


def _modified(path: str | None) -> int | None:
    return os.stat(path).st_mtime_ns if path is not None and os.path.exists(path) else None
