"""An edit changes nothing but what it names, however the file was saved."""

import ast
import contextlib
import io
import os
import re
import stat
import subprocess
import tempfile
import time
import tokenize
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies

from gradwhy.editing import expressions, patch, statements, tree, values
from gradwhy.editing.files import File, text
from gradwhy.editing.project import Project
from gradwhy.errors import InputError

SOURCE = """\
import torch  # café
from torch import nn


class Net(nn.Module):
    # über
    @torch.no_grad()  # a
    def forward(self, x):
        name = "é"; y = -self.f((x), "ß").detach() ** 2  # b
        with torch.no_grad():  # c
            # d
            z = f(
                x,  # e
                '''two
    lines''',
                k=(1 + 2),
            )
            z = z.sum(0, keepdim=True) * 3
        if y: g(y); g(z)
        for _ in x:
            g(x)  # f
        return z


with torch.no_grad(): net = Net()
print(net, [1, 2], end="")  # g"""
ENCODINGS = {
    "utf-8": "",
    "utf-8-sig": "",
    "latin-1": "# coding: latin-1\n",
    "cp1252": "#!/bin/python\n# coding: cp1252\n",
}


def simple(file):
    return [each for each in tree.find(file.tree, ast.stmt) if isinstance(each, ast.Assign | ast.Expr)]


def items(file):
    calls = tree.find(file.tree, ast.Call)
    return [each for call in calls for each in (*call.args, *(keyword.value for keyword in call.keywords))]


def loaded(file):
    return [each for each in tree.find(file.tree, ast.Name) if isinstance(each.ctx, ast.Load)]


def alone(file):
    return [each for each in simple(file) if each.col_offset == len(statements.indentation(each))][1:]


def other(own):
    return next(
        each for each in simple(own.file) if tree.block(each) is not tree.block(own) and each.lineno == each.end_lineno
    )


EDITS = {
    "before": (simple, lambda node: [statements.before(node, "new()")]),
    "after": (simple, lambda node: [statements.after(node, "new()")]),
    "remove": (simple, lambda node: [statements.remove(node)]),
    "move before": (simple, lambda node: statements.move_before(node, other(node))),
    "move after": (simple, lambda node: statements.move_after(node, other(node))),
    "enclose": (alone, lambda node: [statements.enclose(node, node, "with new():")]),
    "unblock": (lambda file: tree.find(file.tree, ast.With), statements.unblock),
    "undecorate": (
        lambda file: tree.find(file.tree, ast.FunctionDef)[0].decorator_list,
        lambda node: [statements.undecorate(node)],
    ),
    "replace": (loaded, lambda node: [expressions.replace(node, "copy.a + b")]),
    "drop": (items, lambda node: [expressions.drop(node)]),
    "keyword": (lambda file: tree.find(file.tree, ast.Call), lambda node: [expressions.set_keyword(node, "new", "1")]),
}


def comments(data):
    return sorted(
        token.string.strip() for token in tokenize.tokenize(io.BytesIO(data).readline) if token.type == tokenize.COMMENT
    )


def edited(path, data, name, choice):
    path.write_bytes(data)
    project, (nodes, edit) = Project(), EDITS[name]
    found = nodes(project.file(str(path)))
    splices = edit(found[choice % len(found)])
    return project.with_splices(splices), splices


@hypothesis.settings(max_examples=150, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    name=strategies.sampled_from(list(EDITS)),
    choice=strategies.integers(0, 40),
    encoding=strategies.sampled_from(list(ENCODINGS)),
    ends=strategies.lists(strategies.sampled_from(["\n", "\r\n"]), min_size=1, max_size=3),
    indent=strategies.sampled_from(["    ", "\t", "  "]),
    last=strategies.sampled_from(["", "\n"]),
    file_name=strategies.sampled_from(["train.py", "my net.py", 'é"\t.py']),
)
def test_a_patch_changes_nothing_outside_its_edits(name, choice, encoding, ends, indent, last, file_name):
    plain = ENCODINGS[encoding] + SOURCE.replace("    ", indent) + last
    lines = plain.splitlines(keepends=True)
    data = "".join(line.replace("\n", ends[number % len(ends)]) for number, line in enumerate(lines)).encode(encoding)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        path = Path(file_name)
        clean, _ = edited(path, plain.encode(encoding), name, choice)
        project, splices = edited(path, data, name, choice)
        (new,), (old,) = project.edited.values(), project.originals.values()

        assert ast.dump(new.tree) == ast.dump(next(iter(clean.edited.values())).tree) != ast.dump(old.tree)
        assert comments(new.data) == comments(data)
        assert {each.value for each in tree.find(new.tree, ast.Constant)} >= {f"two\n{indent}lines"} or name in (
            "remove",
            "drop",
        )
        cuts = [0, *(offset for splice in sorted(splices) for offset in (splice.start, splice.end)), len(old.text)]
        rest = new.data.replace(f"import copy{old.newline}".encode(), b"")
        if any("# e" in old.text[each.start : each.end] and "# e" not in each.text for each in splices):
            rest = re.sub(rb"(?m)^[ \t]*# e\r?\n", b"", rest)  # it has been moved out of what was removed
        for start, end in zip(cuts[::2], cuts[1::2], strict=True):
            kept = data[len(old.text[:start].encode(encoding)) if start else 0 : len(old.text[:end].encode(encoding))]
            assert kept in rest if start else rest.startswith(kept)
            rest = rest[rest.index(kept) + len(kept) :] if end < len(old.text) else rest
        assert rest.endswith(kept)
        assert b"\n" not in new.data.replace(b"\r\n", b"") or "\n" in ends

        subprocess.run(["git", "apply"], input=patch.diff(project), check=True, capture_output=True)
        assert path.read_bytes() == new.data


def file_of(source):
    return File("train.py", source.encode())


@pytest.mark.parametrize(
    ("source", "code", "result"),
    [
        ("a * x", "b + c", "a * (b + c)"),
        ("x + a", "b - c", "b - c + a"),
        ("a - x", "b - c", "a - (b - c)"),
        ("x.sum()", "-b", "(-b).sum()"),
        ("(x).sum()", "b.t()", "b.t().sum()"),
        ("f(x).sum()", "b + c", "f(b + c).sum()"),
        ("a * x", "(b) + (c)", "a * ((b) + (c))"),
        ("x ** 2", "b ** c", "(b ** c) ** 2"),
        ("a = x", "b\n + c", "a = (b\n + c)"),
    ],
)
def test_brackets_are_added_only_where_they_are_needed(source, code, result):
    file = file_of(source)
    (node,) = (each for each in tree.find(file.tree, ast.Name) if each.id == "x")
    assert file.spliced([expressions.replace(node, code)]).text == result


@pytest.mark.parametrize(
    "source",
    [
        "RATE = 0.5\ndef f():\n    Adam(lr=RATE)",
        "def f(model, rate=0.5):\n    Adam(lr=rate)",
        "def f(model, rate=9):\n    Adam(lr=rate)\nf(net, 0.5)",
        "p.add_argument('--base-rate', default=0.5)\nAdam(lr=args.base_rate)",
        "class Config:\n    rate: float = 0.5\nAdam(lr=config.rate)",
        "config = {'rate': 0.5}\nAdam(lr=config['rate'])",
    ],
)
def test_a_setting_is_followed_to_its_number(source):
    (call,) = tree.calls(file_of(source).tree, "Adam")
    assert text(values.literal(tree.argument(call, "lr"))) == "0.5"


def one_edit(*paths):
    project = Project()
    return project.with_splices([statements.after(project.file(str(path)).tree.body[0], "new()") for path in paths])


def test_writing_keeps_permissions_and_links(tmp_path):
    real, link = tmp_path / "real.py", tmp_path / "link.py"
    real.write_text("old()\n")
    real.chmod(0o751)
    link.symlink_to(real)
    patch.write(one_edit(link), time.time())
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "old()\nnew()\n", 0o751)
    assert sorted(os.listdir(tmp_path)) == ["link.py", "real.py"]


def test_if_one_file_has_changed_none_is_written(tmp_path):
    paths = [tmp_path / "a.py", tmp_path / "b.py"]
    for path in paths:
        path.write_text("old()\n")
    project = one_edit(*paths)
    paths[1].write_text("other()\n")
    with pytest.raises(InputError, match=r"b\.py has changed since it was diagnosed"):
        patch.write(project, time.time())
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["old()\n", "other()\n"]


def test_a_file_that_was_saved_before_it_was_read_but_during_the_run_is_not_written(tmp_path):
    began = time.time() - 5
    (tmp_path / "a.py").write_text("old()\n")
    with pytest.raises(InputError, match="has changed"):
        patch.write(one_edit(tmp_path / "a.py"), began)


def test_a_library_is_never_edited(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "a.py").write_text("old()\n")
    assert [Project().file(str(path)) for path in (tmp_path / "site-packages" / "a.py", os.__file__)] == [None, None]


def test_the_diff_of_a_report_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.py").write_text('password = "open sesame"\n')
    project = one_edit("a.py")
    assert b"open sesame" in patch.diff(project) and b'password = "***********"' in patch.diff(project, masked=True)
