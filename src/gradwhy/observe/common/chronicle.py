"""Records the history: every parameter's figures whenever the pulse looks, and exact copies of the kept ones."""

import difflib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwhy.config import matches
from gradwhy.observe.common.probes import SAMPLE_SIZE, Probes, Tensor
from gradwhy.observe.common.pulse import Pair
from gradwhy.observe.common.registry import Registry, Weight
from gradwhy.observe.recorder import Recorder
from gradwhy.tape import COPY_OVERHEAD

EXACT_ELEMENTS = 2_000_000  # in all; the tensors that do not fit are measured on a sample


class Meter:
    """Measures how far one weight moves."""

    def __init__(self, probes: Probes, tensor: Tensor, exact: bool) -> None:
        self._probes = probes
        self.exact = exact
        gradient = None if exact or tensor.grad is None else probes.sample(tensor.grad)
        # A sample would miss the few rows of an embedding that move, so these are summed into buckets instead.
        self.sparse = not exact and tensor.grad is not None and (gradient is None or (gradient == 0).mean() > 0.5)
        self.start = self.read(tensor)
        self.before: NDArray[Any] | None = None
        self.size_before = self.gradient = math.nan
        self.opened_step = 0

    def read(self, tensor: Tensor) -> NDArray[Any] | None:
        probes = self._probes
        return (probes.elements if self.exact else probes.buckets if self.sparse else probes.sample)(tensor)

    def open(self, tensor: Tensor, step: int) -> None:
        self.before, self.opened_step = self.read(tensor), step
        self.size_before = self._probes.norm(tensor)

    def close(self, tensor: Tensor, rate: float | None) -> list[float]:
        now, before, self.before = self.read(tensor), self.before, None
        update, drift = self._distance(tensor, now, before), self._distance(tensor, now, self.start)
        ratio = update if update in (0, math.inf) else update / self.size_before if self.size_before else math.nan
        gradient, self.gradient = self.gradient, math.nan
        return [gradient, update, ratio, drift, math.nan if rate is None else rate]

    def _distance(self, tensor: Tensor, now: NDArray[Any] | None, old: NDArray[Any] | None) -> float:
        if now is None or old is None or now.shape != old.shape:
            return math.nan
        with np.errstate(all="ignore"):
            change = now - old
            distance = math.sqrt(np.square(change, out=change).sum())
            if not 1e-15 < distance < 1e15:  # squares underflow and overflow, and an infinity may have stood still
                change = np.subtract(now, old, dtype=np.float64, where=now != old, out=np.zeros(now.shape))
                distance = math.sqrt(np.square(change, out=change).sum())
        scale = 1.0 if self.exact or self.sparse else math.sqrt(self._probes.count(tensor) / now.size)
        return distance * scale if math.isfinite(distance) else math.inf


@dataclass
class Kept:
    tensor: Tensor
    anchor: object  # held on to, so that the last value can be had after the model has gone out of scope
    step: int = -1  # of its last copy that no later look can improve on


class Chronicle:
    def __init__(self, recorder: Recorder, registry: Registry) -> None:
        self._recorder = recorder
        self._evidence = recorder.evidence
        self._options = recorder.options
        self._registry = registry
        self._probes = registry.probes
        self._meters: dict[Weight, Meter] = {}
        self._kept: dict[Weight, Kept] = {}
        self._unmatched = list(self._options.keep)
        self._paused: dict[Weight, int] = {}
        self._recorded_step = -1
        self._step_opened = False
        self.only: set[Weight] | None = None  # what `keep` chooses from

    def _enrol(self) -> list[Pair]:
        """Take the starting values of the weights that have joined the training."""
        pairs, count = self._registry.taking_part(), self._probes.count
        self._meters = {weight: self._meters[weight] for _, weight in pairs if weight in self._meters}
        new = [pair for pair in pairs if pair[1] not in self._meters and count(pair[0])]
        room = EXACT_ELEMENTS - sum(meter.start.size for meter in self._meters.values() if meter.start is not None)
        for tensor, weight in sorted(new, key=lambda pair: count(pair[0])):
            room -= count(tensor)
            self._meters[weight] = Meter(self._probes, tensor, exact=room >= 0 or count(tensor) <= SAMPLE_SIZE)
            weight.record.estimated = not self._meters[weight].exact
        for weight in [weight for weight in self._kept if weight.record.retired]:
            self._copy(weight, self._kept.pop(weight), final=True)
        if new and self._options.keep and not self._evidence.rank:
            self._choose([pair for pair in new if self.only is None or pair[1] in self.only])
        return [pair for pair in pairs if pair[1] in self._meters]

    def _choose(self, pairs: list[Pair]) -> None:
        names = {weight: self._evidence.name_of(weight.record) for _, weight in pairs}
        self._unmatched = [glob for glob in self._unmatched if not any(matches(name, glob) for name in names.values())]
        chosen = [pair for pair in pairs if any(matches(names[pair[1]], glob) for glob in self._options.keep)]
        everything = [tensor for tensor, _ in chosen] + [kept.tensor for kept in self._kept.values()]
        size = sum(self._probes.size_in_bytes(tensor) + COPY_OVERHEAD for tensor in everything)
        budget, on_disk = self._options.budget, self._options.save is not None
        if chosen and size * (1 if on_disk else 2) > budget:
            outcome = "each goes straight to disk" if on_disk else "none is kept; raise the budget, or pass `save`"
            need = "" if size > budget else ", and the first and the last must both fit"
            self._recorder.announce(
                f"one copy of what `keep` names takes {size:,} bytes of a budget of {budget:,}{need}, so {outcome}"
            )
            chosen = chosen if on_disk else []
        for tensor, weight in chosen:
            kept = self._kept[weight] = Kept(tensor, self._probes.anchor(tensor))
            self._copy(weight, kept, final=True)

    def _say_unmatched(self) -> None:
        names = [self._evidence.name_of(weight.record) for weight in self._meters]
        while self._unmatched and not self._evidence.rank:
            glob = self._unmatched.pop(0)
            nearest = ", ".join(difflib.get_close_matches(glob, names, n=3, cutoff=0))
            self._recorder.announce(f"keep={glob!r} matches no parameter so far; the nearest are {nearest}")

    def _copy(self, weight: Weight, kept: Kept, final: bool) -> None:
        step = self._evidence.steps
        if (copy := self._probes.copy(kept.tensor)) is not None:
            self._recorder.add_copy(weight.record.id, step, copy)
        else:
            self._recorder.announce(f"{self._evidence.name_of(weight.record)} is a kind of tensor that cannot be kept")
        kept.step = step if final else kept.step

    def catch_up(self, *, now: bool = False, final: bool = True) -> None:
        """Copy what no optimizer's step has: a weight updated by hand, an EMA copy, or one that sat this out."""
        step = self._evidence.steps
        if now or self._recorder.tape.wants(step):
            for weight, kept in self._kept.items():
                if kept.step < step:
                    self._copy(weight, kept, final)

    def after_backward(self, gradients: dict[Weight, Tensor], in_closure: bool) -> None:
        for tensor, weight in self._enrol():
            meter = self._meters[weight]
            if in_closure and weight.held:
                if not self._step_opened:
                    meter.open(tensor, -2)
            elif not (weight.held and weight.stepped_time):
                meter.open(tensor, self._evidence.steps)
                meter.gradient = self._probes.norm(gradients[weight]) if weight in gradients else 0.0
        self._step_opened |= in_closure
        self._say_unmatched()

    def after_stretch(self) -> None:
        """Everything up to the next backward belongs to the update of the weights that no optimizer steps."""
        step = self._evidence.steps
        due = [w for w, meter in self._meters.items() if meter.before is not None and meter.opened_step == step - 1]
        self._record([(self._registry.weights.at(weight.key), weight) for weight in due], [None] * len(due))

    def before_step(self, pairs: list[Pair]) -> None:
        self._step_opened = True
        if any(weight not in self._meters for _, weight in pairs):
            self._enrol()
        for tensor, weight in pairs:
            if (meter := self._meters.get(weight)) is not None:
                meter.open(tensor, -2)
                meter.gradient = 0.0 if tensor.grad is None else self._probes.norm(tensor.grad)

    def after_step(self, pairs: list[Pair], rates: list[float | None], looked: bool, closure: bool) -> None:
        self._step_opened = False
        if looked:
            for tensor, weight in pairs if closure else ():
                if (meter := self._meters.get(weight)) is not None:
                    meter.gradient = 0.0 if tensor.grad is None else self._probes.norm(tensor.grad)
            self._record(pairs, rates)
        if self._kept and self._recorder.tape.wants(self._evidence.steps):
            for _, weight in pairs:
                if (kept := self._kept.get(weight)) is not None:
                    self._copy(weight, kept, final=True)

    def _record(self, pairs: list[Pair], rates: list[float | None]) -> None:
        rows = {
            weight.record.id: self._meters[weight].close(tensor, rate)
            for (tensor, weight), rate in zip(pairs, rates, strict=True)
            if weight in self._meters and tensor is not None
        }
        if rows:
            self._recorded_step = self._evidence.steps
            self._recorder.tape.add_figures(self._evidence.steps, rows)

    def bring_up_to_date(self, final: bool) -> None:
        """For a reader: the latest values, and the drift up to them."""
        self.catch_up(now=True, final=False)
        if final and self._recorded_step < self._evidence.steps:
            pairs = [pair for pair in self._registry.taking_part() if pair[1] in self._meters]
            for _, weight in pairs:
                self._meters[weight].before = None
            self._record(pairs, [None] * len(pairs))

    def release(self) -> None:
        """Keep none of the user's tensors alive once watching has stopped."""
        self._paused = {weight: kept.step for weight, kept in self._kept.items()}
        self._kept = {}

    def resume(self) -> None:
        for weight, step in self._paused.items():
            if (tensor := self._registry.weights.at(weight.key)) is not None:
                self._kept[weight] = Kept(tensor, self._probes.anchor(tensor), step)
