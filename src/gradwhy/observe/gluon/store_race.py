"""The one stretch in which merely waiting for an array changes MXNet's result.

On several contexts, a Trainer's first step copies every Parameter from the first context to the others. Under
`static_shape` the engine is not told that backward writes BatchNorm's statistics, so the copy does not wait for it, and
undoes that write unless backward has finished. Whoever waits, or takes long, before the copy decides the outcome.
"""

from mxnet import gluon

from gradwhy.observe.gluon.trainers import TrainerView
from gradwhy.observe.registry import Registry
from gradwhy.observe.weak import WeakIdMap

PASSES_PER_CONTEXT = 8  # a Trainer that has not stepped by then may never do so


class StoreRace:
    def __init__(self, registry: Registry, views: WeakIdMap[TrainerView]) -> None:
        self._registry = registry
        self._views = views
        self._passes: WeakIdMap[tuple[object, int]] = WeakIdMap()  # by Trainer: its list of what to copy, and a count
        self.trainers: list[TrainerView] = []  # those whose copy may overtake a backward

    def refresh(self, passes: int = 0) -> bool:
        """Counts backward passes, and returns whether the race is on."""
        self.trainers = [view for trainer, view in self._views.items() if self._is_racing(trainer, passes)]
        return bool(self.trainers)

    def _is_racing(self, trainer: gluon.Trainer, passes: int) -> bool:
        waiting, contexts = trainer._params_to_init, len(trainer._contexts)
        if not waiting or contexts < 2:
            return False
        known, count = self._passes.get(trainer) or (None, 0)
        count = passes + (count if known is waiting else 0)
        self._passes[trainer] = waiting, count
        return count <= PASSES_PER_CONTEXT * contexts and not self._statistics().isdisjoint(p.name for p in waiting)

    def _statistics(self) -> set[str]:
        states = (vars(block) for block, _ in self._registry.modules.items())
        return {
            name
            for state in states
            if state.get("_cached_op") is not None and dict(state["_flags"]).get("static_shape")
            for name in state["_cached_graph"][1].list_auxiliary_states()
        }
