"""The evidence that something which shares a weight's memory was taken for a copy."""

from abc import ABC, abstractmethod

from gradwhy.evidence import Alias, AliasUse, Site
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites

PILE = 3  # a variable that is assigned in a loop holds two for a moment
MAX_ALIASES = 20_000


class AliasCollector(LoopPart, Collector, ABC):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._aliases: list[Alias] = []
        loop.evidence.aliases = self._aliases

    @abstractmethod
    def count_piles(self) -> bool:
        """Report lines whose aliases from many steps are all alive. Returns whether any alias has outlived a step."""

    def before_backward(self, backward: Backward) -> None:
        if self._loop.tracker.sampling:
            self._loop.curious = self.count_piles()

    def bring_up_to_date(self, final: bool) -> None:
        if final:
            self.count_piles()

    def _note(self, site: Site | None, use: AliasUse, weight: Weight) -> None:
        alias = next((alias for alias in self._aliases if alias.site == site), None)
        if alias is None:
            alias = Alias(site, use, None if use in ("piled", "shallow") else sites.here().site())
            self._aliases.append(alias)
        if weight.record.id not in alias.parameters and len(alias.parameters) < MAX_ALIASES:
            alias.parameters.append(weight.record.id)
