"""`with gradwhy.explain() as why:` shows which loss term, and which use of a parameter, a gradient came from."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec

from gradwhy import config, frameworks, observe
from gradwhy.errors import InputError
from gradwhy.history import resolve
from gradwhy.present import explanation, json
from gradwhy.results import Site

if TYPE_CHECKING:
    from gradwhy.observe.common.tables import Piece
    from gradwhy.observe.gluon.explainer import Explainer as GluonExplainer
    from gradwhy.observe.torch.explain.explainer import Explainer as TorchExplainer

    Explainer = TorchExplainer | GluonExplainer


class Share(NamedTuple):
    label: str
    site: Site | None
    gradient: Any  # a tensor of the parameter's shape


class Why:
    def __init__(self, framework: str, keep: tuple[str, ...]) -> None:
        self._framework = framework
        self._keep = keep
        self._explainer: Explainer | None = None

    def __enter__(self) -> Self:
        explainer = self._explainer = observe.load(self._framework).new_explainer(self._keep)
        explainer.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._explainer is not None
        self._explainer.stop()
        if kind is None and not self._explainer.explanation.notes:
            self._explained()

    def _explained(self) -> "Explainer":
        if self._explainer is None or not (self._explainer.explanation.backwards or self._explainer.explanation.notes):
            raise InputError("no backward ran inside `with gradwhy.explain():`; put the loss and its backward() in it")
        return self._explainer

    def terms(self, name: str) -> list[Share]:
        """This parameter's gradient from each term of the loss, in source order. They sum to its `.grad`."""
        return self._shares(name, self._explained().ledger.terms)

    def calls(self, name: str) -> list[Share]:
        """This parameter's gradient from each of its uses, in forward order. They sum to its `.grad`."""
        return self._shares(name, self._explained().ledger.calls)

    def _shares(self, name: str, book: "dict[str, list[Piece]]") -> list[Share]:
        ledger = self._explained().ledger
        name = resolve(name, ledger.known)
        if not ledger.keeps(name):
            raise InputError(f"the shares of {name} were not kept; pass keep={name!r} to explain()")
        return [
            Share(
                piece.label,
                msgspec.convert(json.site(piece.site), Site) if piece.site else None,
                ledger.gradient_of(name, piece),
            )
            for piece in book.get(name, [])
        ]

    @property
    def notes(self) -> list[str]:
        """What could not be split, and why."""
        return self._explained().explanation.notes

    def __repr__(self) -> str:
        if self._explainer is None or not self._explainer.explanation.backwards:
            return "\n".join(
                [
                    "<gradwhy explanation, with no backward yet>",
                    *(self._explainer.explanation.notes if self._explainer else []),
                ]
            )
        return "\n".join(explanation.lines(self._explainer.explanation))

    def _repr_html_(self) -> str:
        from gradwhy.present import html

        return html.explanation(self._explained().explanation)


def explain(keep: str | Iterable[str] | None = "*") -> Why:
    """Explain the backward passes inside a `with` block, which should hold the forward pass too.

    Printing the result gives a table. `keep` names the parameters whose shares are kept for `terms` and `calls`, at
    one copy of the gradient for each share; None keeps the table alone.
    """
    return Why(frameworks.choose("explain()", []), config.globs(keep, "keep"))
