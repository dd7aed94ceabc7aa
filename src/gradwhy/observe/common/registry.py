"""Every weight and module that is alive, with where it came from. Nothing is put on them, or keeps them alive."""

import itertools
from collections import defaultdict
from collections.abc import Hashable

from gradwhy.evidence import Blocker, Evidence, Parameter
from gradwhy.observe import sites
from gradwhy.observe.common.probes import Fingerprint, Probes, Tensor
from gradwhy.observe.sites import Where
from gradwhy.observe.weak import WeakIdMap

MAX_BLOCKERS = 6
MAX_DEAD_PER_LINE = 10  # a loop that builds for ever is only counted
MAX_DEAD_TRAINED = 100  # the folds of a cross-validation, or the trials of a sweep


class Weight:
    """A parameter's record, and the passing state from which the record is kept."""

    def __init__(self, record: Parameter, where: Where) -> None:
        self.record = record
        self.where = where
        self.key = 0  # its tensor's id
        self.listed = False
        self.held = False
        self.functional = False  # differentiated by `torch.func`, which needs no `requires_grad`
        self.in_forward = False
        self.rewrapped = False  # made from a value that had a graph
        self.frozen_where: Where | None = None
        self.frozen_when_read: Where | None = None
        self.gradient_read = False
        self.hooked_where: Where | None = None
        self.updates = 0
        self.latest_blockers: list[Blocker] = []

        self.reached_time = 0
        self.stepped_time = 0
        self.read_time = 0  # of its gradient, for an update by hand
        self.direct = False  # the last gradient was returned to the caller, not put in `.grad`
        self.external = False  # the user's code fills `.grad`
        self.passed_over = False  # what its gradient holds is noise from a backward that did not reach it
        self.replaces = False  # a backward writes its gradient over the last one, instead of adding to it
        self.may_add = False  # `replaces` is only assumed
        self.overwritten = 0  # backward passes that were lost that way since the last update
        self.backward_path: Hashable = None
        self.pending = 0  # backward passes in `.grad` that no step has used
        self.lost = 0
        self.began_empty = False  # it had no gradient when the backward passes for its last step began
        self.left_over = 0  # times that it had one, after a step for which it had none
        self.gradient: float | None = None  # after the last backward, if that was looked at
        self.step_gradient: float | None = None
        self.consumed = 0.0
        self.carry: bool | None = None
        self.fed_since_mark = False
        self.mark: Fingerprint | None = None  # at the last backward that was looked at
        self.mark_time = -1
        self.before_step: Fingerprint | None = None
        self.after_step: Fingerprint | None = None
        self.settled_time = 0  # of the last step that was looked at
        self.step_moved = False
        self.redrawn = False
        self.born_non_finite = False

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
        blocker.seen += 1
        blocker.time = time
        blockers.append(blocker)
        del blockers[:-MAX_BLOCKERS]
        self.latest_blockers = [*(old for old in self.latest_blockers if old.time == time), blocker]


class Registry:
    def __init__(self, evidence: Evidence, probes: Probes) -> None:
        self._evidence = evidence
        self.probes = probes
        self._dead: list[Weight] = []
        self._graves: defaultdict[Hashable, list[Parameter]] = defaultdict(list)
        self._numbers = itertools.count(1)
        self.weights: WeakIdMap[Weight] = WeakIdMap(on_death=self._died)
        self.modules: WeakIdMap[Where] = WeakIdMap()
        self.placements: WeakIdMap[tuple[Where, int]] = WeakIdMap()  # the last assignment to a module's attribute
        self.drawn: WeakIdMap[Where] = WeakIdMap()  # storages filled at random while a module was being built
        self.stand_ins: WeakIdMap[Weight] = WeakIdMap()  # the gathered tensor that forward reads for a sharded one
        self.changed = False

    def weight_for(self, tensor: Tensor) -> Weight | None:
        return self.weights.get(tensor) or self.stand_ins.get(tensor)

    def next_number(self) -> int:
        return next(self._numbers)

    def add(self, tensor: Tensor, where: Where | None = None) -> Weight:
        weight = self.weights.get(tensor)
        if weight is None:
            number = self.next_number()
            record = Parameter(number, order=number)
            weight = self.weights[tensor] = Weight(record, where or sites.here())
            weight.key = id(tensor)
            record.declared = self.probes.is_declared(tensor)
            weight.in_forward = self.probes.in_forward()
            if not tensor.requires_grad:
                weight.frozen_where = weight.where
            self.changed = True
        return weight

    def succeed(self, weight: Weight, tensor: Tensor) -> None:
        """`w = (w - rate * w.grad).detach().requires_grad_()` makes a new tensor of the same weight."""
        self.weights.forget(weight.key, weight)
        if weight in self._dead:
            self._dead.remove(weight)
        self.weights[tensor] = weight
        weight.key = id(tensor)

    def publish(self, tensor: Tensor, weight: Weight) -> None:
        """Put a weight into the evidence, or bring its entry up to date."""
        record = weight.record
        self.probes.describe(tensor, record)
        record.declared = self.probes.is_declared(tensor)
        record.trainable = tensor.requires_grad or weight.functional
        if not record.trainable and weight.frozen_where is not None:
            record.frozen_at = weight.frozen_where.site()
        if not weight.listed:
            weight.listed = True
            record.built = weight.where.site()
            if record.standing == "free" and weight.in_forward and record.declared and not weight.rewrapped:
                record.standing = "temporary"
            self._evidence.parameters[record.id] = record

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
        self.modules[module] = outside_constructor(sites.here(), module)

    def place(self, value: object) -> None:
        self.placements[value] = sites.here(), self.next_number()
        self.changed = True

    def _died(self, weight: Weight) -> None:
        if weight.listed:
            self._dead.append(weight)

    def bury(self) -> None:
        """Drop the records of dead weights that have nothing new to tell, so that evidence stays bounded."""
        evidence = self._evidence
        while self._dead:
            weight = self._dead.pop()
            record = weight.record
            if not (record.reached or weight.held):
                del evidence.parameters[record.id]
                continue
            symptoms = record.zero.holds, record.dry.holds, record.still.holds, record.non_finite
            graves = self._graves[weight.where.path, record.path if record.model else record.shape, symptoms]
            trained = weight.held or record.moved
            if len(graves) < (1 if not trained else MAX_DEAD_PER_LINE if record.reached < 10 else MAX_DEAD_TRAINED):
                graves.append(record)
            else:
                graves[0].instances += 1
                del evidence.parameters[record.id]
        if len(evidence.models) > 64:
            used = {record.model for record in evidence.parameters.values()}
            evidence.models = {number: model for number, model in evidence.models.items() if number in used}


def outside_constructor(where: Where, instance: object) -> Where:
    """The line that asked for an object, not the `super().__init__()` inside its class."""
    constructors = {f"{kind.__qualname__}.__init__" for kind in type(instance).__mro__}
    stack = list(itertools.dropwhile(lambda position: position[0].co_qualname in constructors, where.stack))
    return where if len(stack) in (0, len(where.stack)) else Where(stack)
