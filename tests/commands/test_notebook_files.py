"""`run`, `check` and `fix` on an .ipynb file."""

import json
import subprocess

import nbformat
import pytest
from command import gradwhy
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from gradwhy.editing import statements, tree
from gradwhy.editing.notebook import Notebook

CELLS = [
    "%matplotlib inline\n%load_ext gradwhy.auto\nimport torch\nfrom data import SIZE\n!echo é",
    "%%bash\necho not python",
    "net = torch.nn.Sequential(torch.nn.Linear(SIZE, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))\n"
    "x = torch.randn(64, SIZE)",
    "\n\ndef predict(x):\n    return net[2](net[:2](x).detach())  # é",
    """%%time
for step in range(120):
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(predict(x), x[:, :1]).backward()
    optimizer.step()
torch.save(net.state_dict(), "net.pt")""",
]
BUILD = "optimizer = torch.optim.Adam(net.parameters(), lr=0.01)\n"
MENDED = [
    *CELLS[:3],
    CELLS[3].replace(".detach()", ""),
    CELLS[4].replace(f"    {BUILD}", "").replace("for step", f"{BUILD}for step"),
]


def saved(sources):
    cells = [new_markdown_cell("# Title", id="title")]
    outputs = [new_output("stream", text='"source": ["old"]')]
    cells += [new_code_cell(source, id=f"c{number}", outputs=outputs) for number, source in enumerate(sources)]
    return (nbformat.writes(new_notebook(cells=cells)) + "\n").encode()


def prepare(folder, sources):
    (folder / "work").mkdir()
    (folder / "work" / "data.py").write_text("SIZE = 4")
    (path := folder / "work" / "train.ipynb").write_bytes(saved(sources))
    return path


@pytest.mark.slow
def test_run_cites_cells_and_fix_changes_only_their_source(tmp_path):
    path = prepare(tmp_path, CELLS)
    result = gradwhy(tmp_path, "run", "--json", "report.json", "work/train.ipynb", env={"HOME": str(tmp_path / "home")})
    document = json.loads((tmp_path / "report.json").read_text())
    assert (result.returncode, document["run"]["script"]) == (1, "work/train.ipynb"), result.stderr
    assert "--> work/train.ipynb:cell 5:4:19 in predict" in result.stderr and "has an edit to try" in result.stderr
    places = [[each["site"][name] for name in ("file", "cell", "line")] for each in document["findings"]]
    assert places == [["work/train.ipynb", 5, 4], ["work/train.ipynb", 6, 3]]
    assert path.read_bytes() == saved(CELLS) and not (tmp_path / "home").exists()
    path.with_name("net.pt").unlink()

    result = gradwhy(tmp_path, "fix", "--apply", "work/train.ipynb")
    assert (result.returncode, path.read_bytes()) == (0, saved(MENDED)), result.stderr
    subprocess.run(["git", "apply", "--reverse"], input=result.stdout.encode(), cwd=tmp_path, check=True)
    assert path.read_bytes() == saved(CELLS) and not path.with_name("net.pt").exists()


@pytest.mark.slow
def test_check(tmp_path):
    prepare(tmp_path, [source.replace("0.01", "1e-5") for source in MENDED])
    result = gradwhy(tmp_path, "check", "work/train.ipynb")
    assert "[rate-too-low]" in result.stderr and "--> work/train.ipynb:cell 6:2:13" in result.stderr, result.stderr


def test_a_cell_that_raises_ends_the_run(tmp_path):
    prepare(tmp_path, ["print('first')", "\n1 / 0", "print('last')"])
    result = gradwhy(tmp_path, "run", "work/train.ipynb")
    assert (result.returncode, result.stdout) == (1, "first\n")
    assert "crashed with ZeroDivisionError at work/train.ipynb:cell 3:2" in result.stderr


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"{", [], "is not a notebook"),
        (b"[]", [], "is not a notebook"),
        (saved([]), ["--lr", "1"], "takes no arguments"),
    ],
    ids=["cut off", "other JSON", "arguments"],
)
def test_bad_input_is_refused(tmp_path, content, arguments, message):
    (tmp_path / "a.ipynb").write_bytes(content)
    result = gradwhy(tmp_path, "run", "a.ipynb", *arguments)
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize("as_lines", [True, False])
@pytest.mark.parametrize("layout", [{"indent": 1, "ensure_ascii": False}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_an_edit_keeps_the_layout_of_any_editor(as_lines, layout):
    def text(*sources):
        cells = [{"cell_type": "code", "source": each.splitlines(True) if as_lines else each} for each in sources]
        return json.dumps({"metadata": {"x": 1.50}, "cells": cells}, **layout).replace("\n", "\r\n").encode("utf-8-sig")

    file = Notebook("a.ipynb", text("é = 1\nb = 2", "", "c(é)\nd()"))
    new = file.spliced([statements.before(tree.calls(file.tree, "c")[0], "new(é)")])
    assert new.stored == text("é = 1\nb = 2", "", "new(é)\nc(é)\nd()")
