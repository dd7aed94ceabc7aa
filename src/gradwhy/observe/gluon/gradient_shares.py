"""Measures each share in numpy, and books it as `grad_req` says."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
from mxnet import nd

from gradwhy.evidence import BackwardPart, TermPart
from gradwhy.observe.explain import tables
from gradwhy.observe.explain.shares import BaseShares
from gradwhy.observe.explain.tables import Label, Piece, Sums
from gradwhy.observe.gluon import measure
from gradwhy.observe.gluon.shares import Shares, Terms, Use
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.tracker import Pair

WRITE = 'with `grad_req="write"`, each backward replaces the gradient of the one before'
ADD = 'with `grad_req="add"`, each backward adds to the gradient, until `zero_grad()`'
UNTRACED = "the forward pass ran before explaining began, so its gradient cannot be split"
MIXED = (
    "terms that go through the same call of a block are shown together: telling them apart takes a second backward, "
    "which would change Dropout and BatchNorm. To see one alone, call backward on that term alone"
)
DIVIDED = "`step({0})` divides the gradient by {0}, which turns the sum over a batch of that size into its mean"


class GradientShares(BaseShares):
    def __init__(self, keep: tuple[str, ...]) -> None:
        super().__init__(keep)
        self._names: dict[int, str] = {}
        self._held: dict[str, Any] = {}  # what a buffer that is added to held before this backward

    def gradient_of(self, _: str, piece: Piece) -> Any:
        return nd.array(piece.gradient, dtype=piece.gradient.dtype)  # type: ignore[union-attr]

    def before_backward(self, named: dict[str, Variable], where: CallStack) -> None:
        self._forget_if_over(where.path, fates=("used", "lost", "partly lost"))
        adding = {name: variable.gradient for name, variable in named.items() if not variable.replaces}
        self._held = {name: measure.values_of(gradient) for name, gradient in adding.items() if gradient is not None}
        self._lose({name for name, values in self._held.items() if not values.any()})

    def _lose(self, names: set[str]) -> None:
        for name in names:
            self.terms.pop(name, None)
            self.calls.pop(name, None)
        super()._lose(names)

    def stepping(self, held: list[Variable], batch_size: float) -> None:
        self._use({self._names.get(id(variable), "") for variable in held})
        general = DIVIDED.format("batch_size")
        if general in self.explanation.notes:
            self.explanation.notes[self.explanation.notes.index(general)] = DIVIDED.format(batch_size)

    def after_backward(
        self, named: dict[str, Variable], reached: dict[str, Pair], shares: Shares, inner: Any, where: CallStack
    ) -> None:
        self.known, self._names = list(named), {id(variable): name for name, variable in named.items()}
        replaced = {name for name, (variable, _) in reached.items() if variable.replaces}
        for note, names in ((WRITE, replaced), (ADD, reached.keys() - replaced)):
            if any(booked.fed & names for booked in self._booked):
                self.explanation.note(note)
        self._lose(replaced)
        squares = {}
        by_term: defaultdict[Terms, dict[str, Sums]] = defaultdict(dict)
        by_lines: defaultdict[tuple[Label, ...], dict[str, list[Sums]]] = defaultdict(dict)
        for name, (variable, weight) in reached.items():
            total, held = measure.values_of(variable.gradient), self._held.get(name)
            if total is None:
                continue
            total = total if held is None else total - held
            uses = shares.of(weight, inner)
            terms = _by_term(uses)
            squares[name] = _measure(total, total).square
            for key, gradient in terms.items():
                by_term[key][name] = _measure(gradient, total)
            if len(uses) > 1:
                lines = tuple(use.piece[:2] for use in uses)
                by_lines[lines][name] = [_measure(use.piece.gradient, total) for use in uses]
            if self.keeps(name):
                keys = _keys(shares, terms)
                pieces = [Piece(*_label(shares, key), terms.get(key, np.zeros_like(total))) for key in keys]
                self._book(name, total, held, [use.piece for use in uses], pieces)
        part = BackwardPart(where.site(), math.sqrt(sum(squares.values())), terms=self._rows(shares, by_term, squares))
        part.shared = [tables.shared_use(lines, sums, squares) for lines, sums in by_lines.items()]
        self._held = {}
        self._add_pass(part, where.path, {name for name, square in squares.items() if square})

    def _book(self, name: str, total: Any, held: Any, calls: list[Piece], terms: list[Piece]) -> None:
        parts: list[Any] = [piece.gradient for piece in calls]
        rest = total - sum(parts)
        largest = max(np.abs(values).max() for values in (total, held, *parts) if values is not None)
        noise = 100 * np.finfo(total.dtype).eps * largest
        others = [Piece("the rest: uses that were not traced", None, rest)] if np.abs(rest).max() > noise else []
        for book, pieces in ((self.terms, terms), (self.calls, calls)):
            if name not in book and held is not None and held.any():
                book[name] = [Piece("already in the gradient", None, held)]
            book.setdefault(name, []).extend([*pieces, *others])

    def _rows(self, shares: Shares, sums: dict[Terms, dict[str, Sums]], squares: dict[str, float]) -> list[TermPart]:
        rows = []
        for key in filter(None, _keys(shares, sums)):
            rows.append(row := tables.term_part(*_label(shares, key), sums.get(key, {}), squares))
            row.reduction = shares.terms[key[0]].reduction
            row.has_graph = any(shares.terms[index].has_graph for index in key)
        for note in [*shares.notes, *[MIXED] * any(len(key) > 1 for key in sums), *[UNTRACED] * (not shares.uses)]:
            self.explanation.note(note)
        if any("per-sample" in row.reduction for row in rows):
            if not any(note.startswith("`step(") for note in self.explanation.notes):
                self.explanation.note(DIVIDED.format("batch_size"))
        return rows


def _keys(shares: Shares, found: Collection[Terms]) -> list[Terms]:
    """These, and by itself every term that is not shown together with another."""
    mixed = {index for key in found if len(key) > 1 for index in key}
    return sorted({*found, *((index,) for index in range(len(shares.terms)) if index not in mixed)})


def _by_term(uses: list[Use]) -> dict[Terms, Any]:
    """A use that serves several terms cannot be split between them."""
    sums: dict[Terms, Any] = {}
    for use in uses:
        sums[use.terms] = sums.get(use.terms, 0) + use.piece.gradient
    return sums


def _label(shares: Shares, key: Terms) -> Label:
    terms = [shares.terms[index] for index in key]
    return " and ".join(term.label for term in terms) or "the loss", terms[0].site if terms else None


def _measure(gradient: Any, total: Any) -> Sums:
    gradient = gradient.astype(np.float64).reshape(-1)
    with np.errstate(all="ignore"):
        return Sums(float(gradient @ gradient), float(gradient @ total.reshape(-1)))
