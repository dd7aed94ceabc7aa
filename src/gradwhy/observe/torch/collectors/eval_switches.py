"""Follows a model from its `eval()` until it is switched back, to see whether it trains meanwhile."""

import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from gradwhy.evidence import Site
from gradwhy.evidence.modes import Layer, LeftInEval
from gradwhy.observe.loop import Loop
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import running

MAX_SWITCHES = MAX_LINES = 8
OPS_PER_PASS = 64  # that are looked at, between two backward passes
UPDATES = 8  # after which a model is known to go on training
PATIENCE = 32  # steps without an update, after which it is known to rest


@dataclass
class _Switch:
    model: "weakref.ref[nn.Module]"
    where: CallStack
    trained_by: Site | None
    step: int  # up to which steps have been booked
    time: int  # up to which updates have been counted
    updates: int = 0
    layers: set[Layer] = field(default_factory=set)
    validated: bool = False
    first_path: object = None  # of the first op after it
    seen_at: int = -1
    left: LeftInEval | None = None

    @cached_property
    def members(self) -> set[int]:
        model = self.model()
        return set() if model is None else running.layers_of(model)


class EvalSwitches:
    def __init__(self, loop: Loop, records: list[LeftInEval]) -> None:
        self._loop, self._evidence = loop, loop.evidence
        self._records = records
        self._train_time = 0  # of the last call of `train()`
        self._ops = self._ops_time = 0
        self.open: list[_Switch] = []
        self.done_at = -1  # no more ops are wanted at this time
        self.awaits_validation = False

    def to_train(self, module: nn.Module) -> None:
        """A script that switches only some layers back has chosen to."""
        self._train_time = self._evidence.time
        self.bring_up_to_date()
        self.open = [s for s in self.open if not (s.model() is module or id(module) in s.members)]

    def to_eval(self, module: nn.Module) -> None:
        evidence = self._evidence
        self.bring_up_to_date()
        last = next((switch for switch in self.open if switch.model() is module), None)
        if last is None and not (vars(module).get("training") and evidence.time > self._train_time):
            return
        where = sites.here().outside(module, "train", "eval")
        switch = _Switch(weakref.ref(module), where, evidence.last_backward, evidence.steps, evidence.time)
        if last is not None:
            switch.trained_by = last.trained_by
            if last.validated:
                switch.time, switch.updates, switch.layers = last.time, last.updates, last.layers
        self.open = [*(other for other in self.open[1 - MAX_SWITCHES :] if other is not last), switch]
        self.done_at, self._ops, self.awaits_validation = -1, 0, True

    def ran_without_graph(self) -> None:
        for switch in self._around_op():
            switch.validated |= switch.first_path is None
        self.awaits_validation = self._ops < OPS_PER_PASS and not all(switch.validated for switch in self.open)

    def ran(self, layer: Layer, result: Any) -> None:
        time = self._evidence.time
        for switch in self._around_op():
            if getattr(result, "requires_grad", False) is True:
                switch.layers.add(layer)
                if switch.seen_at != time:
                    switch.seen_at, path = time, sites.here().path
                    switch.validated |= switch.first_path not in (None, path)  # validation may keep gradients on
                    switch.first_path = switch.first_path or path
                    self._count_update(switch)
        if self._ops >= OPS_PER_PASS or all(switch.updates >= UPDATES and switch.left for switch in self.open):
            self.done_at = time

    def _around_op(self) -> list[_Switch]:
        """Those that have switched off the op that is running."""
        time = self._evidence.time
        self._ops, self._ops_time = self._ops + 1 if self._ops_time == time else 1, time
        modules = running.running().modules
        if not modules or modules[0].training:
            return []
        return [switch for switch in self.open if id(modules[0]) in switch.members and _is_off(switch)]

    def _count_update(self, switch: _Switch) -> None:
        evidence, model = self._evidence, switch.model()
        if model is None or not switch.validated or evidence.last_backward != switch.trained_by:
            return
        weights = running.weights_of(model, self._loop.registry)
        if not any(running.was_updated(weight, switch.time) for weight in weights):
            return
        switch.time, switch.updates, site = evidence.time, switch.updates + 1, switch.where.site()
        left = next((left for left in self._records if left.site == site), None)
        if left is None and len(self._records) < MAX_LINES:
            left = LeftInEval(site, [weights[0].record.id, weights[-1].record.id], switch.step, switch.trained_by)
            self._records.append(left)
        if left is not None:
            switch.left, left.in_a_row = left, max(left.in_a_row, switch.updates)
            left.layers = sorted({*left.layers, *switch.layers}, key=str.lower, reverse=True)

    def bring_up_to_date(self) -> None:
        steps = self._evidence.steps
        self.open = [s for s in self.open if _is_off(s) and (s.left or steps - s.step < PATIENCE)]
        for switch in self.open:
            if switch.left is not None:
                switch.left.steps += steps - switch.step
                switch.step = steps


def _is_off(switch: _Switch) -> bool:
    """Lightning switches back by assignment."""
    model = switch.model()
    return model is not None and not model.training
