"""Every weight and module that is alive, with where it came from. Nothing is put on them, or keeps them alive."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from gradwhy.evidence import Attempt, Blocker, Evidence, Parameter, Registration, Site
from gradwhy.observe.measure import Fingerprint, Measures, Tensor
from gradwhy.observe.readings import Reading
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.weak import WeakIdMap

MAX_BLOCKERS = 6
MAX_DEAD_PER_LINE = 10  # a loop that builds for ever is only counted
MAX_DEAD_TRAINED = 100  # the folds of a cross-validation, or the trials of a sweep


class Home(NamedTuple):
    """Where a library keeps a weight that it has flattened, sharded or copied."""

    values: Callable[[], Tensor | None]
    gradient: Callable[[], Tensor | None]  # what a step would use now
    shape: tuple[int, ...]
    sharded: bool = False
    accumulates: bool = False  # backward adds to that gradient itself


class Place(NamedTuple):
    model: int
    path: str = ""
    registration: Registration = "registered"
    replicated: bool = False
    placement: tuple[CallStack, int] | None = None
    container: CallStack | None = None  # where the outermost module in a plain container was built

    def below(self, name: str) -> "Place":
        return self._replace(path=f"{self.path}.{name}" if self.path and name else self.path or name)


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Weight:
    """A parameter's record, and the passing state from which the record is kept."""

    record: Parameter
    where: CallStack
    key: int = 0  # its tensor's id
    listed: bool = False
    held: bool = False
    functional: bool = False  # trained without `requires_grad`: by `torch.func`, or on a gradient that it is handed
    home: Home | None = None
    # It is a library's buffer for these, and is not reported itself.
    stands_for: "tuple[Weight, ...]" = ()
    taken: bool = False  # its gradient is gone from `.grad` when backward ends
    in_forward: bool = False
    rewrapped: bool = False  # made from a value that had a graph
    frozen_where: CallStack | None = None
    frozen_when_read: CallStack | None = None
    gradient_read: bool = False
    hooked_where: CallStack | None = None
    updates: int = 0
    latest_blockers: tuple[Blocker, ...] = ()

    reached_time: int = 0
    reached_step: int = -1
    active_time: int = 0  # when it was built or woken
    stepped_time: int = 0
    read_time: int = 0  # of its gradient, for an update by hand
    direct: bool = False  # the last gradient was returned to the caller, not put in `.grad`
    external: bool = False  # the user's code fills `.grad`
    passed_over: bool = False  # what its gradient holds is noise from a backward that did not reach it
    replaces: bool = False  # a backward writes its gradient over the last one, instead of adding to it
    may_add: bool = False  # `replaces` is only assumed
    overwritten: int = 0  # backward passes that were lost that way since the last update
    backward_path: Hashable = None
    pending: int = 0  # backward passes in `.grad` that no step has used
    lost: int = 0
    began_empty: bool = False  # it had no gradient when the backward passes for its last step began
    emptied: bool = False  # a backward has found it without a gradient since its last step
    starts_afresh: bool = False  # that was so at that step, and none was lost on the way to it
    left_over: int = 0  # times that it had one, after a step for which it had none
    gradient: float | None = None  # after the last backward, if that was sampled
    largest_pending: float = 0.0  # that `.grad` has been while it accumulated for this step
    cancels_time: int = -1  # of the last backward that was traced for that
    gradient_norm: Reading | None = None  # of one that was taken, for the history
    step_gradient: float | None = None
    consumed: float = 0.0
    carry: bool | None = None
    fed_since_mark: bool = False
    mark: Fingerprint | None = None  # at the last backward that was sampled
    mark_time: int = -1
    before_step: Fingerprint | None = None
    after_step: Fingerprint | None = None
    settled_time: int = 0  # of the last step that was sampled
    step_moved: bool = False
    finite_before_step: bool = True
    redrawn: bool = False
    born_non_finite: bool = False  # or given infinities on purpose later
    holds_codes: bool = False  # frozen, with NaN in it from the start, as packed 4-bit codes are when read as floats

    def note_attempt(self, attempt: Attempt) -> None:
        self.record.attempt = attempt

    def note_update(self, site: Site | None) -> None:
        self.record.updated_at = site

    def note_write(self, site: Site | None, op: str, keeps_value: bool) -> None:
        self.record.written_at, self.record.write_op, self.record.write_keeps_value = site, op, keeps_value

    def recall_freeze(self) -> None:
        """That which held when the forward pass read it. It may have been thawed, and frozen elsewhere, since."""
        if self.frozen_when_read is not None:
            self.record.frozen_at = self.frozen_when_read.site()

    def name(self, path: str) -> None:
        self.record.path = path

    def gradient_for_step(self, tensor: Tensor) -> Tensor | None:
        return tensor.grad if self.home is None else self.home.gradient()

    @property
    def passing(self) -> bool:
        """Made on the way to one loss, rather than kept and trained."""
        return self.in_forward or self.rewrapped or self.record.input_like

    @property
    def may_be_trained(self) -> bool:
        """Asking for its gradient is a backward pass, where asking for an input's is part of a forward one."""
        return self.held or not self.record.input_like

    def block(self, blocker: Blocker, time: int) -> None:
        blockers = self.record.blockers
        known = next((old for old in blockers if (old.kind, old.site) == (blocker.kind, blocker.site)), None)
        if known is not None:
            blockers.remove(known)
            blocker.seen, blocker.before_step = known.seen, known.before_step
            if blocker.flat and not blocker.arrives:  # this trace did not follow backward, and an earlier one may have
                blocker.arrives, blocker.operand, blocker.detail = known.arrives, known.operand, known.detail
        blocker.seen += 1
        blocker.time = time
        blockers.append(blocker)
        del blockers[:-MAX_BLOCKERS]
        self.latest_blockers = (*(old for old in self.latest_blockers if old.time == time), blocker)


class Registry:
    def __init__(self, evidence: Evidence, measure: Measures) -> None:
        self._evidence = evidence
        self.measure = measure
        self._dead: list[Weight] = []
        self._kept_dead: defaultdict[Hashable, list[Parameter]] = defaultdict(list)
        self._numbers = itertools.count(1)
        self.weights: WeakIdMap[Weight] = WeakIdMap(on_death=self._died)
        self.modules: WeakIdMap[CallStack] = WeakIdMap()
        self.placements: WeakIdMap[tuple[CallStack, int]] = WeakIdMap()  # the last assignment to a module's attribute
        self.drawn: WeakIdMap[CallStack] = WeakIdMap()  # storages filled at random while a module was being built
        self.stand_ins: WeakIdMap[Weight] = WeakIdMap()  # the gathered tensor that forward reads for a sharded one
        self.resting: dict[int | None, tuple[list[int], list[int]]] = {}  # by model, its modules and its weights
        self.flattened: WeakIdMap[dict[str, Callable[[], Tensor]]] = WeakIdMap()  # by module, what is taken out of it
        self.changed = False

    def weight_for(self, tensor: Tensor) -> Weight | None:
        return self.weights.get(tensor) or self.stand_ins.get(tensor)

    def next_number(self) -> int:
        return next(self._numbers)

    def add(self, tensor: Tensor, where: CallStack | None = None) -> Weight:
        weight = self.weights.get(tensor)
        if weight is None:
            number = self.next_number()
            record = Parameter(number, order=number)
            weight = self.weights[tensor] = Weight(record, where or sites.here())
            weight.key = id(tensor)
            record.declared = self.measure.is_declared(tensor)
            weight.in_forward = self.measure.in_forward()
            if not tensor.requires_grad:
                weight.frozen_where = weight.where
            weight.active_time = self._evidence.time
            self.changed = True
        self.wake(weight)
        return weight

    def rest(self, model: int, modules: list[int], weights: list[Weight]) -> None:
        """Leave a finished model out of all that is done at every step, until something touches it again."""
        self.resting[model] = modules, [weight.key for weight in weights]
        self._show(*self.resting[model], shown=False)

    def wake(self, weight: Weight) -> None:
        if weight.record.model in self.resting:
            self._wake(weight.record.model)

    def wake_all(self) -> None:
        for model in list(self.resting):
            self._wake(model)

    def _wake(self, model: int | None) -> None:
        modules, keys = self.resting.pop(model)
        self._show(modules, keys, shown=True)
        for weight in filter(None, (self.weights.get(self.weights.at(key)) for key in keys)):
            weight.active_time = self._evidence.time
        self.changed = True

    def _show(self, modules: list[int], weights: list[int], shown: bool) -> None:
        for key in modules:
            self.modules.show(key, shown)
        for key in weights:
            self.weights.show(key, shown)

    def succeed(self, weight: Weight, tensor: Tensor) -> None:
        """`w = (w - rate * w.grad).detach().requires_grad_()` makes a new tensor of the same weight."""
        self.weights.forget(weight.key, weight)
        if weight in self._dead:
            self._dead.remove(weight)
        self.weights[tensor] = weight
        weight.key = id(tensor)

    def take_over(self, old: Weight, tensor: Tensor) -> None:
        """A new tensor has been put in a trained one's place in an optimizer, as when Gaussian splats are split."""
        new = self.add(tensor)
        self._evidence.parameters.pop(new.record.id, None)
        self.weights.forget(old.key, old)
        new.record, new.listed, old.listed, old.held = old.record, True, False, False
        new.updates, new.stepped_time = old.updates, old.stepped_time
        self._evidence.parameters[new.record.id] = new.record

    def publish(self, tensor: Tensor, weight: Weight) -> None:
        """Put a weight into the evidence, or bring its entry up to date."""
        record = weight.record
        if weight.stands_for:
            return
        self.measure.describe(tensor, record)
        record.declared = self.measure.is_declared(tensor)
        record.trainable = tensor.requires_grad or weight.functional
        if not record.trainable and weight.frozen_where is not None:
            record.frozen_at = weight.frozen_where.site()
        if not weight.listed:
            weight.listed = True
            record.built = weight.where.site()
            if record.registration == "free" and weight.in_forward and record.declared and not weight.rewrapped:
                record.registration = "temporary"
            self._evidence.parameters[record.id] = record

    def assign(self, tensor: Tensor, weight: Weight, place: Place) -> None:
        """The weight has been found at this place in a model."""
        record = weight.record
        record.model, record.path, record.registration = place.model, place.path, place.registration
        if weight.in_forward and not weight.held and not weight.rewrapped and place.registration == "registered":
            record.registration = "temporary"
        record.replicated = place.replicated
        if place.placement and place.placement[1] < record.id:  # put straight into a module that was there already
            record.placed = weight.where.site()
        elif place.placement:
            record.placed, record.order = place.placement[0].site(), place.placement[1]
        self.publish(tensor, weight)
        if place.container:
            record.built = place.container.site()

    def forget_all(self) -> None:
        self._evidence.parameters.clear()

    def unlist(self, weight: Weight) -> None:
        self._evidence.parameters.pop(weight.record.id, None)
        weight.listed = weight.held = False
        self.changed = True

    def note_trainability(self, tensor: Tensor, weight: Weight, by_user: bool = True) -> None:
        record = weight.record
        if tensor.requires_grad:
            weight.frozen_where = None
        elif weight.frozen_where is None:
            weight.frozen_where, record.frozen_step = sites.here(), self._evidence.steps
        if by_user and record.attempt is not None and record.attempt.value == tensor.requires_grad:
            record.attempt = None  # it has now been done properly
        if weight.listed:
            self.publish(tensor, weight)

    def taking_part(self) -> list[tuple[Tensor, Weight]]:
        """A model that is only lying in memory is not measured."""
        pairs = [pair for pair in self.weights.items() if pair[1].listed]
        active = {w.record.model for _, w in pairs if w.held or w.record.reached or w.record.reaches_loss}
        return [(t, w) for t, w in pairs if w.held or (w.record.model in active and (w.record.model or not w.passing))]

    def publish_used(self) -> None:
        """Bare tensors that the loss depends on, even if no gradient comes back to them."""
        for tensor, weight in self.weights.items():
            if weight.record.reaches_loss and not weight.listed and tensor.requires_grad and not weight.passing:
                self.publish(tensor, weight)
                self.changed = True

    def add_module(self, module: object) -> None:
        self.modules[module] = sites.here().outside(module, "__init__")

    def place(self, value: object) -> None:
        self.placements[value] = sites.here(), self.next_number()
        self.changed = True

    def _died(self, weight: Weight) -> None:
        weight.stands_for = ()
        if weight.listed:
            self._dead.append(weight)

    @property
    def lost_held(self) -> bool:
        return any(weight.held for weight in self._dead)

    def drop_dead(self) -> None:
        """Drop the records of dead weights that have nothing new to tell, so that evidence stays bounded."""
        evidence = self._evidence
        while self._dead:
            weight = self._dead.pop()
            record = weight.record
            if not weight.listed:
                continue
            if not (record.reached or weight.held):
                del evidence.parameters[record.id]
                continue
            symptoms = record.zero.holds, record.no_gradient.holds, record.unchanged.holds, record.non_finite
            kept = self._kept_dead[weight.where.path, record.path if record.model else record.shape, symptoms]
            trained = weight.held or record.moved
            if len(kept) < (1 if not trained else MAX_DEAD_PER_LINE if record.reached < 10 else MAX_DEAD_TRAINED):
                kept.append(record)
            else:
                kept[0].instances += 1
                del evidence.parameters[record.id]
