"""Edits that add, remove, move or indent whole statements. A comment is never lost."""

import ast
import re

from gradwhy.editing import tree
from gradwhy.editing.files import File, Splice, file_of, span


def _line_start(own: ast.stmt) -> int:
    first = min(node.lineno for node in (own, *getattr(own, "decorator_list", ())))
    return file_of(own).starts[first - 1]


def _line_end(own: ast.stmt) -> int:
    return file_of(own).starts[own.end_lineno or own.lineno]


def indentation(node: ast.AST) -> str:
    line = file_of(node).lines[tree.statement(node).lineno - 1]
    return line[: len(line) - len(line.lstrip(" \t"))]


def _begins_line(own: ast.stmt) -> bool:
    return span(own)[0] == file_of(own).starts[own.lineno - 1] + len(indentation(own))


def _tail(own: ast.stmt) -> str:
    """What follows it on its line."""
    return file_of(own).text[span(own)[1] : _line_end(own)].rstrip("\r\n")


def _is_alone(own: ast.stmt) -> bool:
    return _begins_line(own) and _tail(own).partition("#")[0].strip() in ("", ";")


def _shifted(file: File, start: int, end: int, old: str, new: str) -> str:
    """The text between two offsets, with each line that is not inside a string indented anew."""
    strings = [span(node) for kind in (ast.Constant, ast.JoinedStr) for node in tree.find(file.tree, kind)]

    def shift(match: re.Match[str]) -> str:
        offset = start + match.start()
        is_code = offset in file.starts and not any(first < offset < last for first, last in strings)
        return new if is_code else match[0]

    return re.sub(rf"(?:^|(?<=[\r\n])){re.escape(old)}(?=[^\r\n])", shift, file.text[start:end])


def code_of(own: ast.stmt, at: ast.AST, with_comment: bool = True) -> str:
    """Its text, to be put beside another statement."""
    start, end = span(own)
    end += len(_tail(own)) if with_comment and _is_alone(own) else 0
    return _shifted(file_of(own), start, end, indentation(own), indentation(at)).lstrip(" \t")


def before(node: ast.AST, code: str) -> Splice:
    """Above the comments that lead up to its statement."""
    own, file = tree.statement(node), file_of(node)
    if not _begins_line(own):
        return Splice(file, span(own)[0], span(own)[0], f"{code}; ")
    line = file.starts.index(_line_start(own))
    floor = max([2, *(each.end_lineno or 0 for each in tree.earlier(own))])  # below a shebang and an encoding
    while line > floor and file.lines[line - 1].startswith(f"{indentation(own)}#"):
        line -= 1
    return Splice(file, file.starts[line], file.starts[line], f"{indentation(own)}{code}\n")


def after(node: ast.AST, code: str) -> Splice:
    own, file = tree.statement(node), file_of(node)
    if not _begins_line(tree.block(own)[0]) or any(each.lineno == own.end_lineno for each in tree.later(own)):
        return Splice(file, span(own)[1], span(own)[1], f"; {code}")
    end = span(own)[1] + len(_tail(own))
    return Splice(file, end, end, f"\n{indentation(own)}{code}")


def remove(node: ast.AST, with_comment: bool = False) -> Splice:
    own, file = tree.statement(node), file_of(node)
    start, end = span(own)
    if len(tree.block(own)) == 1:
        return Splice(file, start, end + len(_tail(own)) * (with_comment and _is_alone(own)), "pass")
    if _is_alone(own) and (with_comment or "#" not in _tail(own)):
        return Splice(file, _line_start(own), _line_end(own), "")
    if _is_alone(own):
        return Splice(file, start, end + _tail(own).index("#"), "")
    if tree.later(own) and tree.later(own)[0].lineno == own.end_lineno:
        return Splice(file, start, span(tree.later(own)[0])[0], "")
    return Splice(file, span(tree.earlier(own)[0])[1], end, "")


def move_before(node: ast.AST, other: ast.AST) -> list[Splice]:
    own, is_plain = tree.statement(node), _is_alone(tree.statement(other))
    return [before(other, code_of(own, other, is_plain)), remove(own, is_plain)]


def move_after(node: ast.AST, other: ast.AST) -> list[Splice]:
    own, is_plain = tree.statement(node), _is_alone(tree.statement(other))
    return [after(other, code_of(own, other, is_plain)), remove(own, is_plain)]


def unblock(own: ast.With) -> list[Splice]:
    """Its body takes its place."""
    file, first = file_of(own), own.body[0]
    if not _begins_line(first):
        return [Splice(file, span(own)[0], span(first)[0], "")]
    header = max(item.context_expr.end_lineno or 0 for item in own.items)
    comment = re.search(r":\s*(#[^\r\n]*)", file.lines[header - 1])
    body = _shifted(file, file.starts[header], _line_end(own), indentation(first), indentation(own))
    return [
        Splice(file, _line_start(own), _line_end(own), (f"{indentation(own)}{comment[1]}\n" if comment else "") + body)
    ]


def enclose(first: ast.stmt, last: ast.stmt, header: str) -> Splice:
    """In a new block, indented as the file's others are."""
    file, old = file_of(first), indentation(first)
    top = [each for each in file.tree.body if isinstance(each, ast.FunctionDef | ast.ClassDef | tree.Loop | ast.If)]
    unit = next((indentation(each.body[0]) for each in top if _begins_line(each.body[0])), "    ")
    start, end = _line_start(first), _line_end(last)
    return Splice(file, start, end, f"{old}{header}\n{_shifted(file, start, end, old, old + unit)}")


def undecorate(decorator: ast.expr) -> Splice:
    file, end = file_of(decorator), span(decorator)[1]
    rest, comment, _ = file.text[end : file.starts[decorator.end_lineno or 0]].partition("#")
    if comment:
        return Splice(file, file.text.rindex("@", 0, span(decorator)[0]), end + len(rest), "")
    return Splice(file, file.starts[decorator.lineno - 1], end + len(rest), "")


def decorate(function: ast.FunctionDef, code: str) -> Splice:
    file, start = file_of(function), file_of(function).starts[function.lineno - 1]
    return Splice(file, start, start, f"{indentation(function)}@{code}\n")
