"""The ops at which a gradient stops, ranked by how likely each is to be a mistake. Most of them are meant."""

import math
from typing import NamedTuple

from gradwhy.evidence import Blocker, Mark, Site
from gradwhy.observe.trace.dataflow import Op, ancestry


class Route(NamedTuple):
    """How well an op's value gets to the loss. Less is better, field by field."""

    guesses: int = 0
    choices: int = 0  # such as the `argmax` that picks an action: no gradient would pass those anyway
    mixes: int = 0  # sums and products with data, by which a prediction becomes part of a target
    unseen: int = 0  # guesses at a value that no op was seen to bring in, as one from before the trace
    gaps: int = 0
    spread: float = 0.0  # a statistic that is broadcast carries less of a value than the value itself does


class Stop(NamedTuple):
    op: Op
    route: Route
    rewrap: Op | None
    is_old: bool  # it ran before the last backward, as acting does

    @property
    def doubts(self) -> tuple[int, int, bool]:
        return self.route.guesses, self.route.choices, self.is_old

    def site(self) -> Site | None:
        return (self.op.gap and self.op.gap.site) or self.op.site()


def stops(roots: list[Op], time: int) -> list[Stop]:
    """The ops behind these at which some gradient stops, the likeliest cause first."""
    best: dict[int, tuple[Route, Op | None]] = {root.serial: (Route(), None) for root in roots}
    found = []
    for op in ancestry(roots, time):
        route, rewrap = best[op.serial]
        if op.gap is not None:
            found.append(Stop(op, route, rewrap, op.time < time - 1))
        guesses, choices, mixes, unseen, gaps, spread = route
        guesses, choices, gaps = guesses + op.guessed, choices + op.discrete, gaps + (op.gap is not None)
        mixes += op.weighted and op.name in ("add", "mul")
        for parent in op.parents:
            wider = math.log(max(op.numel / max(parent.numel, 1), 1))
            onward = Route(guesses, choices, mixes, unseen + (parent.guessed and not op.rewrap), gaps, spread + wider)
            if parent.serial not in best or onward < best[parent.serial][0]:
                best[parent.serial] = onward, op if op.rewrap and not (rewrap and op.guessed) else rewrap
    return sorted(found, key=lambda stop: (stop.doubts, stop.route, -stop.op.serial))


def blocker_at(stop: Stop, others: list[Stop]) -> Blocker:
    """If one of the `others` would give the same weights a gradient just as well, it is named too."""
    assert stop.op.gap is not None
    kind, name, _ = stop.op.gap
    site, own = stop.site(), stop.op.site()
    related = [Mark(own, "this ran without a graph")] if site and own and own.line != site.line else []
    again = stop.rewrap.site() if stop.rewrap else None
    if again and site and (again.file, again.line) != (site.file, site.line):
        related.append(Mark(again, "the value comes back here, without its history"))
    blocker = Blocker(kind, name, site, related, exact=not stop.route.guesses, flat=kind == "zero", node=stop.op.node)
    blocker.direct = not any(stop.doubts)
    blocker.is_last = not stop.route.gaps
    if blocker.direct and site is not None:
        mask = stop.op.blocked
        near = (other for other in others if other.doubts == stop.doubts and other.route.spread <= stop.route.spread)
        alike = (other.site() for other in near if other.op.blocked & mask)
        blocker.rival = next((at for at in alike if at and (at.file, at.line) != (site.file, site.line)), None)
    return blocker
