"""A program's files, and edits to them that keep every line's number."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

TORCH = "__import__('torch')"  # whatever the file itself imports


@dataclass
class Mutant:
    kind: str
    file: str
    line: int
    text: bytes  # of the whole file
    codes: set[str]  # the right causes
    lines: set[int]  # the right lines
    may_be_valid: str = ""  # the rule in `graphs.py` that says whether it is a design in its own right


@dataclass
class File:
    name: str
    data: bytes
    facts: dict = field(default_factory=dict)  # by span, what an expression was when the original ran

    def __post_init__(self):
        self.tree = ast.parse(self.data)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self._starts = [0]
        for line in self.data.splitlines(keepends=True):
            self._starts.append(self._starts[-1] + len(line))

    @classmethod
    def read(cls, folder, name):
        return cls(name, Path(folder, name).read_text(encoding="utf-8-sig").encode())

    def span(self, node):
        return self._starts[node.lineno - 1] + node.col_offset, self._starts[node.end_lineno - 1] + node.end_col_offset

    def text(self, node):
        return self.data[slice(*self.span(node))].decode()

    def fact(self, node):
        return self.facts.get(self.span(node), {})

    def nodes(self, *kinds):
        return sorted((node for node in ast.walk(self.tree) if isinstance(node, kinds)), key=self.span)

    def around(self, node, *kinds):
        while node is not self.tree and not isinstance(node, kinds):
            node = self.parents[node]
        return node

    def calls(self, *names):
        """Those that ran."""
        return [call for call in self.nodes(ast.Call) if name_of(call) in names and self.fact(call)]

    def mutant(self, kind, edits, codes, others=(), may_be_valid=""):
        """`edits` maps a node to its new text. A finding may point at their statements, or at `others`."""
        data, torch = self.data, "torch" if b"import torch" in self.data.splitlines() else TORCH
        for node, new in sorted(edits.items(), key=lambda edit: self.span(edit[0]), reverse=True):
            (start, end), lost = self.span(node), self.text(node).count("\n") - new.count("\n")
            data = data[:start] + (new.replace(TORCH, torch) + " \\\n" * lost).encode() + data[end:]
        statements = [self.around(node, ast.stmt) for node in edits]
        lines = {line for node in [*statements, *others] for line in range(node.lineno, node.end_lineno + 1)}
        line = min(node.lineno for node in edits)
        return Mutant(kind, self.name, line, data, set(codes.split()), lines, may_be_valid)


def name_of(node):
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", getattr(node, "id", ""))
