"""The trace's picture of a step: which values came from which, with or without an autograd graph.

It holds no tensors. Sets of weights are bit masks, so that an op inherits them from its inputs at no cost.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradwhy.evidence import BlockerKind, Site
from gradwhy.observe.common.registry import Weight
from gradwhy.observe.sites import Where

_serials = itertools.count()
MEMORY = 4  # backward passes for which an op counts as a cause


class Gap(NamedTuple):
    """Why the gradient does not pass back through an op."""

    kind: BlockerKind
    op: str
    site: Site | None = None  # if that is not the op's own line


class Op:
    __slots__ = (
        "bad_input",  # an operand from outside the trace was not finite
        "blind",  # some of its history was not traced
        "gap",
        "gradient_of",
        "graph",  # it had a grad_fn
        "guessed",  # its parents are a guess: the value passed through Python numbers or numpy
        "in_function",
        "is_gradient_of",
        "joined",  # weights that a gradient would reach from here
        "layered",  # it has been through a layer
        "name",
        "node",  # its name in a stored graph, where that has no line of its own
        "numel",
        "parents",
        "raw",  # leaves that got here without passing a layer
        "reads",  # weights that its value depends on
        "rewrap",  # a value enters torch again, or gets a new graph
        "serial",
        "time",
        "total",
        "update_of",
        "weight",
        "weighted",  # it has a tensor operand that is not among its parents
        "where",
    )

    def __init__(self, name: str, where: Where | None, parents: Iterable["Op"], time: int) -> None:
        self.name, self.where, self.time = name, where, time
        self.parents = tuple(parents)
        self.serial = next(_serials)
        self.reads = self.joined = self.raw = self.gradient_of = 0
        self.blind = self.layered = False
        for parent in self.parents:
            self.reads |= parent.reads
            self.joined |= parent.joined
            self.raw |= parent.raw
            self.gradient_of |= parent.gradient_of
            self.blind |= parent.blind
            self.layered |= parent.layered
        self.graph = self.guessed = self.rewrap = self.weighted = self.in_function = self.bad_input = False
        self.numel, self.node = 1, ""
        self.total: float | None = None
        self.gap: Gap | None = None
        self.weight: Weight | None = None
        self.update_of: Weight | None = None
        self.is_gradient_of: Weight | None = None

    def cut(self, gap: Gap) -> None:
        if self.joined:
            self.gap = gap
        self.joined = 0

    @property
    def blocked(self) -> int:
        """The weights whose gradient stops here."""
        mask = 0
        if self.gap is not None:
            for parent in self.parents:
                mask |= parent.joined
        return mask

    def site(self) -> Site | None:
        return self.where.site() if self.where else None


def ancestry(roots: Iterable[Op], time: int) -> list[Op]:
    """The roots and what they came from, latest first. State carried over from long-gone steps is left out."""
    seen = {root.serial: root for root in roots}
    waiting = list(seen.values())
    while waiting:
        op = waiting.pop()
        if op.time == 0 or op.time > time - MEMORY:
            for parent in op.parents:
                if parent.serial not in seen:
                    seen[parent.serial] = parent
                    waiting.append(parent)
    return [seen[serial] for serial in sorted(seen, reverse=True)]


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
