"""The trial that tapes one early forward pass, examines it, and ends."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwhy.evidence import Site
from gradwhy.evidence.trials import Probe, Scale
from gradwhy.observe.collector import Backward
from gradwhy.observe.collectors.trial import TrialCollector
from gradwhy.observe.loop import Loop
from gradwhy.observe.source import sites
from gradwhy.observe.torch import ops
from gradwhy.observe.torch.trials import dependence, functions
from gradwhy.observe.torch.trials.moments import Moments
from gradwhy.observe.torch.trials.replay import Replay
from gradwhy.observe.torch.trials.tape import Tape, UnrepeatableError
from gradwhy.observe.torch.trials.taps import Taps, found_in, is_dense

MAX_FEATURES = 256
MAX_FUNCTIONS = 8
MAX_INPUTS = 8


class _Input(NamedTuple):
    key: str
    slot: int
    site: Site | None
    earlier: Tensor | None  # what it was one step before


class Prober(Taps):
    def __init__(self, loop: Loop, trial: TrialCollector) -> None:
        super().__init__(loop, trial)
        self._tape: Tape | None = None
        self._inputs: list[_Input] = []
        self._earlier: dict[str, Tensor] = {}
        self._moments: dict[str, Moments] = {}
        self._predictions: dict[int, Tensor] = {}  # by their entries on the tape
        self._output: dict[int, Tensor] = {}  # the last model's, which stands in if the loss is of no known kind
        self._loss: tuple[str, Tensor, Site | None] | None = None  # its name, its targets and its line
        self._calls: dict[Any, functions.Call] = {}
        self._batch_sizes: set[int] = set()

    @property
    def _is_due(self) -> bool:
        return self._evidence.steps >= self._change.step and self._trial.record.probe is None

    def install(self) -> None:
        super().install()
        guard, apply = self._loop.guard, vars(torch.autograd.Function)["apply"].__func__
        guard.patches.set(torch.autograd.Function, "apply", classmethod(guard.around(apply, self._applying)))
        guard.wrap(torch.utils.data.DataLoader, "__iter__", lambda loader: self._batch_sizes.add(loader.batch_size))

    def _applying(self, function: Any, *args: Any, **kwargs: Any) -> None:
        is_new = self._is_due and function not in self._calls and len(self._calls) < MAX_FUNCTIONS and not kwargs
        if is_new and torch.is_grad_enabled() and functions.is_users(function):
            if any(isinstance(each, Tensor) and each.requires_grad for each in args):
                self._calls[function] = functions.Call(function, functions.copied(args), sites.here().site())

    def _note_scale(self, key: str, tensor: Tensor) -> None:
        if tensor.is_floating_point() and tensor.dim():
            (self._moments.get(key) or self._moments.setdefault(key, Moments(tensor))).add(tensor)

    def given(self, key: str, tensor: Tensor) -> Tensor:
        if self._tape is None and not torch.is_grad_enabled():
            return tensor
        self._note_scale(key, tensor)
        if not self._is_due:
            self._earlier[key] = tensor.clone()
            return tensor
        self._tape = self._tape or Tape()
        if len(self._inputs) < MAX_INPUTS and (slot := self._tape.add_input(tensor)) is not None:
            self._inputs.append(_Input(key, slot, sites.here().site(), self._earlier.get(key)))
        return tensor

    def returned(self, output: Any) -> None:
        tensors = [tensor for tensor in found_in(output) if tensor.requires_grad and tensor.dim() and is_dense(tensor)]
        if self._tape is not None and tensors:
            self._output = {self._tape.mark(tensors[0]): tensors[0].detach().to("cpu", copy=True)}

    def scored(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        if prediction.requires_grad:
            self._note_scale("", target)
            if self._tape is not None:
                self._predictions[self._tape.mark(prediction)] = prediction.detach().to("cpu", copy=True)
                self._loss = name, target.clone(), sites.here().site()
        return target

    def run(self, spec: ops.Spec, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape, guard = self._tape, self._loop.guard
        if tape is None or spec.ignored:
            return function(*args, **kwargs)
        slots = guard.run(tape.before, (args, kwargs))
        result = function(*args, **kwargs)
        if slots is not None:
            guard.run(tape.add, spec.name, function, slots, found_in(result) or found_in(args)[: spec.writes])
        return result

    def before_backward(self, backward: Backward) -> None:
        """The loss, or the call with the data, may belong to the next backward or the one after."""
        if not self._is_due:
            return
        tape, self._tape = self._tape, None
        is_missing = not (self._predictions if self._change.loss else self._output)
        if is_missing and self._evidence.steps < self._change.step + 2:
            self._inputs, self._output = [], {}
            return
        record = self._trial.record.probe = Probe()
        try:
            self._examine(tape, record)
        except UnrepeatableError as error:
            record.failure = f"the forward pass cannot be run again, as {error}"
        except Exception as error:
            record.failure = f"the forward pass raised {type(error).__name__} when it was run again"
        if self._evidence.ranks < 2:  # else a forward may wait for the other ranks
            record.functions = [functions.check(call) for call in self._calls.values()]
        self._trial.end_soon()

    def _scale(self, key: str, site: Site | None) -> Scale:
        moments = self._moments[key]
        return Scale(key, site, moments.means[:MAX_FEATURES].tolist(), moments.spreads[:MAX_FEATURES].tolist())

    def _examine(self, tape: Tape | None, record: Probe) -> None:
        if self._loss is not None and "" in self._moments:
            record.targets = self._scale("", self._loss[2])
        if tape is None or not (predictions := self._predictions or self._output):
            record.failure = "no `nn.Module` was seen to be called with a batch"
            return
        # What is the same in every step is a mask or a table, unless every step has the whole data set.
        inputs = [each for each in self._inputs if not _is_same(each.earlier, tape.outside[each.slot])] or self._inputs
        scaled = {each.key: each.site for each in reversed(inputs) if each.key in self._moments}
        record.scales, record.call = [self._scale(key, site) for key, site in scaled.items()], inputs[0].site
        replay = Replay(tape, predictions)
        others = {each.slot: _other(each, tape.outside[each.slot]) for each in inputs}
        main = next((each for each in inputs if _reacts(replay, {each.slot: others[each.slot]})), None)
        if main is None:
            changes = replay.change(others)
            if not tape.leaves_torch and any(changes.masks[-1, slot].any() for slot in others):
                record.reacts, record.last_read = bool(changes.sizes), dependence.last_read(replay, changes)
            return
        given = tape.outside[main.slot]
        record.reacts, record.call = True, main.site
        record.shape, record.has_tokens = tuple(given.shape), not given.is_floating_point()
        record.mixing = list(dependence.mixing(replay, main.slot, self._batch_sizes))
        if self._loss is not None:
            record.leak = dependence.leak(replay, [each.slot for each in inputs], *self._loss[:2])


def _reacts(replay: Replay, values: dict[int, Tensor]) -> bool:
    # An input may only fit the others of its own batch.
    with contextlib.suppress(UnrepeatableError, RuntimeError, IndexError):
        return bool(replay.change(values).sizes)
    return False


def _is_same(earlier: Tensor | None, now: Tensor) -> bool:
    return earlier is not None and earlier.shape == now.shape and torch.equal(earlier, now)


def _other(given: _Input, now: Tensor) -> Tensor:
    """The batch before; or else its first sample, over and over."""
    if given.earlier is not None and given.earlier.shape == now.shape and not _is_same(given.earlier, now):
        return given.earlier
    return now[:1].expand_as(now).clone() if len(now) > 1 else now.flip(-1)
