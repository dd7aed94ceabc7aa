"""Which uses of a weight one backward reaches, what each is called, and which terms of the loss each belongs to."""

import ast
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from gradwhy.evidence import Site
from gradwhy.observe.collector import Backward
from gradwhy.observe.explain.tables import Label, Piece, describe_reduction, source_order
from gradwhy.observe.gluon import arrays, measure
from gradwhy.observe.gluon.arrays import Array
from gradwhy.observe.gluon.flow import edges_of, recorded_below
from gradwhy.observe.gluon.tracer import Detail
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import lookup, names, sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace import terms as splitting
from gradwhy.observe.trace.dataflow import Op

UNORDERED = "calls inside one hybridized block do not come in forward order; `hybridize(False)` gives each its line"
UNSPLIT = "calls inside one hybridized block are shown together; `hybridize(False)` gives each its share"

Terms = tuple[int, ...]  # of the loss, by their places in it
Inner = dict[tuple[str, int], list[Any]]  # what the op hook heard, by node and slot
_Part = tuple[list[Op], Any, str]  # the ops that may have made it, a gradient, and a remark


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
    terms: Terms


class Shares:
    def __init__(self, backward: Backward, made: list[Probe], details: dict[Op, Detail]) -> None:
        self._details = details
        self.notes: list[str] = []
        order = recorded_below([backward.loss] if backward.loss else [], details | _joint(backward, details))
        self._readers: defaultdict[Op, list[tuple[Op, int]]] = defaultdict(list)
        for op in reversed(order):
            for slot, parent in edges_of(op, details):
                self._readers[parent].append((op, slot))
        self._measures: defaultdict[Weight, list[Probe]] = defaultdict(list)
        for probe in made:
            if probe.use in self._readers:
                self._measures[probe.weight].append(probe)
        self.uses = {probe.use for found in self._measures.values() for probe in found}
        parts = splitting.terms(backward.loss) if backward.loss else []
        summed = max((root.size for root in backward.roots), default=1)
        terms = [self._term(part, backward.where, summed) for part in sorted(parts, key=lambda part: part.op.serial)]
        alike: dict[Label, Term] = {}  # the parts of one call, or the turns of a loop
        for term in terms:
            known = alike.setdefault(term[:2], term)
            known.below.update(term.below)
            alike[term[:2]] = known._replace(has_graph=known.has_graph or term.has_graph)
        self.terms = sorted(alike.values(), key=lambda term: source_order(term.site))

    def _term(self, part: splitting.Term, backward: CallStack, summed: int) -> Term:
        top, reduction = part.op, ""
        while len(readers := self._readers[top]) == 1 and readers[0][0] is not part.added_by:
            if readers[0][0].name in ("mean", "sum") and top.numel > readers[0][0].numel == 1 and top.layered:
                reduction = describe_reduction(readers[0][0].name, top.numel)
            top = readers[0][0]
        if summed > 1:
            reduction = describe_reduction("sum", summed, ", because backward sums a per-sample loss")
        label, site = self._operand(top, part.added_by) or _own_label(top, backward)
        below = set(recorded_below([part.op], self._details))
        below.update(op for op, _ in self._readers[part.op] if part.op in self.uses)
        return Term(label, site, below, reduction, bool(part.op.joined))

    def _operand(self, op: Op, adder: Op | None) -> Label | None:
        """As the line that adds it writes it."""
        if adder is None or adder.where is None or not adder.where.stack or adder not in self._details:
            return None
        sides, inputs = lookup.operands(adder.where.stack[0]), self._details[adder].inputs
        in_place = bool(sides) and isinstance(getattr(sides[0][0], "ctx", None), ast.Store)
        if op not in inputs or len(inputs) != 2 or not sides or in_place or not (op.graph or op.gap):
            return None
        _, site = sides[inputs.index(op)]
        return site.text, site

    def inner_outputs(self) -> set[tuple[str, int]]:
        """A cached op reads a weight once for all its nodes. Their parts are what the op hook calls these."""
        shared = (self._readers[use] for use in self.uses if len(self._readers[use]) > 1)
        return {(self._details[op].node, slot) for readers in shared for op, slot in readers}

    def of(self, weight: Weight, inner: Inner) -> list[Use]:
        found: list[_Part] = []
        for probe in self._measures[weight]:
            if arrays.is_fresh(probe.zero):
                found += self._split(self._readers[probe.use], measure.values_of(probe.zero.grad), inner)
        stacks = [readers[0].where.stack[::-1] if readers[0].where else [] for readers, _, _ in found]
        uses = []
        for (readers, gradient, remark), position in zip(found, sites.telling_positions(stacks), strict=True):
            site = sites.resolve(position) if position else readers[0].site()
            if remark:
                site = sites.resolve(shared) if (shared := _common_caller(readers)) else site
            terms = tuple(index for index, term in enumerate(self.terms) if term.below.intersection(readers))
            uses.append(Use(Piece(remark or (site.text if site else readers[0].name), site, gradient), terms))
        return uses

    def _split(self, readers: list[tuple[Op, int]], whole: Any, inner: Inner) -> list[_Part]:
        if len(readers) == 1:
            return [([readers[0][0]], whole, "")]
        by_name: defaultdict[tuple[str, int], list[Op]] = defaultdict(list)
        for op, slot in readers:
            by_name[self._details[op].node, slot].append(op)
        heard = [(ops, part) for key, ops in by_name.items() for part in inner.get(key, [])]
        parts = [part for _, part in heard]
        if all(len(inner.get(key, [])) == len(ops) for key, ops in by_name.items()):
            if all(part is not None and part.shape == whole.shape for part in parts):
                if np.abs(sum(parts) - whole).max() <= 1e-3 * max(np.abs(part).max() for part in parts):
                    self.notes += [UNORDERED] * any(len(ops) > 1 for ops in by_name.values())
                    return [(ops, part, f"one of {len(ops)} calls" if len(ops) > 1 else "") for ops, part in heard]
        self.notes.append(UNSPLIT)
        return [([op for op, _ in readers], whole, f"{len(readers)} calls together")]


def _joint(backward: Backward, details: dict[Op, Detail]) -> dict[Op, Detail]:
    """Several heads are one sum, which no op made."""
    loss = backward.loss
    return {loss: Detail(list(loss.parents))} if loss is not None and loss not in details else {}


def _common_caller(readers: list[Op]) -> sites.Position | None:
    stacks = [op.where.stack[::-1] if op.where else [] for op in readers]
    common = [level[0] for level in zip(*stacks, strict=False) if len(set(level)) == 1]
    return common[0] if common else None


def _own_label(op: Op, user: CallStack) -> Label:
    """The variable that it was put in, or the expression that made it, as seen from the function that runs backward."""
    position = (op.where.seen_from(user) or op.where.stack[0]) if op.where and op.where.stack else None
    if position is None:
        return op.name, None
    site = sites.resolve(position)
    return names.value_name(site), site
