"""Which uses of a weight one backward reaches, what each is called, and which terms of the loss each belongs to."""

import ast
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from gradwhy.evidence import Site
from gradwhy.observe import lookup, names, sites
from gradwhy.observe.common import blame
from gradwhy.observe.common.clock import Pass
from gradwhy.observe.common.dataflow import Op
from gradwhy.observe.common.registry import Weight
from gradwhy.observe.common.tables import Piece, describe_reduction
from gradwhy.observe.gluon import arrays, probes
from gradwhy.observe.gluon.arrays import Array
from gradwhy.observe.gluon.flow import edges_of, recorded_below
from gradwhy.observe.gluon.tracer import Detail
from gradwhy.observe.sites import Where

UNORDERED = "calls inside one hybridized block do not come in forward order; `hybridize(False)` gives each its line"
UNSPLIT = "calls inside one hybridized block are shown together; `hybridize(False)` gives each its share"


class Probe(NamedTuple):
    weight: Weight
    use: Op
    zero: Array


class Term(NamedTuple):
    label: str
    site: Site | None
    below: set[Op]
    reduction: str
    has_graph: bool


class Use(NamedTuple):
    piece: Piece  # with a numpy gradient
    terms: tuple[int, ...]


class Shares:
    def __init__(self, backward: Pass, made: list[Probe], details: dict[Op, Detail]) -> None:
        self._details = details
        self.notes: list[str] = []
        order = recorded_below([backward.loss] if backward.loss else [], details | _joint(backward, details))
        self._readers: defaultdict[Op, list[tuple[Op, int]]] = defaultdict(list)
        for op in reversed(order):
            for slot, parent in edges_of(op, details):
                self._readers[parent].append((op, slot))
        self._probes: defaultdict[Weight, list[Probe]] = defaultdict(list)
        for probe in made:
            if probe.use in self._readers:
                self._probes[probe.weight].append(probe)
        self.uses = {probe.use for found in self._probes.values() for probe in found}
        parts = blame.terms(backward.loss) if backward.loss else []
        summed = max((root.size for root in backward.roots), default=1)
        terms = [self._term(part, backward.where, summed) for part in sorted(parts, key=lambda part: part.op.serial)]
        alike: dict[tuple[str, Site | None], Term] = {}  # the parts of one call, or the turns of a loop
        for term in terms:
            known = alike.setdefault(term[:2], term)
            alike[term[:2]] = known._replace(
                below=known.below | term.below, has_graph=known.has_graph or term.has_graph
            )
        self.terms = sorted(
            alike.values(), key=lambda term: (term.site.line, term.site.column) if term.site else (0, 0)
        )

    def _term(self, part: blame.Term, backward: Where, summed: int) -> Term:
        top, reduction = part.op, ""
        while len(readers := self._readers[top]) == 1 and readers[0][0] is not part.added_by:
            if readers[0][0].name in ("mean", "sum") and top.numel > readers[0][0].numel == 1 and top.layered:
                reduction = describe_reduction(readers[0][0].name, top.numel)
            top = readers[0][0]
        if summed > 1:
            reduction = describe_reduction("sum", summed, ", because backward sums a per-sample loss")
        label, site = self._operand(top, part.added_by) or _own_label(top, backward)
        below = {
            *recorded_below([part.op], self._details),
            *(op for op, _ in self._readers[part.op] if part.op in self.uses),
        }
        return Term(label, site, below, reduction, bool(part.op.joined))

    def _operand(self, op: Op, adder: Op | None) -> tuple[str, Site | None] | None:
        """As the line that adds it writes it."""
        if adder is None or adder.where is None or not adder.where.stack or adder not in self._details:
            return None
        position, inputs = adder.where.stack[0], self._details[adder].inputs
        node = lookup.expression_at(position)
        if op not in inputs or len(inputs) != 2 or not isinstance(node, ast.BinOp) or not (op.graph or op.gap):
            return None
        site = lookup.node_site(
            position[0].co_filename, [node.left, node.right][inputs.index(op)], position[0].co_qualname
        )
        return site.text, site

    def inner_outputs(self) -> set[tuple[str, int]]:
        """A cached op reads a weight once for all its nodes. Their parts are what the op hook calls these."""
        shared = (self._readers[use] for use in self.uses if len(self._readers[use]) > 1)
        return {(self._details[op].node, slot) for readers in shared for op, slot in readers}

    def of(self, weight: Weight, inner: dict[tuple[str, int], list[Any]]) -> list[Use]:
        found: list[tuple[list[Op], Any, str]] = []  # the ops that may have made it, a gradient, and a remark
        for probe in self._probes[weight]:
            if arrays.is_fresh(probe.zero):
                found += self._split(self._readers[probe.use], probes.values_of(probe.zero.grad), inner)
        stacks = [readers[0].where.stack[::-1] if readers[0].where else [] for readers, _, _ in found]
        uses = []
        for (readers, gradient, remark), position in zip(found, sites.telling_positions(stacks), strict=True):
            site = sites.resolve(position) if position else readers[0].site()
            if remark:
                site = sites.resolve(shared) if (shared := _common_caller(readers)) else site
            terms = tuple(index for index, term in enumerate(self.terms) if term.below.intersection(readers))
            uses.append(Use(Piece(remark or (site.text if site else readers[0].name), site, gradient), terms))
        return uses

    def _split(
        self, readers: list[tuple[Op, int]], whole: Any, inner: dict[tuple[str, int], list[Any]]
    ) -> list[tuple[list[Op], Any, str]]:
        by_name: defaultdict[tuple[str, int], list[Op]] = defaultdict(list)
        for op, slot in readers:
            by_name[self._details[op].node, slot].append(op)
        if len(readers) == 1:
            return [([readers[0][0]], whole, "")]
        parts = {key: inner.get(key, []) for key in by_name}
        if all(len(parts[key]) == len(ops) for key, ops in by_name.items()):
            everything = [part for found in parts.values() for part in found]
            if all(part is not None and part.shape == whole.shape for part in everything):
                if np.abs(sum(everything) - whole).max() <= 1e-3 * max(np.abs(part).max() for part in everything):
                    self.notes += [UNORDERED] * any(len(ops) > 1 for ops in by_name.values())
                    return [
                        (ops, part, f"one of {len(ops)} calls" if len(ops) > 1 else "")
                        for key, ops in by_name.items()
                        for part in parts[key]
                    ]
        self.notes.append(UNSPLIT)
        return [([op for op, _ in readers], whole, f"{len(readers)} calls together")]


def _joint(backward: Pass, details: dict[Op, Detail]) -> dict[Op, Detail]:
    """Several heads are one sum, which no op made."""
    loss = backward.loss
    return {loss: Detail(list(loss.parents))} if loss is not None and loss not in details else {}


def _common_caller(readers: list[Op]) -> sites.Position | None:
    stacks = [op.where.stack[::-1] if op.where else [] for op in readers]
    common = [level[0] for level in zip(*stacks, strict=False) if len(set(level)) == 1]
    return common[0] if common else None


def _own_label(op: Op, user: Where) -> tuple[str, Site | None]:
    """The variable that it was put in, or the expression that made it, as seen from the function that runs backward."""
    stack = op.where.stack if op.where else []
    functions = {id(code) for code, _ in user.stack}
    position = next((at for at in stack if id(at[0]) in functions), stack[0] if stack else None)
    if position is None:
        return op.name, None
    site = sites.resolve(position)
    return names.value_name(site), site
