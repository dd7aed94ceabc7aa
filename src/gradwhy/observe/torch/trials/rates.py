"""Multiply the learning rate for the length of each step, so that schedules go on as they were written."""

from types import ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.collectors.trial import TrialCollector
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.torch.hooks.steps import FOREIGN_OPTIMIZERS


class Rates(LoopPart, Collector):
    def __init__(self, loop: Loop, trial: TrialCollector) -> None:
        super().__init__(loop)
        self._change, self._record = trial.change, trial.record
        self._changed: list[list[tuple[dict[str, Any], Any]]] = []  # for each step in progress, groups and their rates

    def install(self) -> None:
        guard = self._loop.guard
        guard.patches.on_undo(register_optimizer_step_pre_hook(guard.hook(self._before)).remove)
        guard.patches.on_undo(register_optimizer_step_post_hook(guard.hook(self._after)).remove)

        def imported(module: ModuleType) -> None:
            guard.wrap(getattr(module, FOREIGN_OPTIMIZERS[module.__name__]), "step", self._before, self._after)

        for name in FOREIGN_OPTIMIZERS:
            guard.patches.after_import(name, imported)

    def _before(self, optimizer: Any, *_: object, **__: object) -> bool:
        order = self._optimizers.state_of(optimizer).record.order
        groups = vars(optimizer).get("hypers") or optimizer.param_groups  # fastai's groups are made on demand
        groups = [group for group in groups if group.get("lr") is not None]
        if order not in self._record.built_rates and groups:
            self._record.built_rates[order] = max(float(group.get("initial_lr", group["lr"])) for group in groups)
        taken = {id(group) for step in self._changed for group, _ in step}  # a wrapper shares its inner one's groups
        is_chosen = self._change.factor != 1 and self._change.optimizer in (None, order)
        self._changed.append([(group, group["lr"]) for group in groups if is_chosen and id(group) not in taken])
        for group, rate in self._changed[-1]:
            group["lr"] = rate * self._change.factor
            self._record.rate_changes += 1
        return True

    def _after(self, *_: object) -> None:
        for group, rate in self._changed.pop() if self._changed else ():
            group["lr"] = rate

    def before_backward(self, backward: Backward) -> None:
        """An update by hand has no rate to set, and is taken to be in proportion to the gradient."""
        if (factor := self._change.factor) != 1 and not self._evidence.optimizers:
            for root in (root for root in backward.roots if root.requires_grad):
                root.register_hook(lambda gradient: gradient * factor)
                self._record.rate_changes += 1
