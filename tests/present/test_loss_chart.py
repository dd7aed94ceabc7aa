"""The chart of the loss, as matplotlib and the page draw it."""

import io
import re
from itertools import pairwise
from math import inf, nan
from xml.etree import ElementTree

import numpy as np
import pytest
from test_plot import learns, pixels, recorded

from gradwhy.evidence import Site
from gradwhy.findings import Finding, Loss, Report, ValidationLoss
from gradwhy.present import chart, html
from gradwhy.present.history import LossTable

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

SITE = Site("train.py", 3)


def curve(values, first=0, site=SITE, constant=None, rate=0.1, trend="improved"):
    steps, values = list(range(first, first + len(values))), list(map(float, values))
    return Loss(site, trend, values[0], values[-1], constant, steps, values, [rate] * len(values), [])


def report(*losses, onsets=(), validations=()):
    findings = [Finding(f"code-{step}", level, "", "", None, onset=step) for level, step in onsets]
    return Report("learning", 100, findings, losses=list(losses), validations=list(validations))


def panels(shown):
    figure = re.search(r"<figure.*</figure>", html.page(shown, None), re.DOTALL)[0]
    return ElementTree.fromstring(figure).findall("div/div/svg")


def key(shown):
    return [entry.text for entry in chart.of(shown).key]


WHOLE = report(
    curve([4, 3, 2, 1, 0], constant=3.0),
    onsets=[("error", 2), ("warning", None), ("note", 0)],
    validations=[ValidationLoss("squared", Site("train.py", 9), [1, 4], [3.0, 1.0])],
)


def test_the_plot_has_each_part_at_its_value():
    loss, rate, below = LossTable(WHOLE).plot().axes
    assert {line.get_linestyle(): line.get_xydata().tolist() for line in loss.lines[1:]} == {
        "--": [[0, 3], [4, 3]],
        ":": [[1, 3], [4, 1]],
        "-": [[0, 4], [1, 3], [2, 2], [3, 1], [4, 0]],
    }
    assert list(loss.lines[0].get_xdata()) == list(rate.lines[0].get_xdata()) == [2, 2]
    assert list(rate.lines[1].get_ydata()) == [0.1] * 5
    assert [text.get_text() for text in below.get_legend().get_texts()] == [
        "train.py:3  loss 4.00 -> 0 (a constant guess gets 3.00)",
        "train.py:9  validation loss 3.00 -> 1 at step 4",
        "a constant guess",
        "1  from step 2: error[code-2]",
    ]


def test_the_page_has_each_part_at_its_value():
    loss, rate = panels(WHOLE)
    validation, training = ([p.split(",") for p in path.get("d")[1:].split()] for path in loss.iter("path"))
    ticks = {text.text: text.get("y") for text in loss.iter("text") if text.get("text-anchor") == "end"}
    assert [float(y) for _, y in training] == [float(ticks[label][:-1]) for label in "43210"]
    assert float(training[0][1]) < float(training[-1][1])
    assert validation[0] == training[1]
    assert loss.find("line[@class='dashed']").get("y1") == ticks["3"]
    for panel in (loss, rate):
        assert [float(line.get("x1")[:-1]) for line in panel.findall("line[@class='onset']")] == [float(training[2][0])]


def test_it_is_on_top_of_the_other_plots_unless_it_is_left_out():
    history = recorded({"w": ("learning", learns)}, report=WHOLE)
    for plot in (history.plot, history["w"].plot):
        figure = plot()
        figure.draw_without_rendering()
        heights = {ax.get_title("left"): ax.get_window_extent().y0 for ax in figure.axes}
        assert heights["loss"] > heights["drift"]
        assert "loss" not in [ax.get_title("left") for ax in plot(loss=False).axes]
    assert recorded({}, steps=(), report=WHOLE).plot().axes[0].get_title("left") == "loss"


@pytest.mark.parametrize(
    ("values", "title"),
    [
        ([2.3], "loss"),
        ([0, 0], "loss"),
        ([-3, -4, -5], "loss"),
        ([1000.1, 1000.1], "loss"),
        ([1, 1e-10, 1e-20], "loss, on a log scale"),
        ([5, 0, -1e4], "loss, on a log scale"),
        ([1.7e308, 5e-324, -1.7e308, 1], "loss, on a log scale"),
        ([1e150, 1e-149], "loss, on a log scale"),
        ([2, 1, 1, 1e30, inf, nan], "loss, on a log scale, cut off at a size of 1e5"),
    ],
)
def test_any_values_fit_the_panel(values, title):
    shown = report(curve(values, rate=None))
    (panel,), (drawn,) = chart.of(shown).panels, panels(shown)
    assert panel.title == title
    places = [float(dot.get(axis)[:-1]) for dot in drawn.iter("circle") for axis in ("cx", "cy")]
    assert len(places) == 2 * np.isfinite(values).sum() and 0 <= min(places) <= max(places) <= 100
    assert 2 <= len(set(panel.ticks.values())) == len(panel.ticks) <= 7
    assert all(panel.scale.place(b) - panel.scale.place(a) > 0.15 for a, b in pairwise(panel.ticks))
    figure = LossTable(shown).plot()
    assert pixels(figure).std() > 0
    ax, tick = figure.axes[0], max(panel.ticks)
    assert (ax.transData - ax.transAxes).transform((0, tick))[1] == pytest.approx(panel.scale.place(tick), abs=1e-6)


def test_what_is_not_finite_leaves_a_gap_and_a_mark():
    loss, _ = panels(report(curve([*[1] * 40, nan, 2, inf, -inf], trend="not-finite")))
    assert loss.find("svg/path").get("d").count("M") == 2
    assert (len(loss.findall("circle")), len(loss.findall("line[@class='broken']"))) == (1, 3)
    nothing = report(curve([nan, nan], trend="not-finite"))
    assert "no finite value" in panels(nothing)[0].itertext()
    assert LossTable(nothing).plot().axes[0].texts[0].get_text() == "no finite value"


def test_a_value_that_is_still_being_read_is_not_marked():
    assert not chart.of(report(curve([2, 1, nan]))).panels[0].broken


def test_of_many_curves_the_first_are_named_and_the_rest_are_counted():
    shown = report(*(curve([2, 1], first=2 * fold) for fold in reversed(range(50))))
    assert [text.split()[0] for text in key(shown)[:5]] == [f"train.py:3#{fold}" for fold in range(50, 45, -1)]
    assert key(shown)[5:] == ["45 more curves, of which 32 are drawn"]
    assert len(panels(shown)[0].findall("svg")) == 37
    assert len(set(LossTable(shown)["line"])) == 50


def test_onsets_that_are_close_share_a_flag_and_the_worst_keep_their_place():
    onsets = [("error", 99), ("error", 0), ("warning", 2), ("warning", 0), *(("note", n) for n in range(50, 70))]
    shown = chart.of(report(curve(range(100)), onsets=onsets)).onsets
    assert [onset.step for onset in shown] == [0, 2, 50, 51, 52, 53, 54, 99]
    assert [onset.flag for onset in shown if onset.flag] == ["1\N{EN DASH}2", "3\N{EN DASH}7", "8"]
    assert shown[0].text == "from the start: error[code-0], warning[code-0]"


def test_a_file_s_name_stays_text():
    shown = report(curve([2, 1], site=Site("_$\\nonsense{$\n</svg><b>.py", 3)))
    LossTable(shown).plot().savefig(picture := io.StringIO(), format="svg")
    assert "_$\\nonsense{$?" in picture.getvalue()
    assert "?&lt;/svg&gt;&lt;b&gt;.py:3" in html.page(shown, None)


def test_the_page_and_the_fragment_begin_with_the_loss():
    for markup in (html.page(WHOLE, None), html.fragment(WHOLE)):
        assert "<span>loss 4.00 -&gt; 0 (a constant guess gets 3.00)" in markup
    assert "<figure" not in html.page(report(), None)
