"""Books the shares over several backward passes, so that what is listed for a parameter sums to its gradient."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from mxnet import nd

from gradwhy.config import matches
from gradwhy.evidence import BackwardPart, Explanation, Site
from gradwhy.observe.common import tables
from gradwhy.observe.common.passes import Passes
from gradwhy.observe.common.pulse import Pair
from gradwhy.observe.common.tables import Piece, Sums
from gradwhy.observe.gluon import probes
from gradwhy.observe.gluon.shares import Shares, Use
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.sites import Where

WRITE = 'with `grad_req="write"`, each backward replaces the gradient of the one before'
ADD = 'with `grad_req="add"`, each backward adds to the gradient, until `zero_grad()`'
UNTRACED = "the forward pass ran before explaining began, so its gradient cannot be split"
MIXED = (
    "terms that go through the same call of a block are shown together: telling them apart takes a second backward, "
    "which would change Dropout and BatchNorm. To see one alone, call backward on that term alone"
)
DIVIDED = "`step({0})` divides the gradient by {0}, which turns the sum over a batch of that size into its mean"


class Ledger:
    def __init__(self, keep: tuple[str, ...], explanation: Explanation) -> None:
        self.keep = keep
        self.explanation = explanation
        self.known: list[str] = []
        self.terms: dict[str, list[Piece]] = {}
        self.calls: dict[str, list[Piece]] = {}
        self._passes = Passes(explanation)
        self._names: dict[int, str] = {}
        self._held: dict[str, Any] = {}  # what a buffer that is added to held before this backward

    def keeps(self, name: str) -> bool:
        return any(matches(name, glob) for glob in self.keep)

    def gradient_of(self, _: str, piece: Piece) -> Any:
        return nd.array(piece.gradient, dtype=piece.gradient.dtype)  # type: ignore[union-attr]

    def before_backward(self, named: dict[str, Variable], where: Where) -> None:
        self._passes.forget_if_over(where.path, fates=("used", "lost", "partly lost"))
        adding = {name: variable.gradient for name, variable in named.items() if not variable.replaces}
        self._held = {name: probes.values_of(gradient) for name, gradient in adding.items() if gradient is not None}
        self._lose({name for name, values in self._held.items() if not values.any()})

    def _lose(self, names: set[str]) -> None:
        for name in names:
            self.terms.pop(name, None)
            self.calls.pop(name, None)
        self._passes.lose(names)

    def stepping(self, held: list[Variable], batch_size: float) -> None:
        self._passes.use({self._names.get(id(variable), "") for variable in held})
        general = DIVIDED.format("batch_size")
        if general in self.explanation.notes:
            self.explanation.notes[self.explanation.notes.index(general)] = DIVIDED.format(batch_size)

    def after_backward(
        self, named: dict[str, Variable], reached: dict[str, Pair], shares: Shares, inner: Any, where: Where
    ) -> None:
        self.known, self._names = list(named), {id(variable): name for name, variable in named.items()}
        replaced = {name for name, (variable, _) in reached.items() if variable.replaces}
        if self._passes.wait_in(replaced):
            self.explanation.note(WRITE)
        if self._passes.wait_in(reached.keys() - replaced):
            self.explanation.note(ADD)
        self._lose(replaced)
        part, squares = BackwardPart(where.site()), {}
        by_term: defaultdict[tuple[int, ...], dict[str, Sums]] = defaultdict(dict)
        by_lines: defaultdict[tuple[tuple[str, Site | None], ...], dict[str, list[Sums]]] = defaultdict(dict)
        for name, (variable, weight) in reached.items():
            total, held = probes.values_of(variable.gradient), self._held.get(name)
            if total is None:
                continue
            total = total if held is None else total - held
            uses = shares.of(weight, inner)
            terms = _by_term(uses)
            squares[name] = _measure(total, total).square
            for key, gradient in terms.items():
                by_term[key][name] = _measure(gradient, total)
            if len(uses) > 1:
                by_lines[tuple(use.piece[:2] for use in uses)][name] = [
                    _measure(use.piece.gradient, total) for use in uses
                ]
            if self.keeps(name):
                self._book(name, total, held, [use.piece for use in uses], self._term_pieces(shares, terms, total))
        self._tabulate(part, shares, by_term, squares)
        part.shared = [tables.shared_use(list(lines), sums, squares) for lines, sums in by_lines.items()]
        self._held = {}
        self._passes.add(part, where.path, {name for name, square in squares.items() if square})

    def _term_pieces(self, shares: Shares, terms: dict[tuple[int, ...], Any], total: Any) -> list[Piece]:
        mixed = {index for key in terms if len(key) > 1 for index in key}
        idle = {(index,): np.zeros_like(total) for index in range(len(shares.terms)) if index not in mixed}
        return [Piece(*_label(shares, key), gradient) for key, gradient in sorted((idle | terms).items())]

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

    def _tabulate(
        self,
        part: BackwardPart,
        shares: Shares,
        sums: dict[tuple[int, ...], dict[str, Sums]],
        squares: dict[str, float],
    ) -> None:
        part.norm = math.sqrt(sum(squares.values()))
        mixed = {index for key in sums if len(key) > 1 for index in key}
        for key in sorted({*sums, *((index,) for index in range(len(shares.terms)) if index not in mixed)}):
            row = tables.term_part(*_label(shares, key), sums.get(key, {}), squares)
            if key:
                row.reduction = shares.terms[key[0]].reduction
                row.has_graph = any(shares.terms[index].has_graph for index in key)
                part.terms.append(row)
        for note in [*shares.notes, *[MIXED] * bool(mixed), *[UNTRACED] * (not shares.uses)]:
            self.explanation.note(note)
        if any("per-sample" in row.reduction for row in part.terms):
            if not any(note.startswith("`step(") for note in self.explanation.notes):
                self.explanation.note(DIVIDED.format("batch_size"))


def _by_term(uses: list[Use]) -> dict[tuple[int, ...], Any]:
    """A use that serves several terms cannot be split between them."""
    sums: dict[tuple[int, ...], Any] = {}
    for use in uses:
        sums[use.terms] = sums.get(use.terms, 0) + use.piece.gradient
    return sums


def _label(shares: Shares, key: tuple[int, ...]) -> tuple[str, Site | None]:
    terms = [shares.terms[index] for index in key]
    return " and ".join(term.label for term in terms) or "the loss", terms[0].site if terms else None


def _measure(gradient: Any, total: Any) -> Sums:
    gradient = gradient.astype(np.float64).reshape(-1)
    with np.errstate(all="ignore"):
        return Sums(float(gradient @ gradient), float(gradient @ total.reshape(-1)))
