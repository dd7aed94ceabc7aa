"""`with gradwhy.explain() as why:` shows which loss term, and which use of a parameter, a gradient came from."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from gradwhy import config, observe
from gradwhy.api import frameworks
from gradwhy.api.results import Site
from gradwhy.errors import InputError, UnsupportedError
from gradwhy.evidence import Explanation
from gradwhy.findings import Report
from gradwhy.observe.explain.shares import Explainer
from gradwhy.observe.explain.tables import Piece
from gradwhy.present import explanation, json
from gradwhy.present.history import resolve


class Share(NamedTuple):
    label: str
    site: Site | None
    gradient: Any  # a tensor of the parameter's shape


class Why:
    def __init__(self, framework: str, keep: tuple[str, ...]) -> None:
        self._framework = framework
        self._keep = keep
        self._explainer: Explainer | None = None
        self._refusal = ""

    def __enter__(self) -> Self:
        try:
            explainer = self._explainer = observe.load(self._framework).new_explainer(self._keep)
        except UnsupportedError as error:
            self._refusal = str(error)
        else:
            explainer.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._explainer is None:
            return
        self._explainer.stop()
        if kind is None and not self._explainer.explanation.notes:
            self._explained()

    def _explained(self) -> Explainer:
        if self._refusal:
            raise InputError(self._refusal)
        if self._explainer is None or not (self._explainer.explanation.backwards or self._explainer.explanation.notes):
            raise InputError("no backward ran inside `with gradwhy.explain():`; put the loss and its backward() in it")
        return self._explainer

    def terms(self, name: str) -> list[Share]:
        """This parameter's gradient from each term of the loss, in source order. They sum to its `.grad`."""
        return self._shares(name, self._explained().shares.terms)

    def calls(self, name: str) -> list[Share]:
        """This parameter's gradient from each of its uses, in forward order. They sum to its `.grad`."""
        return self._shares(name, self._explained().shares.calls)

    def _shares(self, name: str, pieces: dict[str, list[Piece]]) -> list[Share]:
        shares = self._explained().shares
        name = resolve(name, shares.known)
        if not shares.keeps(name):
            raise InputError(f"the shares of {name} were not kept; pass keep={name!r} to explain()")
        return [
            Share(piece.label, Site(**json.site(piece.site)) if piece.site else None, shares.gradient_of(name, piece))
            for piece in pieces.get(name, [])
        ]

    @property
    def notes(self) -> list[str]:
        """What could not be split, and why."""
        return [self._refusal] if self._refusal else self._explained().explanation.notes

    def __repr__(self) -> str:
        if self._refusal:
            return f"gradwhy: {self._refusal}"
        found = self._explainer.explanation if self._explainer else Explanation()
        if not found.backwards:
            return "\n".join(["<gradwhy explanation, with no backward yet>", *found.notes])
        return "\n".join(explanation.lines(found))

    def _repr_html_(self) -> str | None:
        from gradwhy.present import html

        if self._refusal:
            return None
        return html.fragment(Report("learning", 0, explanation=self._explained().explanation), alone=True)


def explain(keep: str | Iterable[str] | None = "*") -> Why:
    """Explain the backward passes inside a `with` block, which should hold the forward pass too.

    Printing the result gives a table. `keep` names the parameters whose shares are kept for `terms` and `calls`, at
    one copy of the gradient for each share; None keeps the table alone.
    """
    return Why(frameworks.choose("explain()", []), config.globs(keep, "keep"))
