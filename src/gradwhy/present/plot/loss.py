"""The loss and the rate, alone or on top of another picture."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from gradwhy.present.chart import TONES, Chart, Entry, Panel
from gradwhy.present.plot.drawing import LITERAL, Picture, blank

WIDTH = 12  # inches
_HEIGHT, _KEY_ROW = 2.6, 0.2


def draw(chart: Chart | None) -> Figure:
    if chart is None:
        return blank("no loss has been recorded")
    figure = Picture(figsize=(WIDTH, _height(chart)), layout="constrained")
    _fill(figure, chart)
    return figure


def above(chart: Chart | None, height: float) -> tuple[Figure, FigureBase]:
    """A figure with the chart on top if there is one, and the part of it that is left, of this height."""
    top = _height(chart) if chart else 0
    figure = Picture(figsize=(WIDTH, top + height), layout="constrained")
    if chart is None:
        return figure, figure
    cells = figure.add_gridspec(2, 1, height_ratios=[top, height])
    _fill(figure.add_subfigure(cells[0]), chart)
    return figure, figure.add_subfigure(cells[1])


def _columns(chart: Chart) -> int:
    """As many as fit, for which a character is taken to be 0.07 inches wide."""
    return min(max(int(WIDTH / (0.7 + 0.07 * max(len(entry.text) for entry in chart.key))), 1), len(chart.key))


def _height(chart: Chart) -> float:
    return _HEIGHT + _KEY_ROW * -(-len(chart.key) // _columns(chart))


def _fill(area: FigureBase, chart: Chart) -> None:
    grid = area.add_gridspec(2, 3, height_ratios=[_HEIGHT - 0.7, _height(chart) - _HEIGHT])
    cells = [grid[0, :2], grid[0, 2]] if len(chart.panels) > 1 else [grid[0, :]]
    for cell, panel in zip(cells, chart.panels, strict=True):
        _panel(area.add_subplot(cell), chart, panel)
    below = area.add_subplot(grid[1, :])
    below.set_axis_off()
    texts = [f"{entry.number}  {entry.text}" if entry.number else entry.text for entry in chart.key]
    # Names are set afterwards: a legend leaves out one that begins with an underscore.
    key = below.legend(
        list(map(_sample, chart.key)),
        ["x"] * len(texts),
        loc="center left",
        ncols=_columns(chart),
        frameon=False,
        fontsize=9,
        borderaxespad=0,
    )
    key.set_in_layout(False)
    for label, text in zip(key.get_texts(), texts, strict=True):
        label.set(text=text, **LITERAL)


def _sample(entry: Entry) -> Line2D:
    if entry.sample != "broken" and entry.sample != "number":
        return Line2D([], [], color=entry.colour, linestyle=entry.sample)
    thick = entry.sample == "broken"
    return Line2D([], [], color=entry.colour, linestyle="", marker="|", ms=7 if thick else 11, mew=3 if thick else 1.2)


def _panel(ax: Axes, chart: Chart, panel: Panel) -> None:
    scale, along = panel.scale, ax.get_xaxis_transform()
    ax.set_title(panel.title, fontsize=11, loc="left", pad=15 if chart.onsets else 6)
    ax.set_xlim(chart.steps.low, chart.steps.high)
    if scale is None:
        ax.text(0.5, 0.5, "no finite value", transform=ax.transAxes, ha="center", color="#70757d", fontsize=9)
    else:
        unit = scale.unit
        if scale.kind == "log":
            ax.set_yscale("log")
        elif scale.kind == "signed-log":
            ax.set_yscale("function", functions=(lambda y: np.arcsinh(y / unit), lambda y: np.sinh(y) * unit))
        ax.set_ylim(scale.low, scale.high)
    ax.set_xticks(list(chart.ticks), list(chart.ticks.values()), size=8)
    ax.set_yticks(list(panel.ticks), list(panel.ticks.values()), size=8)
    ax.yaxis.set_minor_locator(NullLocator())
    ax.set_xlabel("step", fontsize=8, labelpad=1)
    ax.grid(False)
    ax.grid(axis="y", color="#e6e8eb")
    ax.spines[["top", "right"]].set_visible(False)
    for onset in chart.onsets:
        ax.axvline(onset.step, color=onset.colour, linewidth=1)
        ax.text(onset.step, 1.02, onset.flag, transform=along, ha="center", size=8, weight="bold")
    for guess in panel.guesses:
        ax.plot(guess.steps, [guess.value] * 2, "--", color=guess.colour, linewidth=1)
    for curve in panel.curves:
        gaps = np.isnan([np.nan, *curve.values, np.nan])
        alone = gaps[:-2] & gaps[2:]  # a value on its own needs a dot to be seen
        ax.plot(
            curve.steps,
            curve.values,
            ":" if curve.dotted else "-",
            color=curve.colour,
            linewidth=1.5 if curve.text else 0.7,
            marker=".",
            markevery=(alone | curve.shows_every_point).tolist(),
            clip_on=False,  # one at 0 lies on the axis
            in_layout=False,
            zorder=3,
        )
    if panel.broken:
        ax.plot(panel.broken, [0.97] * len(panel.broken), "|", color=TONES["error"], mew=2, transform=along)
