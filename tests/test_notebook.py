"""On a real kernel."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[1] / "examples" / "history.ipynb"


def outputs(notebook, **options):
    NotebookClient(notebook, timeout=300, **options).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def test_the_example():
    _, magic, _, report, overview, shape, track, frame = outputs(nbformat.read(EXAMPLE, 4))
    assert "4 of 4 parameters learned in 20 steps" in magic[0].data["text/plain"]
    assert "Cell In[1]:22:24 in Net.forward" in report[0].data["text/plain"]
    assert "net.body.*" in report[0].data["text/plain"]
    assert "features.round()" in report[0].data["text/html"]
    assert shape[0].data["text/plain"] == "(121, 2, 32)"
    assert [len(shown) for shown in (overview, track)] == [1, 1]
    assert "image/png" in overview[0].data
    assert "update_ratio" in frame[0].data["text/html"]


def test_the_magic_names_lines_of_its_own_cell_and_of_earlier_ones():
    cells = [
        "%load_ext gradwhy\nimport torch\nnet = torch.nn.Linear(2, 1)\nopt = torch.optim.SGD([net.bias], lr=0.1)",
        "%%gradwhy run --keep bias\nfor _ in range(5):\n opt.zero_grad()\n net(torch.ones(2)).backward()\n opt.step()",
        "run.history['bias'].steps.tolist()",
        "%%gradwhy\nloss = net(torch.ones(2)).detach()\nloss.backward()",
        "%%gradwhy --every 0\npass",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    _, left_out, steps, crash, misuse = outputs(notebook, allow_errors=True)
    assert "4 | opt = torch.optim.SGD([net.bias], lr=0.1)" in left_out[0].data["text/plain"]
    assert steps[0].data["text/plain"] == "[0, 1, 2, 3, 4, 5]"
    assert "does not require grad" in crash[0].evalue
    assert "2 | loss = net(torch.ones(2)).detach()" in crash[1].data["text/plain"]
    assert "every must be" in misuse[0].text
