"""Who holds which weights, at what rate, and when they step."""

from collections.abc import Hashable
from typing import Any

from gradwhy.evidence import Evidence, Group, Optimizer, Site
from gradwhy.observe import lookup, names, sites
from gradwhy.observe.common.probes import Fingerprint
from gradwhy.observe.common.pulse import Pair
from gradwhy.observe.common.registry import MAX_DEAD_PER_LINE, Registry, outside_constructor
from gradwhy.observe.sites import Where
from gradwhy.observe.weak import WeakIdMap

NEGLIGIBLE_RATE = 5e-7  # of the peak

AnyOptimizer = Any  # with `param_groups` and `state`, as torch's have


class Stepper:
    """An optimizer's record and passing state. One that is rebuilt for the same weights takes over its forerunner's."""

    def __init__(self, record: Optimizer, where: Where) -> None:
        self.record = record
        self.where = where
        self.stepped = 0  # when it first did, on the scale of `order`
        self.rebuilt = False
        self.members: list[list[int]] = []
        self.last_value: Fingerprint | None = None
        self.looked_at = 0  # its step count then
        self.backwards = 0  # how many had run at its last step
        self.rate_searched = False


class Optimizers:
    def __init__(self, evidence: Evidence, registry: Registry, default_name: str) -> None:
        self._evidence = evidence
        self._registry = registry
        self._default_name = default_name
        self._steppers: WeakIdMap[Stepper] = WeakIdMap()
        self._by_line: dict[Hashable, list[Stepper]] = {}
        self._in_update: set[Stepper] = set()
        self._in_last_update: set[Stepper] = set()
        self._update_order = 0
        self._listing = Where([])
        self._listings = 0
        self.scalers: WeakIdMap[Where] = WeakIdMap()

    @property
    def settled(self) -> bool:
        """A loop that lists the parameters at every step should not pay for it for ever."""
        return self._listings > 2000

    def parameters_listed(self, *_: object, **__: object) -> None:
        where = sites.here()
        self._listings += 1
        if len(where.stack) > 1:
            self._listing = where

    def _listing_for(self, built: Where) -> Site | None:
        """A library that builds an optimizer may ask a function of the user's what to put in it."""
        inner = len(self._listing.stack) - len(built.stack)
        called_back = built.library is not None and inner > 0 and self._listing.path[inner:] == built.path
        return sites.resolve(self._listing.stack[inner - 1]) if called_back else None

    def adopt(self, optimizer: AnyOptimizer, where: Where) -> None:
        if self._steppers.get(optimizer) is None:
            record = self.stepper(optimizer, where).record
            record.adopted = True
            record.order = record.order if self._evidence.steps else 0  # else it was built while watching paused

    def begins_update(self, stepper: Stepper) -> bool:
        """Optimizers that take turns, as a GAN's do, share one update."""
        return stepper in self._in_update or not self._in_update or stepper.record.order > self._update_order

    def stepper(self, optimizer: AnyOptimizer, where: Where | None = None) -> Stepper:
        stepper = self._steppers.get(optimizer)
        if stepper is None:
            where = where or outside_constructor(sites.here(), optimizer)
            record = Optimizer(_kind(optimizer), built=where.site(), order=self._registry.next_number())
            record.listed_at = self._listing_for(where)
            record.name = names.assigned_name(record.built) or self._default_name
            stepper = self._steppers[optimizer] = Stepper(record, where)
            self._evidence.optimizers.append(record)
            self.refresh(optimizer, stepper)
        return stepper

    def refresh(self, optimizer: AnyOptimizer, stepper: Stepper) -> None:
        groups = optimizer.param_groups
        members = [[id(tensor) for tensor in group["params"]] for group in groups]
        if members == stepper.members:
            return
        stepper.members = members
        records = stepper.record.groups
        del records[len(groups) :]
        records += [Group() for _ in groups[len(records) :]]
        for group, record in zip(groups, records, strict=True):
            record.parameters = []
            record.decays = bool(group.get("weight_decay") or group.get("wd"))
            for tensor in group["params"]:
                weight = self._registry.add(tensor)
                weight.held = True
                self._registry.publish(tensor, weight)
                record.parameters.append(weight.record.id)
        self._registry.changed = True

    def pairs(self, optimizer: AnyOptimizer, stepper: Stepper) -> list[Pair]:
        find = self._registry.weights.get
        pairs = [(tensor, find(tensor)) for group in optimizer.param_groups for tensor in group["params"]]
        if not all(weight is not None and weight.held for _, weight in pairs):
            stepper.members = []
            self.refresh(optimizer, stepper)
            return [(tensor, self._registry.add(tensor)) for tensor, _ in pairs]
        return pairs  # type: ignore[return-value]

    def first_step(self, optimizer: AnyOptimizer, stepper: Stepper) -> Stepper:
        """Only now are its groups complete, and any saved state loaded."""
        stepper.stepped = self._registry.next_number()
        record = stepper.record
        line = self._by_line.setdefault(stepper.where.key, [])
        earlier = [old for old in line if old.record.parameters == record.parameters and old.stepped < record.order]
        if earlier:
            old = earlier[-1]
            self._forget(record)
            self._steppers[optimizer] = old
            value = self._first_value(optimizer)
            kept = old.last_value is not None and value is not None and value.same(old.last_value)
            old.record.rebuilds += kept and old.record.stateful and not _has_state(optimizer)
            old.rebuilt = True
            return old
        line.append(stepper)
        if len(line) > MAX_DEAD_PER_LINE:
            for buried in [old for old in line if not self._evidence.parameters.keys() & old.record.parameters]:
                line.remove(buried)
                self._forget(buried.record)
        return stepper

    def _forget(self, record: Optimizer) -> None:
        self._evidence.optimizers = [other for other in self._evidence.optimizers if other is not record]

    def count_step(self, stepper: Stepper, looking: bool) -> None:
        evidence, record = self._evidence, stepper.record
        if self.begins_update(stepper):
            evidence.steps += 1
            self._in_last_update, self._in_update = self._in_update, set()
            self._update_order = self._registry.next_number()
        self._in_update.add(stepper)
        record.steps += 1
        record.longest_pause = max(record.longest_pause, evidence.time - record.time if record.time else 0)
        record.time, record.fed_by = evidence.time, evidence.last_backward
        if looking or record.step_site is None:
            record.step_site = sites.here().site()

    def note_rates(self, optimizer: AnyOptimizer, stepper: Stepper, looking: bool) -> list[float | None]:
        """Returns each parameter's."""
        rates: list[float | None] = []
        for group, kept in zip(optimizer.param_groups, stepper.record.groups, strict=False):
            self._note_rate(group.get("lr"), kept, stepper, looking)
            rates += [kept.rate] * len(group["params"]) if looking else []
        return rates

    def _note_rate(self, value: Any, group: Group, stepper: Stepper, looking: bool) -> None:
        if value is None or not (
            looking or not hasattr(value, "requires_grad") or self._registry.probes.on_host(value)
        ):
            return
        rate = group.rate = abs(float(value))
        if group.first_rate is None:
            group.first_rate = rate
        group.peak_rate = max(group.peak_rate, rate)
        group.stalled.note(rate <= NEGLIGIBLE_RATE * group.peak_rate, self._evidence.time, self._evidence.steps)
        if group.stalled.count and not stepper.record.scheduled and not stepper.rate_searched:
            # Writing to a dict is no event that can be hooked, but a script seldom has two such lines.
            stepper.rate_searched = True
            lines = lookup.item_assignments("lr")
            stepper.record.rate_site = stepper.record.rate_site or (lines[-1] if lines else None)

    def after_step(self, optimizer: AnyOptimizer, stepper: Stepper) -> None:
        if stepper.record.steps == 1:
            states = optimizer.state.values()
            stepper.record.stateful = any(value is not None for state in states for value in _values(state))
        if stepper.rebuilt:
            stepper.last_value = self._first_value(optimizer)

    def _first_value(self, optimizer: AnyOptimizer) -> Fingerprint | None:
        probes = self._registry.probes
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]
        return probes.fingerprint(min(tensors, key=probes.count)) if tensors else None

    def steps_alone(self, stepper: Stepper) -> bool:
        return self._in_update == self._in_last_update == {stepper}

    def update_is_whole(self) -> bool:
        """Whether every optimizer that takes part in an update has had its turn."""
        expected = self._in_last_update or {
            stepper for _, stepper in self._steppers.items() if not stepper.record.adopted
        }
        return expected <= self._in_update

    def note_scaler(self, stepper: Stepper, scaler: object) -> None:
        record = stepper.record
        if (built := self.scalers.pop(scaler)) is not None:
            record.scalers += 1
            record.scaler_built = built.site()
        record.scaler_site = record.scaler_site or sites.here().site()

    def scheduler_built(self, scheduler: object, optimizer: object) -> None:
        if stepper := self._steppers.get(optimizer):
            stepper.record.rate_site = outside_constructor(sites.here(), scheduler).site()
            stepper.record.scheduled = True


def _values(state: object) -> list[object]:
    return list(state.values()) if isinstance(state, dict) else [state]


def _has_state(optimizer: AnyOptimizer) -> bool:
    """Adagrad fills its state when it is built, with a step count of 0."""
    return any(bool(state) and bool(state.get("step", True)) for state in optimizer.state.values())


def _kind(optimizer: AnyOptimizer) -> str:
    return type(getattr(optimizer, "algorithm", optimizer)).__name__
