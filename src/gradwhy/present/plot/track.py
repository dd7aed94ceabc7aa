"""One parameter over time."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from gradwhy.findings import ParameterStatus
from gradwhy.present.chart import HUGE, MAX_DOTS, Chart
from gradwhy.present.plot import loss
from gradwhy.present.plot.drawing import LITERAL, RED, Array, short, step_axis

MAX_STEPS = 200  # copies read for one picture
MAX_READ = 200_000_000  # elements read for one picture
MAX_SAMPLE = 20_000  # elements behind a percentile
MAX_LINES = 20
_BLUE = "#2171b5"

ValuesAt = Callable[[list[int]], Iterator[Array]]


def draw(
    parameter: ParameterStatus, figures: dict[str, Array], kept: list[int], values_at: ValuesAt, chart: Chart | None
) -> Figure:
    """The values and their distribution if copies were kept, above the figures."""
    steps = figures.pop("step")
    figure, area = loss.above(chart, 5.6 if kept else 2.6)
    earlier = len(figure.axes)
    remark = "; update size and drift are estimated from a sample" if parameter.estimated else ""
    title = f"{short(parameter.name, 70)}  {tuple(parameter.shape)}  {parameter.status}{remark}"
    area.suptitle(title, x=0.005, ha="left", fontsize=12, **LITERAL)
    grid = area.add_gridspec(2, 1, height_ratios=[1.8, 1]) if kept else area.add_gridspec(1, 1)
    if kept:
        top = grid[0].subgridspec(1, 2)
        _values(math.prod(parameter.shape), kept, values_at, area.add_subplot(top[0]), area.add_subplot(top[1]))
    cells = grid[-1].subgridspec(1, len(figures))
    for index, (name, series) in enumerate(figures.items()):
        _series(area.add_subplot(cells[index]), name.replace("_", " "), steps, series)
    for ax in figure.axes[earlier:]:
        step_axis(ax)
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def _values(size: int, kept: list[int], values_at: ValuesAt, lines: Axes, bands: Axes) -> None:
    steps = np.array(kept)[_spread(len(kept), min(max(MAX_READ // max(size, 1), 8), MAX_STEPS))]
    chosen = _pick(size, MAX_LINES)
    elements, levels = np.full((len(steps), len(chosen)), np.nan), np.full((len(steps), 7), np.nan)
    broken, is_complex = np.zeros(len(steps), bool), False
    for index, value in enumerate(values_at(steps.tolist())):
        is_complex = np.iscomplexobj(value)
        flat = (np.abs(value) if is_complex else value).reshape(-1)
        present = chosen < flat.size  # a table may have grown
        elements[index, present] = flat[chosen[present]]
        finite = np.isfinite(flat)
        if not finite.all():
            broken[index], flat = True, flat[finite]
        if flat.size:
            sample = flat[_pick(flat.size, MAX_SAMPLE)].astype(np.float64).clip(-HUGE, HUGE)
            levels[index] = [flat.min(), *np.percentile(sample, [5, 25, 50, 75, 95]), flat.max()]
    elements, levels = np.where(np.isinf(elements), np.nan, elements).clip(-HUGE, HUGE), levels.clip(-HUGE, HUGE)
    marker = "." if len(steps) <= MAX_DOTS else ""
    noun = "magnitudes" if is_complex else "values"
    if chosen.size:
        lines.plot(steps, elements, linewidth=1, marker=marker, markersize=4)
    lines.set_title(f"{len(chosen)} of {size:,} {noun}" if size > len(chosen) else noun, fontsize=10, loc="left")
    for index, (label, alpha) in enumerate([("all", 0.14), ("middle 90%", 0.28), ("middle 50%", 0.5)]):
        bands.fill_between(steps, levels[:, index], levels[:, -1 - index], color=_BLUE, alpha=alpha, lw=0, label=label)
    bands.plot(steps, levels[:, 3], color="#0b2466", linewidth=1.2, marker=marker, markersize=4, label="median")
    bands.set_title("distribution", fontsize=10, loc="left")
    key = bands.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, fontsize=8, borderaxespad=0)
    key.set_in_layout(False)
    for ax in (lines, bands):
        _rug(ax, steps[broken], 0.97, RED, "not finite")


def _series(ax: Axes, title: str, steps: Array, series: Array) -> None:
    sized = np.isfinite(series) & (series != 0)
    shown = np.where(sized, series, np.nan).clip(-HUGE, HUGE)
    ax.set_title(title, fontsize=10, loc="left")
    ax.plot(steps, shown, color=_BLUE, linewidth=1, marker=".", markersize=2.5)
    if not sized.any():
        ax.set_yticks([])
    else:
        ax.update_datalim([(steps[0], shown[sized][0]), (steps[-1], shown[sized][0])])
        if 0 < shown[sized].min() < shown[sized].max() / 30:
            ax.set_yscale("log")
            ax.yaxis.set_minor_locator(NullLocator())
        elif shown[sized].min() > 0:
            ax.set_ylim(0, shown[sized].max() * 1.15)
            ax.locator_params("y", nbins=4)
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
    if np.isnan(series).all():
        ax.set_xlim(*((steps[0] - 0.5, steps[-1] + 0.5) if steps.size else (0, 1)))
        ax.text(0.5, 0.5, "not measured", transform=ax.transAxes, ha="center", color="#70757d", fontsize=9)
    _rug(ax, steps[series == 0], 0.03, "#70757d", "exactly zero")
    _rug(ax, steps[np.isinf(series)], 0.97, RED, "not finite")


def _rug(ax: Axes, steps: Array, height: float, colour: str, label: str) -> None:
    """Marks along an edge, for what has no place on the scale."""
    if steps.size:
        ax.plot(steps, np.full(len(steps), height), "|", color=colour, transform=ax.get_xaxis_transform())
        inward = 0.07 if height < 0.5 else -0.07
        x, side = (0.02, "left") if steps.mean() < ax.dataLim.intervalx.mean() else (0.98, "right")
        ax.text(x, height + inward, label, transform=ax.transAxes, ha=side, va="center", color=colour, size=8)


def _spread(count: int, limit: int) -> Array:
    return np.linspace(0, count - 1, min(count, limit)).round().astype(np.int64)


def _pick(count: int, limit: int) -> Array:
    """At random, as a stride could follow one column; the same elements on every step."""
    return np.arange(count) if count <= limit else np.random.default_rng(0).choice(count, limit, replace=False)
