"""Torch's schedulers: each one's size, its steps, and the rates that it sets."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from gradwhy.evidence.schedules import Scheduler, Schedules
from gradwhy.observe.collector import Collector
from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.loop import Loop
from gradwhy.observe.source import names, sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import private
from gradwhy.observe.weak import WeakIdMap

MAX_SCHEDULERS = 32
DECADES = 6
# Those that do not go through the base class's `__init__` or `step`.
OWN_INIT = ("ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")
OWN_STEP = (*OWN_INIT, "CosineAnnealingWarmRestarts")
LENGTHS = ("T_max", "total_steps", "total_iters")


class SchedulesCollector(Collector):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._schedules = loop.evidence.schedules = Schedules()
        self._records: WeakIdMap[Scheduler] = WeakIdMap()
        self._building = 0  # a constructor takes a step of its own

    def install(self) -> None:
        guard = self._loop.guard
        guard.passing.add(self._stepped)
        for kind in (LRScheduler, *(getattr(lr_scheduler, name) for name in OWN_INIT)):
            guard.wrap(kind, "__init__", self._before_building, self._built)
        for kind in (LRScheduler, *(getattr(lr_scheduler, name) for name in OWN_STEP)):
            guard.patches.set(kind, "step", self._watched(kind.step))

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        guard = self._loop.guard

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            try:  # a warning, such as torch's about the order of the steps, names its caller
                result = tracebacks.call_as(sys._getframe(1), original, args, kwargs)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise
            has_argument = len(args) + len(kwargs) > 1 and any(a is not None for a in (*args[1:], *kwargs.values()))
            plan = self._records.get(args[0])
            if plan and not (has_argument or plan.told_position or self._building) and (plan.steps + 1).bit_count() > 1:
                guard.count(self._note_step, args[0], plan)
            else:
                guard.run(self._stepped, args[0], has_argument)
            return result

        private.never_compile(step, callees=False)
        return step

    def _before_building(self, scheduler: LRScheduler, *_: object, **__: object) -> list[LRScheduler]:
        self._building += 1
        return [scheduler]

    def _built(self, built: list[LRScheduler], _: object, error: BaseException | None) -> None:
        self._building -= 1
        if error is None:
            self._add(built[0], sites.here().outside(built[0], "__init__"))

    def adopt(self, scheduler: LRScheduler, where: CallStack) -> None:
        if self._records.get(scheduler) is None and "optimizer" in vars(scheduler):
            self._add(scheduler, where).adopted = True

    def _add(self, scheduler: Any, where: CallStack) -> Scheduler:
        kind: Any = next(kind for kind in type(scheduler).__mro__ if kind.__module__.startswith("torch."))
        site = where.site()
        plan = self._records[scheduler] = Scheduler(kind.__name__, names.assigned_name(site) or "scheduler", site)
        plan.hidden = type(scheduler).step is not kind.step
        self._describe(scheduler, plan)
        plan.rate = _rate(scheduler)
        plan.peak_rate = plan.rate or 0.0
        self._schedules.schedulers = [*self._schedules.schedulers[1 - MAX_SCHEDULERS :], plan]
        return plan

    def _describe(self, scheduler: Any, plan: Scheduler) -> None:
        """Again now and then, because a saved state may have been loaded."""
        optimizer, settings = scheduler.optimizer, vars(scheduler)
        plan.optimizer, plan.shares_groups = self._loop.optimizers.identify(optimizer)
        function = next(iter(settings.get("lr_lambdas", ())), None)
        sizes = {name: settings.get(name) for name in LENGTHS}
        if type(function) is functools.partial:  # as Transformers builds them
            sizes["num_training_steps"] = function.keywords.get("num_training_steps")
        for name, size in sizes.items():
            if type(size) in (int, float) and 0 < size < sys.maxsize:
                plan.length_name, plan.length = name, int(size)
        group: dict[str, Any] = next(iter(optimizer.param_groups), {})
        plan.top_rate = _number(next(iter(settings.get("max_lrs", ())), group.get("max_lr", group.get("initial_lr"))))

    def _stepped(self, scheduler: Any, has_argument: bool) -> None:
        if self._building:
            return
        if (plan := self._records.get(scheduler)) is None:
            self.adopt(scheduler, CallStack([]))
            return
        self._note_step(scheduler, plan)
        plan.told_position = has_argument and plan.kind != "ReduceLROnPlateau"
        if plan.steps.bit_count() == 1:
            self._describe(scheduler, plan)
            plan.step_site = sites.here().site()
        if plan.steps == 1:
            plan.first_update = self._loop.evidence.steps

    def _note_step(self, scheduler: Any, plan: Scheduler) -> None:
        evidence = self._loop.evidence
        plan.steps += 1
        plan.last_update, plan.previous_time, plan.time = evidence.steps, plan.time, evidence.time
        plan.position = _number(vars(scheduler).get("last_epoch")) or 0
        if (rate := _rate(scheduler)) is not None and rate != plan.rate:
            _note_rate(plan, rate)


def _note_rate(plan: Scheduler, rate: float) -> None:
    if rate > (plan.rate or 0.0):
        plan.rises, plan.peak_rate = plan.rises + 1, max(plan.peak_rate, rate)
    else:
        plan.last_fall = plan.steps
    plan.rate = rate
    if plan.low_since or rate <= 0.101 * plan.peak_rate:
        decades = 0
        while decades < DECADES and rate <= 1.01 * plan.peak_rate / 10 ** (decades + 1):
            decades += 1
        if decades != len(plan.low_since):
            plan.low_since = {n: plan.low_since.get(n, plan.steps) for n in range(1, decades + 1)}


def _rate(scheduler: Any) -> float | None:
    groups = scheduler.optimizer.param_groups
    return _number(groups[0].get("lr")) if groups else None


def _number(value: object) -> float | None:
    """Not that of a tensor, which may be on a device."""
    return float(value) if isinstance(value, (int, float)) else None
