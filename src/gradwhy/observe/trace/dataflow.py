"""The trace's picture of a step: which values came from which, with or without an autograd graph.

It holds no tensors. Sets of weights are bit masks, so that an op inherits them from its inputs at no cost.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradwhy.evidence import BlockerKind, Site
from gradwhy.observe.registry import Weight
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.walk import reachable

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
        "detail",  # an argument that a fix must name
        "discrete",  # its result is not a real number
        "exponent",  # of a power with a number, where the framework's graph does not keep it
        "gap",
        "gradient_of",
        "graph",  # it had a grad_fn
        "guessed",  # its parents are a guess: the value passed through Python numbers or numpy
        "in_function",
        "is_gradient_of",
        "joined",  # weights that a gradient would reach from here
        "layered",  # it has been through a layer
        "name",
        "negates",  # it subtracts its only parent from something
        "node",  # its name in a stored graph, where that has no line of its own
        "numel",
        "parents",
        "raw",  # leaves that got here without passing a layer
        "reads",  # weights that its value depends on
        "rewrap",  # a value enters torch again, or gets a new graph
        "serial",
        "shape",
        "time",
        "total",
        "update_of",
        "void",  # the op by which it is 0: a difference between a tensor and itself
        "weight",
        "weighted",  # it has a tensor operand that is not among its parents
        "where",
    )

    def __init__(self, name: str, where: CallStack | None, parents: Iterable["Op"], time: int) -> None:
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
        self.negates = self.discrete = False
        self.graph = self.guessed = self.rewrap = self.weighted = self.in_function = self.bad_input = False
        self.numel, self.node, self.detail = 1, "", ""
        self.shape: tuple[int, ...] = ()
        self.total: float | None = None
        self.exponent: float | None = None
        self.gap: Gap | None = None
        self.void: Op | None = None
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
    found = reachable(roots, lambda op: op.parents if op.time == 0 or op.time > time - MEMORY else ())
    return sorted(found, key=lambda op: -op.serial)


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
