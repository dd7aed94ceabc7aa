"""Records the history: every parameter's figures whenever a step is sampled, and exact copies of the kept ones."""

from dataclasses import dataclass

from gradwhy.config import matches
from gradwhy.observe.collector import Backward, Collector, Step
from gradwhy.observe.collectors.meter import UNOPENED, Meter, Opening
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.measure import SUBSET_SIZE, Tensor
from gradwhy.observe.readings import Reading
from gradwhy.observe.registry import Weight
from gradwhy.observe.tracker import Pair
from gradwhy.store.buffer import COPY_OVERHEAD
from gradwhy.text import words

EXACT_ELEMENTS = 2_000_000  # in all; the tensors that do not fit are measured on a sample


@dataclass
class Kept:
    tensor: Tensor
    anchor: object  # held on to, so that the last value can be had after the model has gone out of scope
    step: int = -1  # of its last copy that no later sample can improve on


class HistoryCollector(LoopPart, Collector):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._recorder = loop.recorder
        self._options = loop.recorder.options
        self._measures = loop.registry.measure
        self._meters: dict[Weight, Meter] = {}
        self._kept: dict[Weight, Kept] = {}
        self._unmatched = list(self._options.keep)
        self._paused: dict[Weight, int] = {}
        self._recorded_step = -1
        self._step_opened = False
        self.only: set[Weight] | None = None  # what `keep` chooses from

    def is_steady(self) -> bool:
        return not self._kept

    def needs_samples(self) -> bool:
        return True

    def _enrol(self) -> list[Pair]:
        """Take the starting values of the weights that have joined the training."""
        pairs, count = self._registry.taking_part(), self._measures.count
        self._meters = {weight: self._meters[weight] for _, weight in pairs if weight in self._meters}
        new = [pair for pair in pairs if pair[1] not in self._meters and count(pair[0])]
        room = EXACT_ELEMENTS - sum(meter.start.size for meter in self._meters.values() if meter.start is not None)
        for tensor, weight in sorted(new, key=lambda pair: count(pair[0])):
            room -= count(tensor)
            self._meters[weight] = Meter(self._measures, tensor, exact=room >= 0 or count(tensor) <= SUBSET_SIZE)
            weight.record.estimated = not self._meters[weight].exact
        for weight in [weight for weight in self._kept if weight.record.retired]:
            self._copy(weight, self._kept.pop(weight), final=True)
        self._kept = {weight: kept for weight, kept in self._kept.items() if weight.listed}  # or another has its place
        if new and self._options.keep and not self._evidence.rank:
            self._choose([pair for pair in new if self.only is None or pair[1] in self.only])
        return [pair for pair in pairs if pair[1] in self._meters]

    def _choose(self, pairs: list[Pair]) -> None:
        names = {weight: self._evidence.name_of(weight.record) for _, weight in pairs}
        self._unmatched = [glob for glob in self._unmatched if not any(matches(name, glob) for name in names.values())]
        chosen = [pair for pair in pairs if any(matches(names[pair[1]], glob) for glob in self._options.keep)]
        everything = [tensor for tensor, _ in chosen] + [kept.tensor for kept in self._kept.values()]
        size = sum(self._measures.size_in_bytes(tensor) + COPY_OVERHEAD for tensor in everything)
        budget, on_disk = self._options.budget, self._options.save is not None
        if chosen and size * (1 if on_disk else 2) > budget:
            outcome = "each goes straight to disk" if on_disk else "none is kept; raise the budget, or pass `save`"
            need = "" if size > budget else ", and the first and the last must both fit"
            self._recorder.announce(
                f"one copy of what `keep` names takes {size:,} bytes of a budget of {budget:,}{need}, so {outcome}"
            )
            chosen = chosen if on_disk else []
        for tensor, weight in chosen:
            kept = self._kept[weight] = Kept(tensor, self._measures.anchor(tensor))
            self._copy(weight, kept, final=True)

    def _say_unmatched(self) -> None:
        names = [self._evidence.name_of(weight.record) for weight in self._meters]
        while self._unmatched and not self._evidence.rank:
            glob = self._unmatched.pop(0)
            self._recorder.announce(f"keep={glob!r} matches no parameter so far; {words.nearest(glob, names)}")

    def _copy(self, weight: Weight, kept: Kept, final: bool) -> None:
        step = self._evidence.steps
        if (copy := self._measures.copy(kept.tensor)) is not None:
            self._recorder.add_copy(weight.record.id, step, copy)
        else:
            self._recorder.announce(f"{self._evidence.name_of(weight.record)} is a kind of tensor that cannot be kept")
        kept.step = step if final else kept.step

    def _catch_up(self, *, now: bool = False, final: bool = True) -> None:
        """Copy what no optimizer's step has: a weight updated by hand, an EMA copy, or one that sat this out."""
        step = self._evidence.steps
        if now or self._recorder.buffer.wants(step):
            for weight, kept in self._kept.items():
                if kept.step < step:
                    self._copy(weight, kept, final)

    def _read(self, pairs: list[Pair]) -> list[Reading]:
        found: dict[Weight, Reading] = {}
        for kind in {self._meters[weight].kind for _, weight in pairs}:
            alike = [pair for pair in pairs if self._meters[pair[1]].kind == kind]
            found.update(zip((w for _, w in alike), self._readings.ask(kind, [t for t, _ in alike]), strict=True))
        return [found[weight] for _, weight in pairs]

    def _open(self, pairs: list[Pair], gradients: list[Tensor | None], step: int) -> None:
        sizes = self._readings.ask("norm", [tensor for tensor, _ in pairs])
        norms = self._readings.ask("norm", gradients)
        norms = [w.gradient_norm if w.taken and w.gradient_norm else n for (_, w), n in zip(pairs, norms, strict=True)]
        for (_, weight), *opening in zip(pairs, self._read(pairs), sizes, norms, strict=True):
            weight.gradient_norm = None if step < 0 or not weight.held else weight.gradient_norm
            self._meters[weight].opening, self._meters[weight].opened_step = Opening(*opening), step

    def after_backward(self, backward: Backward) -> None:
        if not self._loop.tracker.sampling:
            return
        gradients, in_closure = self._loop.tracker.gradients, any(step.closure for step in self._loop.active_steps)
        pairs = self._enrol()
        if in_closure and not self._step_opened:
            held = [pair for pair in pairs if pair[1].held]
            self._open(held, [None] * len(held), -2)
        free = [(tensor, w) for tensor, w in pairs if not (w.held and (in_closure or w.stepped_time))]
        self._open(free, [gradients.get(weight) for _, weight in free], self._evidence.steps)
        self._step_opened |= in_closure
        self._say_unmatched()

    def before_loading(self) -> None:
        self._catch_up(now=True)

    def after_comparing(self, updated_by_hand: bool) -> None:
        """Everything up to the next backward belongs to the update of the weights that no optimizer steps."""
        if updated_by_hand:
            self._catch_up()
        if not self._loop.tracker.sampling:
            return
        last = self._evidence.steps - 1
        due = [w for w, meter in self._meters.items() if meter.opening is not UNOPENED and meter.opened_step == last]
        self._record([(self._registry.weights.at(weight.key), weight) for weight in due], [None] * len(due))

    def before_step(self, step: Step) -> None:
        if self._loop.tracker.sampling:
            self._loop.scan_models()
            self._open_step(step.pairs)
        if self._loop.optimizers.begins_update(step.state):
            self._catch_up()

    def _open_step(self, pairs: list[Pair]) -> None:
        self._step_opened = True
        if any(weight not in self._meters for _, weight in pairs):
            self._enrol()
        pairs = [pair for pair in pairs if pair[1] in self._meters]
        self._open(pairs, [weight.gradient_for_step(tensor) for tensor, weight in pairs], -2)

    def after_step(self, step: Step) -> None:
        pairs, self._step_opened = step.pairs, False
        if self._loop.tracker.sampling:
            late = [(self._meters[w], tensor.grad) for tensor, w in pairs if step.closure and w in self._meters]
            for (meter, _), norm in zip(late, self._readings.ask("norm", [grad for _, grad in late]), strict=True):
                meter.opening = meter.opening._replace(gradient=norm)
            self._record(pairs, step.rates)
        if self._kept and self._recorder.buffer.wants(self._evidence.steps):
            for _, weight in pairs:
                if (kept := self._kept.get(weight)) is not None:
                    self._copy(weight, kept, final=True)

    def _record(self, pairs: list[Pair], rates: list[float | None]) -> None:
        known = [
            (pair, rate)
            for pair, rate in zip(pairs, rates, strict=True)
            if pair[1] in self._meters and pair[0] is not None
        ]
        if not known:
            return
        step = self._recorded_step = self._evidence.steps
        rows = []
        for ((_, weight), rate), now in zip(known, self._read([pair for pair, _ in known]), strict=True):
            meter = self._meters[weight]
            rows.append((weight.record.id, meter, meter.opening, now, rate))
            meter.opening = UNOPENED

        def add() -> None:
            figures = {number: meter.figures(opening, now.value, rate) for number, meter, opening, now, rate in rows}
            self._recorder.buffer.add_figures(step, figures)

        self._readings.then(add)

    def bring_up_to_date(self, final: bool) -> None:
        """For a reader: the latest values, and the drift up to them."""
        self._catch_up(now=True, final=False)
        if final and self._recorded_step < self._evidence.steps:
            pairs = [pair for pair in self._registry.taking_part() if pair[1] in self._meters]
            for _, weight in pairs:
                self._meters[weight].opening = UNOPENED
            self._record(pairs, [None] * len(pairs))

    def release(self) -> None:
        self._paused = {weight: kept.step for weight, kept in self._kept.items()}
        self._kept = {}

    def install(self) -> None:
        """Watching may have been stopped before."""
        for weight, step in self._paused.items():
            if (tensor := self._registry.weights.at(weight.key)) is not None:
                self._kept[weight] = Kept(tensor, self._measures.anchor(tensor), step)
