"""Phrases about a line of code, in the user's own words where the line gives them."""

import re

from gradwhy.evidence import Blocker, Site

CODE_OF_KIND = {
    "cut": "graph-cut",
    "disabled": "grad-disabled",
    "discrete": "non-differentiable",
    "zero": "zero-gradient",
}
_MODULES = ("torch", "F", "nn", "torch.nn", "nn.functional", "torch.autograd", "nd", "mx.nd", "np")


def code(site: Site | None, otherwise: str) -> str:
    """The site's own text if it is short enough to quote."""
    return site.text if site and site.library is None and 0 < len(site.text) <= 48 else otherwise


def operand(blocker: Blocker) -> str:
    """`h` from `h.detach()`, `h.data` or `torch.sign(h)`; `x` if the line is not that simple."""
    text, name = code(blocker.site, ""), re.escape(blocker.op.strip("_"))
    method = re.fullmatch(rf"(.+?)\.{name}(\(.*\))?", text)
    if method and method[1] not in _MODULES:
        return method[1]
    function = re.fullmatch(rf"[\w.]*{name}\(((?:[^(),\[\]]|\([^()]*\)|\[[^\[\]]*\])+)(,.*)?\)", text)
    return function[1] if function else "x"


def label(blocker: Blocker) -> str:
    if blocker.kind == "zero":
        return f"gradient {blocker.arrives:.1e} arrives here, and 0 leaves" if blocker.arrives else "its gradient is 0"
    if blocker.kind == "disabled":
        return "no graph is recorded under this"
    return "the value goes on to the loss, and the graph does not"


def doubts(blocker: Blocker) -> list[str]:
    notes = [f"in the stored graph, this is the node `{blocker.node}`"] if blocker.node else []
    lost = "the value cannot be followed outside the framework; it leaves here, before an unknown one comes in"
    return notes if blocker.exact else [*notes, lost]
