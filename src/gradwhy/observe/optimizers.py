"""The optimizers: which holds which weights, at what rate, and when they step."""

from collections.abc import Hashable
from typing import Any

from gradwhy.evidence import Evidence, Group, Optimizer, Site
from gradwhy.observe import schedule
from gradwhy.observe.measure import Fingerprint, Tensor, bounds_above
from gradwhy.observe.registry import MAX_DEAD_PER_LINE, Registry, Weight
from gradwhy.observe.source import bytecode, names, sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.tracker import Pair
from gradwhy.observe.weak import WeakIdMap

# The scale on which a small rate is recorded, as a share of its peak.
RATE_BOUNDS = (1e-4, 5e-5, 2e-5, 1e-5, 5e-6, 2e-6, 1e-6, 5e-7, 2e-7, 1e-7, 5e-8, 2e-8, 1e-8, 0.0)
JUMP = 5  # times its peak, from which a new rate is worth finding the line for
LONG_REST = 16  # backward passes without a step, after which an optimizer is only sampled when it steps again

AnyOptimizer = Any  # with `param_groups` and `state`, as torch's have


class OptimizerState:
    """An optimizer's record and passing state. One that is rebuilt for the same weights takes over its forerunner's."""

    def __init__(self, record: Optimizer, where: CallStack) -> None:
        self.record = record
        self.where = where
        self.stepped = 0  # when it first did, on the scale of `order`
        self.rebuilt = False
        self.members: list[list[int]] = []
        self.slots: list[list[Weight]] = []  # what it had in each place of each group
        self.held: set[Weight] = set()  # the user's weights behind those
        self.last_value: Fingerprint | None = None
        self.sampled_at = 0  # its step count then
        self.pause = 0  # backward passes between its last two steps
        self.backwards = 0  # how many had run at its last step
        self.rate_searched = False

    @property
    def quiet_steps(self) -> int:
        """Before one of its own must be sampled."""
        return 2 * self.sampled_at + schedule.SAMPLE_GAP - self.record.steps

    def resting(self, time: int) -> bool:
        return bool(self.stepped) and time - self.record.time > LONG_REST


class Optimizers:
    def __init__(self, evidence: Evidence, registry: Registry, default_name: str) -> None:
        self._evidence = evidence
        self._registry = registry
        self._default_name = default_name
        self._states: WeakIdMap[OptimizerState] = WeakIdMap()
        self._by_line: dict[Hashable, list[OptimizerState]] = {}
        self._in_update: set[OptimizerState] = set()
        self._in_last_update: set[OptimizerState] = set()
        self._update_order = 0
        self._listing = CallStack([])
        self._listings = 0
        self._replaced: WeakIdMap[bool] = WeakIdMap()

    @property
    def settled(self) -> bool:
        """A loop that lists the parameters at every step should not pay for it for ever."""
        return self._listings > 2000

    def parameters_listed(self, *_: object, **__: object) -> None:
        where = sites.here()
        self._listings += 1
        if len(where.stack) > 1:
            self._listing = where

    def _listing_for(self, built: CallStack) -> Site | None:
        """A library that builds an optimizer may ask a function of the user's what to put in it."""
        path = self._listing.path  # which may have lost its outermost frames
        inner = next((depth for depth in range(1, len(path)) if path[depth:] == built.path[: len(path) - depth]), 0)
        called_back = built.library is not None and inner > 0
        return sites.resolve(self._listing.stack[inner - 1]) if called_back else None

    def adopt(self, optimizer: AnyOptimizer, where: CallStack) -> None:
        if self._states.get(optimizer) is None:
            record = self.state_of(optimizer, where).record
            record.adopted = True
            record.order = record.order if self._evidence.steps else 0  # else it was built while watching paused

    def begins_update(self, state: OptimizerState) -> bool:
        """Optimizers that take turns, as a GAN's do, share one update."""
        return state in self._in_update or not self._in_update or state.record.order > self._update_order

    def state_of(self, optimizer: AnyOptimizer, where: CallStack | None = None) -> OptimizerState:
        state = self._states.get(optimizer)
        if state is None:
            where = where or sites.here().outside(optimizer, "__init__")
            kind = type(getattr(optimizer, "algorithm", optimizer)).__name__
            record = Optimizer(kind, built=where.site(), order=self._registry.next_number())
            record.listed_at = self._listing_for(where)
            record.name = names.assigned_name(record.built) or self._default_name
            state = self._states[optimizer] = OptimizerState(record, where)
            self._evidence.optimizers.append(record)
            self.refresh(optimizer, state)
        return state

    def replace(self, inner: AnyOptimizer, whole: AnyOptimizer) -> None:
        """A library has filled an optimizer with buffers of its own. `whole` shows it as the user built it."""
        self._replaced[inner] = True
        if (state := self._states.get(inner)) is None:
            state = self._states[inner] = self.state_of(whole)
        self._states[whole] = state
        for weight in state.held:
            if weight.home is None and weight.record.model is None:
                self._registry.unlist(weight)
        state.members, state.slots = [], []
        self.refresh(whole, state)

    def behind(self, given: AnyOptimizer) -> AnyOptimizer | None:
        """Itself, or the optimizer whose groups it shows as its own."""
        if self._states.get(given) is not None:
            return given
        members = _members(given)
        return next((known for known, _ in reversed(self._states.items()) if _members(known) == members), None)

    def identify(self, optimizer: AnyOptimizer) -> tuple[int, bool]:
        """Its record's `order`, and whether another one has the very same groups, as a wrapper does."""
        state, own = self._states.get(optimizer), set(map(id, optimizer.param_groups))
        others = (other for other, _ in self._states.items() if other is not optimizer)
        return state.record.order if state else 0, any(id(g) in own for other in others for g in other.param_groups)

    def holds_itself(self, tensor: Tensor) -> bool:
        return any(id(tensor) in group for _, state in self._states.items() for group in state.members)

    def refresh_all(self, regroup: bool = False) -> None:
        """Writing to `param_groups` is no event that can be hooked. `regroup` says that buffers have been found out."""
        for optimizer, state in self._states.items():
            if self._replaced.get(optimizer) is None and (regroup or not state.resting(self._evidence.time)):
                self.refresh(optimizer, state, regroup)

    def refresh(self, optimizer: AnyOptimizer, state: OptimizerState, regroup: bool = False) -> None:
        groups, members = optimizer.param_groups, _members(optimizer)
        if members == state.members and not regroup:
            return
        for group, slots in zip(groups, state.slots, strict=False):
            self._follow_replacements(group["params"], slots)
        state.members = members
        state.slots = [[self._registry.add(tensor) for tensor in group["params"]] for group in groups]
        records = state.record.groups
        del records[len(groups) :]
        records += [Group(built_at_zero=_is_zero(group.get("lr"))) for group in groups[len(records) :]]
        before, state.held = state.held, set()
        for group, record in zip(groups, records, strict=True):
            record.parameters = []
            record.decays = bool(group.get("weight_decay") or group.get("wd"))
            record.maximizes = bool(group.get("maximize"))
            record.settings = _settings(group) if record.settings is None else record.settings
            for tensor, weight in self._behind(group["params"]):
                weight.held = True
                state.held.add(weight)
                self._registry.publish(tensor, weight)
                record.parameters.append(weight.record.id)
        for weight in before - state.held:
            weight.held = any(weight in other.held for _, other in self._states.items())
        self._registry.changed = True

    def _follow_replacements(self, tensors: list[Tensor], slots: list[Weight]) -> None:
        present = {id(tensor) for tensor in tensors}
        for tensor, old in zip(tensors, slots, strict=False) if len(tensors) == len(slots) else ():
            new = self._registry.add(tensor)
            if new is not old and old.key not in present and old.stepped_time and not (new.held or new.stands_for):
                self._registry.take_over(old, tensor)

    def _behind(self, tensors: list[Tensor]) -> list[Pair]:
        """The user's weights, where a library has put its buffers in their place."""
        registry, pairs = self._registry, []
        for tensor in tensors:
            weight = registry.weights.get(tensor)
            if weight is None or weight.record.model in registry.resting:
                weight = registry.add(tensor)
            if weight.stands_for:
                pairs += [(own, w) for w in weight.stands_for if (own := registry.weights.at(w.key)) is not None]
            else:
                pairs.append((tensor, weight))
        return pairs

    def pairs(self, optimizer: AnyOptimizer, state: OptimizerState) -> list[Pair]:
        def listed() -> list[Pair]:
            return [pair for group in optimizer.param_groups for pair in self._behind(group["params"])]

        pairs = listed()
        if len(pairs) == len(state.held) and all(weight in state.held for _, weight in pairs):
            return pairs
        self.refresh(optimizer, state, regroup=not all(weight in state.held for _, weight in pairs))
        return listed()

    def first_step(self, optimizer: AnyOptimizer, state: OptimizerState) -> OptimizerState:
        """Only now are its groups complete, and any saved state loaded."""
        state.stepped = self._registry.next_number()
        record = state.record
        line = self._by_line.setdefault(state.where.key, [])
        earlier = [old for old in line if old.record.parameters == record.parameters and old.stepped < record.order]
        if earlier:
            old = earlier[-1]
            self._forget(record)
            self._states[optimizer] = old
            value = self._first_value(optimizer)
            kept = old.last_value is not None and value is not None and value.same(old.last_value)
            old.record.rebuilds += kept and old.record.stateful and not _has_state(optimizer)
            old.rebuilt, old.members, old.slots = True, state.members, state.slots
            return old
        line.append(state)
        if len(line) > MAX_DEAD_PER_LINE:
            for dead in [old for old in line if not self._evidence.parameters.keys() & old.record.parameters]:
                line.remove(dead)
                self._forget(dead.record)
        return state

    def _forget(self, record: Optimizer) -> None:
        self._evidence.optimizers = [other for other in self._evidence.optimizers if other is not record]

    def passed_over(self, state: OptimizerState) -> list[Weight]:
        """With an optimizer for each weight, one that gets no gradient is not stepped. Those of the last update."""
        if len(state.held) != 1 or not self._in_update:
            return []
        (model,) = (weight.record.model for weight in state.held)
        others = (other for _, other in self._states.items() if other not in self._in_update and len(other.held) == 1)
        alike = (weight for other in others if other.where.key == state.where.key for weight in other.held)
        return [weight for weight in alike if model is not None and weight.record.model == model]

    def count_step(self, state: OptimizerState, sampling: bool) -> None:
        evidence, record = self._evidence, state.record
        if self.begins_update(state):
            self._in_last_update, self._in_update = self._in_update, set()
            self._update_order = self._registry.next_number()
        self._in_update.add(state)
        record.steps += 1
        state.pause = evidence.time - record.time if record.time else 0
        record.longest_pause = max(record.longest_pause, state.pause)
        record.time, record.fed_by = evidence.time, evidence.last_backward
        if sampling or record.step_site is None:
            record.step_site = sites.here().site()

    def note_rates(self, optimizer: AnyOptimizer, state: OptimizerState, sampling: bool) -> list[float | None]:
        """Returns each parameter's."""
        rates: list[float | None] = []
        for group, kept in zip(optimizer.param_groups, state.record.groups, strict=False):
            self._note_rate(group.get("lr"), kept, state, sampling)
            rates += [kept.rate] * len(kept.parameters) if sampling else []
        return rates

    def _note_rate(self, value: Any, group: Group, state: OptimizerState, sampling: bool) -> None:
        if value is None or not (
            sampling or not hasattr(value, "requires_grad") or self._registry.measure.on_host(value)
        ):
            return
        if (rate := abs(float(value))) == group.rate:
            group.relative_rate.repeat(1, self._evidence.time)
            return
        group.rate = rate
        if group.first_rate is None:
            group.first_rate = rate
        has_jumped = state.record.steps > 2 and rate > JUMP * group.peak_rate > 0  # a warm-up begins with jumps
        group.peak_rate = max(group.peak_rate, rate)
        small = bounds_above(RATE_BOUNDS, rate, group.peak_rate)
        group.relative_rate.note(small, self._evidence.time, self._evidence.steps)
        if (small or has_jumped) and not (state.record.scheduled or state.record.rate_site or state.rate_searched):
            # Writing to a dict is no event that can be hooked, but a script seldom has two such lines.
            state.rate_searched = bool(small)
            if (lines := bytecode.item_assignments("lr")) and (small or len(lines) == 1):  # the last is often a decay
                state.record.rate_site = lines[-1]

    def after_step(self, optimizer: AnyOptimizer, state: OptimizerState) -> None:
        if state.record.steps == 1:
            states = optimizer.state.values()
            state.record.stateful = any(value is not None for state in states for value in _values(state))
        if state.rebuilt:
            state.last_value = self._first_value(optimizer)

    def _first_value(self, optimizer: AnyOptimizer) -> Fingerprint | None:
        measure = self._registry.measure
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]
        return measure.fingerprint(min(tensors, key=measure.count)) if tensors else None

    def stepped_since(self, time: int) -> list[OptimizerState]:
        return [state for _, state in self._states.items() if state.record.time > time]

    def steps_alone(self, state: OptimizerState) -> bool:
        return self._in_update == self._in_last_update == {state}

    def update_is_whole(self) -> bool:
        """Whether every optimizer that takes part in an update has had its turn."""
        expected = self._in_last_update or {state for _, state in self._states.items() if not state.record.adopted}
        return expected <= self._in_update

    def scheduler_built(self, scheduler: object, optimizer: object) -> None:
        if state := self._states.get(optimizer):
            self.note_rate_setter(state, sites.here().outside(scheduler, "__init__"), scheduled=True)

    def state_loaded(self, optimizer: object) -> None:
        """That replaces its rates too."""
        if state := self._states.get(optimizer):
            state.record.loaded_at = sites.here().site()

    def note_rate_setter(self, state: OptimizerState, where: CallStack | None, scheduled: bool) -> None:
        state.record.rate_site = where.site() if where else None
        state.record.scheduled |= scheduled


def _settings(group: Any) -> dict[str, float]:
    found = {name: group.get(name) for name in ("weight_decay", "wd", "momentum", "eps")}
    betas = group.get("betas")
    found |= dict(zip(("beta1", "beta2"), betas if isinstance(betas, tuple | list) else (), strict=False))
    return {name: float(value) for name, value in found.items() if isinstance(value, int | float)}


def _is_zero(rate: object) -> bool:
    return isinstance(rate, int | float) and rate == 0


def rate_range(group: Group) -> tuple[float, float]:
    """A rate above the first and up to the second is recorded as the last one was. It is empty for a rate of 0."""
    edges = [JUMP * group.peak_rate, *(bound * group.peak_rate for bound in RATE_BOUNDS), 0.0]
    reached = len(group.relative_rate.bounds_held())
    return edges[reached + 1], edges[reached]


def _members(optimizer: AnyOptimizer) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _values(state: object) -> list[object]:
    return list(state.values()) if isinstance(state, dict) else [state]


def _has_state(optimizer: AnyOptimizer) -> bool:
    """Adagrad fills its state when it is built, with a step count of 0."""
    return any(bool(state) and bool(state.get("step", True)) for state in optimizer.state.values())
