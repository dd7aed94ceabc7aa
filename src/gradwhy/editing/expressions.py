"""Edits within one statement."""

import ast
from collections.abc import Callable, Iterator

from gradwhy.editing.files import Splice, children, file_of, parent, span, text
from gradwhy.text import syntax

_RANKS = {ast.Add: 1, ast.Sub: 1, ast.Mult: 2, ast.Div: 2, ast.MatMult: 2, ast.FloorDiv: 2, ast.Mod: 2, ast.Pow: 4}
_ATOM = 5
_OPEN = ast.BoolOp | ast.Compare | ast.IfExp | ast.Lambda | ast.NamedExpr | ast.Await | ast.Tuple


def _rank(node: ast.AST | None) -> int:
    """How tightly it binds."""
    if isinstance(node, ast.BinOp):
        return _RANKS.get(type(node.op), 0)
    if isinstance(node, ast.UnaryOp):
        return 0 if isinstance(node.op, ast.Not) else 3
    return 0 if node is None or isinstance(node, _OPEN) else _ATOM


def _parsed(code: str) -> ast.expr | None:
    """None if it runs over several lines, and needs brackets for that."""
    match syntax.compiled(code.replace("\r", ""), ast.PyCF_ONLY_AST):
        case ast.Module([ast.Expr(value)]):
            return ast.Name("bracketed") if value.col_offset else value
    return None


def atom(node: ast.AST) -> str:
    """Fit to have `.method()` put after it."""
    code = text(node)
    return code if _rank(_parsed(code)) == _ATOM else f"({code})"


def standalone(node: ast.AST) -> str:
    """Fit to follow `name =`."""
    return text(node) if _parsed(text(node)) else f"({text(node)})"


def _fitted(node: ast.AST, code: str) -> str:
    """With brackets only if its place needs them, and has none."""
    (start, end), whole, new = span(node), file_of(node).text, _parsed(code)
    if whole[:start].rstrip().endswith("(") and whole[end:].lstrip().startswith(")"):
        return code
    match holder := parent(node):
        case ast.BinOp(left):
            needed = _rank(holder) + (node is not left or isinstance(holder.op, ast.Pow))
        case ast.UnaryOp():
            needed = 3
        case ast.Attribute(first) | ast.Subscript(first) | ast.Call(first) if first is node:
            needed = _ATOM
        case _:
            needed = int(isinstance(holder, ast.Compare | ast.Starred | ast.BoolOp | ast.IfExp))
    return code if new is not None and _rank(new) >= needed else f"({code})"


def replace(node: ast.AST, code: str | ast.AST) -> Splice:
    code, file, (start, end) = code if isinstance(code, str) else text(code), file_of(node), span(node)
    if not isinstance(node, ast.expr):
        return Splice(file, start, end, code)
    holder = parent(node)
    is_receiver = isinstance(holder, ast.Attribute) and span(holder)[0] == start - 1
    is_receiver = is_receiver and file.text[start - 1 : start] + file.text[end : end + 1] == "()"
    if is_receiver and _rank(_parsed(code)) == _ATOM:  # its brackets are no longer needed
        return Splice(file, start - 1, end + 1, code)
    return Splice(file, start, end, _fitted(node, code))


def rename(node: ast.AST, name: str) -> Splice:
    """The last part of a name, or of what a call calls."""
    node = node.func if isinstance(node, ast.Call) else node
    return Splice(file_of(node), span(node)[1] - len(syntax.name_of(node)), span(node)[1], name)


def rewritten(node: ast.AST, rewrite: Callable[[ast.AST], str | None]) -> str:
    """Its text, with new code for each node for which `rewrite` has some. That may call this for the node's parts."""
    if (code := rewrite(node)) is not None:
        return code
    whole, (done, end), parts = file_of(node).text, span(node), list[str]()
    for child in sorted(_placed(node), key=span):
        if (code := rewritten(child, rewrite)) != text(child):
            splice = replace(child, code)
            parts, done = [*parts, whole[done : splice.start], splice.text], splice.end
    return "".join([*parts, whole[done:end]])


def spliced(node: ast.AST, splice: Splice) -> str:
    """Its text, with one edit inside it."""
    (start, end), whole = span(node), file_of(node).text
    return whole[start : splice.start] + splice.text + whole[splice.end : end]


def nested(splices: dict[ast.AST, Splice]) -> list[Splice]:
    """Of nodes that may lie inside each other, where each new text holds the old text of those within it."""
    found: list[Splice] = []
    for splice in sorted(splices.values(), key=lambda each: each.end - each.start):
        for inner in [each for each in found if splice.start <= each.start < each.end <= splice.end]:
            found.remove(inner)
            splice = splice._replace(text=splice.text.replace(inner.file.text[inner.start : inner.end], inner.text, 1))
        found.append(splice)
    return found


def _placed(node: ast.AST) -> Iterator[ast.AST]:
    for child in children(node):
        yield from [child] if hasattr(child, "lineno") else _placed(child)


def _items(holder: ast.AST | None) -> list[ast.AST]:
    found = [*holder.args, *holder.keywords] if isinstance(holder, ast.Call) else getattr(holder, "elts", [])
    return sorted(found, key=span)


def _bracketed(item: ast.AST) -> tuple[int, int]:
    """Its span, with any brackets of its own."""
    (start, end), whole, (first, last) = span(item), file_of(item).text, span(parent(item) or item)
    while (before := whole[:start].rstrip()).endswith("(") and (after := whole[end : last - 1].lstrip())[:1] == ")":
        start, end = max(len(before) - 1, first), last - len(after)
    return start, end


def _indentation(item: ast.AST) -> str | None:
    """If it begins its line."""
    file = file_of(item)
    before = file.text[file.starts[vars(item)["lineno"] - 1] : span(item)[0]]
    return None if before.strip() else before


def add_after(item: ast.AST, code: str) -> Splice:
    """To the arguments or the list that hold it, on a line of its own if it has one."""
    file, end, indentation = file_of(item), _bracketed(item)[1], _indentation(item)
    line_end = file.starts[vars(item)["end_lineno"]]
    if indentation is not None and file.text[end:line_end].partition("#")[0].strip() == ",":
        return Splice(file, line_end, line_end, f"{indentation}{code},\n")
    return Splice(file, end, end, f", {code}")


def drop(item: ast.AST) -> Splice:
    """From the arguments or the list that hold it. For the value of a keyword, that goes too."""
    item = holder if isinstance(holder := parent(item), ast.keyword) else item
    file, (start, end), items = file_of(item), _bracketed(item), _items(parent(item))
    index, line_end = items.index(item), file.starts[vars(item)["end_lineno"]]
    rest, comment, _ = file.text[end:line_end].partition("#")
    if _indentation(item) is not None and rest.strip() in ("", ","):
        whole_line = file.starts[vars(item)["lineno"] - 1], line_end
        first, last = (start, end + len(rest)) if comment else whole_line
        return Splice(file, first, last, "")
    if index and "#" not in file.text[_bracketed(items[index - 1])[1] : start]:
        return Splice(file, _bracketed(items[index - 1])[1], end, "")
    after = rest.lstrip(" ").removeprefix(",").lstrip(" ")
    return Splice(file, start, end + len(rest) - len(after), "")


def set_keyword(call: ast.Call, name: str, code: str) -> Splice:
    if given := next((keyword.value for keyword in call.keywords if keyword.arg == name), None):
        return replace(given, code)
    if items := _items(call):
        return add_after(items[-1], f"{name}={code}")
    return Splice(file_of(call), span(call)[1] - 1, span(call)[1] - 1, f"{name}={code}")
