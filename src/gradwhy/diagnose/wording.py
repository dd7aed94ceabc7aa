"""Phrases about a line of code, in the user's own words where the line gives them."""

import ast
from pathlib import PureWindowsPath

from gradwhy.evidence import Blocker, Mark, Site
from gradwhy.text import syntax

CODE_OF_KIND = {
    "cut": "graph-cut",
    "disabled": "grad-disabled",
    "discrete": "non-differentiable",
    "zero": "zero-gradient",
}
_MODULES = ("torch", "F", "nn", "functional", "autograd", "nd", "np", "numpy")


def code(site: Site | None, otherwise: str) -> str:
    """The site's own text if it is short enough to quote."""
    return site.text if site and site.library is None and 0 < len(site.text) <= 48 else otherwise


def is_in(site: Site | None, library: str) -> bool:
    return site is not None and site.library is not None and library in PureWindowsPath(site.library.file).parts


def operand(blocker: Blocker) -> str:
    """`h` from `h.detach()`, `h.data` or `torch.sign(h)`; `x` if the line is not that simple."""
    text, name = code(blocker.site, ""), blocker.op.strip("_")
    node, owner = syntax.parse(text), syntax.owner(text)
    if syntax.name_of(node) not in (name, f"as{name}", f"as_{name}"):
        return "x"
    if name == "new_tensor":
        owner = ""
    if owner and syntax.name_of(syntax.parse(owner)) not in _MODULES:
        return owner
    return syntax.quote(text, node.args[0]) if isinstance(node, ast.Call) and node.args else "x"


def operands(site: Site | None, *otherwise: str) -> list[str]:
    """`p` and `y` from `f(p, y)`, `p.f(y)` or `p - y`, as far as they are plain to see."""
    text = site.text if site and site.library is None else ""
    match syntax.parse(text):
        case ast.BinOp(left, _, right):
            found = [left, right]
        case ast.Call(_, [first, second, *_]):
            found = [first, second]
        case _:
            return list(otherwise)
    simple = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)
    quoted = [syntax.quote(text, node) if isinstance(node, simple) else "" for node in found]
    return [name if 0 < len(name) <= 32 else default for name, default in zip(quoted, otherwise, strict=False)]


def label(blocker: Blocker) -> str:
    if blocker.detail == "last step":
        return "at the last step, the backward direction has only just begun"
    if blocker.kind == "zero":
        return f"gradient {blocker.arrives:.1e} arrives here, and 0 leaves" if blocker.arrives else "its gradient is 0"
    if blocker.kind == "disabled":
        return "no graph is recorded under this"
    return "the value goes on to the loss, and the graph does not"


def related(blocker: Blocker) -> list[Mark]:
    return [*blocker.related, *([Mark(blocker.rival, "or this line")] if blocker.rival else [])]


def doubts(blocker: Blocker) -> list[str]:
    notes = [f"in the stored graph, this is the node `{blocker.node}`"] if blocker.node else []
    if blocker.rival is not None:
        notes.append("two lines stop this gradient; one of them is the fault, and the other may be meant")
    lost = "the value cannot be followed outside the framework; it leaves here, before an unknown one comes in"
    return notes if blocker.exact else [*notes, lost]
