"""On a real kernel."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from paths import ROOT

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples" / "history.ipynb"


def outputs(notebook, **options):
    NotebookClient(notebook, timeout=300, **options).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def test_the_example():
    _, magic, _, report, overview, shape, track, frame = outputs(nbformat.read(EXAMPLE, 4))
    assert "4 of 4 parameters learned in 20 steps" in " ".join(magic[0].data["text/plain"].split())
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
    assert "does not require grad" in crash[1].evalue
    assert "2 | loss = net(torch.ones(2)).detach()" in crash[0].data["text/plain"]
    assert "Cell In[4]:2:" in crash[0].data["text/plain"]
    assert "every must be" in misuse[0].text


def test_the_magic_fails_and_shows_values_as_a_plain_cell_does():
    bodies = ["x = 6\nx * 7", "x;", "def f():\n    {}[0]\nf()", "os.kill(os.getpid(), 2)\ntime.sleep(60)", "x = ("]
    cells = ["%load_ext gradwhy\nimport os, time, torch", *(f"%%gradwhy\n{body}" for body in bodies)]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    replies = []
    _, value, quiet, *failures = outputs(
        notebook, allow_errors=True, on_cell_executed=lambda execute_reply, **_: replies.append(execute_reply)
    )
    assert (value[0].data["text/plain"], value[0].execution_count, len(quiet)) == ("42", 2, 1)
    names = ["KeyError", "KeyboardInterrupt", "SyntaxError"]
    assert [[shown.ename for shown in cell if "ename" in shown] for cell in failures] == [[name] for name in names]
    assert [reply["content"].get("ename") for reply in replies] == [None] * 3 + names  # which stops "Run all"
    assert "crashed with KeyError at Cell In[4]:3" in failures[0][0].data["text/plain"]
    traceback = re.sub(r"\x1b\[[\d;]*m", "", "".join(failures[0][1].traceback))
    assert re.findall(r"In\[\d+\], line \d+|magic", traceback) == ["In[4], line 4", "In[4], line 3"]


MODEL = "model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))"
OPTIMIZER = "opt = torch.optim.SGD(model.parameters(), lr=0.05)"
TRAINING = """for _ in range(20):
    opt.zero_grad()
    loss = {}.square().mean()
    loss.backward()
    opt.step()"""
HEALTHY, CUT = TRAINING.format("model(x)"), TRAINING.format("model[2](model[:2](x).detach())")
SUMMARY = "[f.code for f in run.report.findings], sorted({p.name.split('.')[0] for p in run.report.parameters})"


def run_cells(*cells):
    start = "%load_ext gradwhy\nimport gradwhy, torch\nfrom torch import nn\nx = torch.randn(16, 4)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in (start, *cells)])
    return [
        " ".join(shown.data["text/plain"].split()) for cell in outputs(notebook) for shown in cell if "data" in shown
    ]


def test_a_models_cell_that_is_run_again_needs_the_optimizers_too():
    magic = f"%%gradwhy\n{HEALTHY}"
    reports = run_cells(MODEL, OPTIMIZER, MODEL, magic, OPTIMIZER, magic, MODEL, magic)
    for stale in reports[::2]:
        assert "error[stale-parameter]: `model` was built again after `opt`, so 4 of 4 parameters" in stale
        assert "run the cell that builds `opt` again" in stale
        assert "1 error; loss " in stale and "; 0 of 4 parameters learned" in stale
    assert "learning; loss " in reports[1] and "4 of 4 parameters learned" in " ".join(reports[1].split())


def test_a_model_that_is_built_again_replaces_the_old_one_in_a_report_that_spans_cells():
    begin = "run = gradwhy.watch()\n_ = run.start()"
    cells = [begin, MODEL, OPTIMIZER, CUT, SUMMARY, MODEL, HEALTHY, SUMMARY, OPTIMIZER, HEALTHY, SUMMARY]
    cells += [MODEL, OPTIMIZER, CUT, "baseline = model", MODEL, OPTIMIZER, OPTIMIZER, HEALTHY, HEALTHY, SUMMARY]
    assert run_cells(*cells) == [
        "(['graph-cut'], ['model'])",
        "(['stale-parameter'], ['model'])",
        "([], ['model'])",
        "(['graph-cut'], ['baseline', 'model'])",
    ]


def test_one_line_watches_every_later_cell_and_reports_under_those_that_train():
    loop = "for _ in range(5):\n opt.zero_grad()\n {}.sum().backward()\n opt.step()"
    cells = [
        "%load_ext gradwhy.auto\nimport sys\nassert 'torch' not in sys.modules",
        "import torch",
        "net = torch.nn.Linear(2, 1)\nopt = torch.optim.SGD(net.parameters(), lr=0.1)",
        loop.format("net(torch.ones(2))"),
        "with torch.no_grad():\n net(torch.ones(2))",
        loop.format("net(torch.ones(2)).sign()").replace("5", "40"),
        "import gradwhy\ngradwhy.auto.current_run().report.steps",
        "%unload_ext gradwhy.auto",
        loop.format("net(torch.ones(2))"),
    ]
    shown = outputs(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells]))
    assert [number for number, each in enumerate(shown) if each] == [3, 5, 6]
    healthy, broken, steps = (shown[number][0].data["text/plain"] for number in (3, 5, 6))
    assert healthy.startswith("gradwhy: learning") and steps == "45"
    assert "error[zero-gradient]" in broken and "Cell In[6]:3" in broken
