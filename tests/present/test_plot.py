import io
import subprocess
import sys
import textwrap
from math import inf, nan

import numpy as np
import pytest
from matplotlib.image import imread

from gradwhy.findings import ParameterStatus
from gradwhy.present.history import History
from gradwhy.present.plot import drawing, overview
from gradwhy.present.plot.drawing import short
from gradwhy.store.buffer import Copy, HistoryBuffer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def learns(step):
    return [1.0, 1e-2, 1e-3, 1e-3 * (step + 1), 0.1]


def decays(step):
    return [0.0, *learns(step)[1:]]


def recorded(parameters, steps=(1, 2, 3, 50, 100), copies=(), report=None):
    """`parameters` has a status and a function from step to figures by name; `copies` are the first one's."""
    buffer = HistoryBuffer(1, 2**40)
    for step in steps:
        buffer.add_figures(step, {i: figures(step) for i, (_, figures) in enumerate(parameters.values())})
    for step, value in enumerate(copies):
        buffer.add_copy(0, step, Copy(str(value.dtype), value))
    shape = copies[-1].shape if len(copies) else (2, 2)
    known = [ParameterStatus(name, status, shape, i) for i, (name, (status, _)) in enumerate(parameters.items())]
    return History(known, buffer, [], False, report)


def pixels(figure):
    return imread(io.BytesIO(drawing.png(figure, figure.dpi)))


def colours(figure, points):
    """What is drawn at each panel, row and step."""
    image = pixels(figure)
    places = [figure.axes[panel].transData.transform((step, row + 0.5)) for panel, row, step in points]
    return [tuple(image[-int(y), int(x), :3]) for x, y in places]


def is_amber(colour):
    return colour[0] > colour[1] > colour[2]


def rows(figure):
    names, verdicts = ([text.get_text() for text in figure.axes[i].get_yticklabels()] for i in (0, 2))
    return list(zip(names, verdicts, strict=True))


def test_zero_unmeasured_and_non_finite_differ_from_small():
    kinds = {"large": 1.0, "small": 1e-30, "zero": 0.0, "unmeasured": nan, "broken": inf}
    history = recorded({name: ("learning", lambda _, v=value: [v] * 5) for name, value in kinds.items()})
    seen = np.array(colours(history.plot(), [(0, row, 50) for row in range(5)]))
    distances = np.linalg.norm(seen[:, None] - seen, axis=2)
    assert distances[np.triu_indices(5, 1)].min() > 0.1


def test_decay_does_not_look_like_learning_and_the_change_is_at_its_step():
    late = ("decay-only", lambda step: learns(step) if step <= 3 else decays(step))
    figure = recorded({"a": ("learning", learns), "b": ("decay-only", decays), "c": late}).plot()
    seen = colours(figure, [(1, 0, 50), (1, 1, 50), (2, 1, 50), (1, 2, 20), (1, 2, 35), (2, 2, 35)])
    assert [is_amber(colour) for colour in seen] == [False, True, True, False, True, True]
    assert rows(figure) == [("a", "learning"), ("b", "decay-only"), ("c", "decay-only by step 50")]


@pytest.mark.parametrize("pattern", ["net.blocks.{0}.part{1}.weight", "net.{2}.weight", "w{2}", "net.heads[{0}].p{1}"])
def test_one_stuck_parameter_among_500_keeps_a_row(pattern):
    names = [pattern.format(i // 10, i % 10, i) for i in range(500)]
    parameters = dict.fromkeys(names, ("learning", learns)) | {names[333]: ("stuck", lambda _: [0.0] * 5)}
    shown = rows(recorded(parameters).plot())
    assert 20 <= len(shown) <= overview.MAX_ROWS
    assert (names[333], "stuck") in shown
    assert sum(int(name.rpartition("(")[2][:-1]) if name.endswith(")") else 1 for name, _ in shown) == 500


def test_a_folded_row_is_zero_only_if_all_of_it_is():
    columns = {1: [0, 0, 4], 2: [0, 0, nan], 3: [1, 1, inf], 4: [nan] * 3, 5: [1, 9, 2]}
    history = recorded({f"p{i}": ("learning", lambda s, i=i: [columns[s][i]] * 5) for i in range(3)}, steps=columns)
    np.testing.assert_equal(overview._combine(list(history.values()), np.arange(1, 6))[0], [4, 0, inf, nan, 2])


def test_an_empty_history_says_so():
    unstepped = recorded({"a": ("frozen", learns)}, steps=())
    for history in (recorded({}, steps=()), unstepped):
        assert [text.get_text() for text in history.plot().texts] == ["no update has been recorded"]
    assert [ax.texts[0].get_text() for ax in unstepped["a"].plot().axes] == ["not measured"] * 5


def test_names_stay_text():
    name = "net.$\\nonsense{$\n.w"
    history = recorded({name: ("learning", learns)}, steps=[1])
    for figure in (history.plot(), history[name].plot()):
        figure.savefig(svg := io.StringIO(), format="svg")
        assert "net.$\\nonsense{$?.w" in svg.getvalue()


@pytest.mark.parametrize(
    ("copies", "medians"),
    [
        ([np.array(2.0)], [2]),
        ([np.array([3 + 4j]), np.array([1j])], [5, 1]),
        ([np.array([1, 3], np.float16), np.array([inf, 2]), np.array([nan, -inf])], [2, 2, nan]),
        ([np.array([-1.7e308, 0, 1.7e308])] * 2, [0, 0]),
        ([np.zeros(0)] * 2, [nan, nan]),
        ([np.zeros(3, np.int8), np.ones(50, np.int8)], [0, 1]),
    ],
    ids=["scalar", "complex", "non-finite", "huge", "empty", "grows"],
)
def test_odd_values_are_drawn(copies, medians):
    odd = {1: [0, nan, inf, 1e308, -1], 2: [inf, nan, 0, 1e-320, 1]}
    figure = recorded({"w": ("learning", odd.get)}, steps=odd, copies=copies)["w"].plot()
    np.testing.assert_equal(figure.axes[1].lines[0].get_ydata(), medians)
    assert pixels(figure).std() > 0


def test_a_long_run_is_read_in_part_from_first_to_last():
    track = recorded({"w": ("learning", learns)}, copies=np.arange(5000.0).reshape(-1, 1))["w"]
    asked, read = [], track._values_at
    track._values_at = lambda steps: asked.extend(steps) or read(steps)
    steps, values = track.plot().axes[0].lines[0].get_data()
    assert len(asked) <= 300 and (asked[0], asked[-1]) == (0, 4999)
    assert list(steps) == list(values) == asked


SETUP = textwrap.dedent("""
    from gradwhy.findings import ParameterStatus
    from gradwhy.present.history import History
    from gradwhy.store.buffer import HistoryBuffer
    buffer = HistoryBuffer(1, 1)
    buffer.add_figures(1, {0: [1.0] * 5})
    history = History([ParameterStatus("w", "learning")], buffer, [], False)
""")


@pytest.mark.slow
def test_matplotlib_is_left_as_it_was(tmp_path):
    check = textwrap.dedent("""
        import sys, matplotlib
        before = dict(dict.items(matplotlib.rcParams))  # raw, as reading the backend would choose one
        history.plot().savefig("all.png")
        history["w"].plot().savefig("one.png")
        print(dict(dict.items(matplotlib.rcParams)) == before, "matplotlib.pyplot" in sys.modules)
    """)
    done = subprocess.run([sys.executable, "-c", SETUP + check], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "True False\n", done.stderr
    assert [path.read_bytes()[:4] for path in tmp_path.glob("*.png")] == [b"\x89PNG"] * 2


@pytest.mark.slow
def test_a_figure_shows_once_in_a_notebook():
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    ours = ["history.plot()", "history['w'].plot()", "figure = history.plot()"]
    cells = [SETUP, *ours, "import matplotlib.pyplot as plt; plt.plot([1]);", *ours]
    notebook = NotebookClient(new_notebook(cells=[new_code_cell(cell) for cell in cells]), timeout=60).execute()
    images = [sum("image/png" in output.get("data", {}) for output in cell.outputs) for cell in notebook.cells]
    assert images == [0, 1, 1, 0, 1, 1, 1, 0]


@pytest.mark.parametrize("blocks", [6, 32, 80])
def test_frozen_rows_fold_into_one_and_adapters_keep_their_names(blocks):
    def layer(name, status):
        figures = {"gradient_norm": np.full(3, float(status == "learning"))}
        return overview.Layer(f"model.base_model.model.model.layers.{name}.weight", status, figures)

    parts = [f"{block}.self_attn.{part}" for block in range(blocks) for part in ("q_proj", "v_proj")]
    kinds = {"base_layer": "frozen", "lora_A.default": "learning", "lora_B.default": "learning"}
    *trained, frozen = overview._rows(
        [layer(f"{part}.{kind}", status) for part in parts for kind, status in kinds.items()]
    )
    assert frozen.label == f"{len(parts)} frozen parameters" and len(trained) < overview.MAX_ROWS
    assert all("lora" in short(row.label, overview.MAX_LABEL) for row in trained)
    assert len({short(row.label, overview.MAX_LABEL) for row in trained}) == len(trained)
