"""What docs/architecture.md promises of the source, beside the arrows that import-linter holds."""

import ast
import collections
from pathlib import Path

import pytest

from gradwhy import evidence

OBSERVE = Path(evidence.__file__).parent.with_name("observe")
# By the last word of what holds it, as in `weight.record` or `self._evidence`.
HOLDERS = {
    "evidence": [evidence.Evidence],
    "record": [evidence.Parameter, evidence.Optimizer],
    "group": [evidence.Group],
    "model": [evidence.Model],
}
CHANGING = ("note", "_watch", "append", "pop", "clear", "remove")


def written(node):
    """What a statement assigns to, or hands to a method that changes it."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        yield node
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in CHANGING:
        yield node.func.value
        yield from node.args[:1] if node.func.attr in ("note", "_watch") else ()


def fields_written(source):
    for target in (target for node in ast.walk(ast.parse(source)) for target in written(node)):
        while isinstance(target, ast.Attribute | ast.Subscript):
            holder = ast.unparse(target.value).rpartition(".")[2].lstrip("_")
            kinds = HOLDERS.get(holder, []) if isinstance(target, ast.Attribute) else []
            if any(target.attr in kind.__struct_fields__ for kind in kinds):
                yield f"{holder}.{target.attr}"
                break
            target = None if isinstance(target.value, ast.Subscript) else target.value  # an item is a record of its own


def test_the_search_for_writers_finds_each_way_to_write():
    source = "self._evidence.steps += 1; w.record.zero.note(x); tracker.note(record.cleared, x); evidence.models[1] = m"
    assert set(fields_written(source)) == {"evidence.steps", "record.zero", "record.cleared", "evidence.models"}


@pytest.mark.parametrize("other", ["torch", "gluon"])
def test_each_piece_of_evidence_has_one_writer(other):
    writers = collections.defaultdict(set)
    for file in OBSERVE.rglob("*.py"):
        name = file.relative_to(OBSERVE)
        if (
            name.parts[0] != other and file.stem != "trimming" and "trials" not in name.parts
        ):  # their records are others
            for field in fields_written(file.read_text()):
                # Optimizers have an order too.
                writers[field + " of an optimizer" * (field == "record.order" and file.stem == "optimizers")].add(
                    name.as_posix()
                )
    assert writers["evidence.steps"] == writers["evidence.time"] == {"loop.py"}
    assert writers["record.no_gradient"] == {"tracker.py"}
    assert {field: files for field, files in writers.items() if len(files) > 1} == {}
