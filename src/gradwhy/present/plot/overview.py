"""Which layers learn, and since when."""

import math
import re
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from gradwhy.present.plot.drawing import LITERAL, RED, Array, Picture, short, step_axis

if TYPE_CHECKING:
    from gradwhy.history import History, Track

MAX_ROWS = 60
_PANELS = ("gradient_norm", "update_ratio", "drift")
_GREY, _AMBER, _HATCH = "#a3a7ad", "#e8a33d", "#c9ccd1"
_RAMP = LinearSegmentedColormap.from_list("gradient", ["#d3f0c4", "#6cc5bd", "#2583bd", "#0b2466"])
_UNAIDED = LinearSegmentedColormap.from_list("no gradient", ["#f9d590", _AMBER, "#b9730c"])
_STATUS_COLOURS = {"learning": "#23864b", "stuck": RED, "non-finite": RED, "decay-only": "#b56a00"}


class _Row(NamedTuple):
    label: str
    tracks: list["Track"]


def draw(history: "History") -> Figure:
    """Layers by steps. Only what moves by a gradient is green or blue."""
    tracks = list(history.values())
    steps = np.unique(np.concatenate([track.figures["step"] for track in tracks] or [np.empty(0)]))
    if not steps.size:
        figure = Picture(figsize=(6, 0.8))
        figure.text(0.5, 0.5, "no update has been recorded", ha="center", va="center")
        return figure
    rows = _rows(tracks)
    gradient, ratio, drift = np.stack([_combine(row.tracks, steps) for row in rows], axis=1)
    driven = np.array([[row.tracks[0].status not in ("decay-only", "derived")] for row in rows])
    driven &= (gradient > 0).any(1, keepdims=True) | np.isnan(gradient).all(1, keepdims=True)
    aided = (gradient > 0) | np.isnan(gradient) & driven  # where it was not measured, go by the rest of the row
    height = max(min(0.3 * len(rows), 3.2), 0.155 * len(rows), 0.6)
    figure = Picture(figsize=(12, height + 1.6), layout="constrained")
    axes, bars = figure.subplots(2, 3, height_ratios=[height, 0.1], gridspec_kw={"wspace": 0.05})
    before, after = np.logical_or.accumulate(aided, 1), np.logical_or.accumulate(aided[:, ::-1], 1)[:, ::-1]
    masks = (aided, aided, before & (after | (ratio == 0)))  # drift adds up, so a pause in the gradient is no matter
    for ax, bar, name, grid, mask in zip(axes, bars, _PANELS, (gradient, ratio, drift), masks, strict=True):
        ax.set_title(name.replace("_", " "), fontsize=11, loc="left")
        _heatmap(ax, bar, steps, grid, mask)
    size = 9 if len(rows) <= 24 else 8
    axes[0].set_yticks(np.arange(len(rows)) + 0.5, [short(row.label, 44) for row in rows], size=size, **LITERAL)
    axes[2].yaxis.tick_right()
    verdicts = [_verdict(row, steps, norms) for row, norms in zip(rows, gradient, strict=True)]
    axes[2].set_yticks(np.arange(len(rows)) + 0.5, verdicts, size=size)
    for text, row in zip(axes[2].get_yticklabels(), rows, strict=True):
        text.set_color(_STATUS_COLOURS.get(row.tracks[0].status, "#70757d"))
    key = [
        Patch(color=_AMBER, label="moved without a gradient"),
        Patch(color=_GREY, label="exactly zero"),
        Patch(color=RED, label="not finite"),
        Patch(facecolor="white", edgecolor=_HATCH, hatch="////", label="not measured"),
    ]
    figure.supxlabel(" ", fontsize=14)  # the layout makes no room for a figure's legend
    figure.legend(handles=key, loc="lower center", ncols=4, frameon=False, fontsize=9, borderaxespad=0.1)
    return figure


def _rows(tracks: list["Track"]) -> list[_Row]:
    """Fold by module, then join neighbours. A row has one status, so a stuck layer cannot hide among others."""
    if len(tracks) <= MAX_ROWS:
        return [_Row(track.name, [track]) for track in tracks]
    parts = [re.split(r"(?=[.\[])", track.name) for track in tracks]
    for depth in range(1, max(map(len, parts)) + 1):
        deeper: dict[tuple[str, str], list[Track]] = {}
        for path, track in zip(parts, tracks, strict=True):
            deeper.setdefault(("".join(path[:depth]), track.status), []).append(track)
        if depth == 1 or len(deeper) <= MAX_ROWS:
            modules = deeper
            continue
        if len(modules) < MAX_ROWS // 3:  # too coarse to show where things change
            modules = deeper
        break
    counts = Counter(status for _, status in modules)
    shares = dict(counts)
    while sum(shares.values()) > MAX_ROWS:
        shares[max(shares, key=shares.__getitem__)] -= 1
    joined: dict[tuple[str, int], dict[str, list[Track]]] = {}
    seen: Counter[str] = Counter()
    for (module, status), members in modules.items():
        joined.setdefault((status, seen[status] // math.ceil(counts[status] / shares[status])), {})[module] = members
        seen[status] += 1
    return [_row(group) for group in joined.values()]


def _row(modules: dict[str, list["Track"]]) -> _Row:
    tracks = [track for members in modules.values() for track in members]
    first, last = next(iter(modules)), next(reversed(modules))
    if len(tracks) == 1:
        return _Row(tracks[0].name, tracks)
    if first == last:
        return _Row(f"{_shared([track.name for track in tracks]) or first}* ({len(tracks)})", tracks)
    return _Row(f"{first} … {last.removeprefix(_shared([first, last]))} ({len(tracks)})", tracks)


def _shared(names: list[str]) -> str:
    prefixes = (names[0][: match.end()] for match in re.finditer(r"\.", names[0]))
    return max((prefix for prefix in prefixes if all(n.startswith(prefix) for n in names)), key=len, default="")


def _combine(tracks: list["Track"], steps: Array) -> Array:
    """For each panel and step: not finite if any is, zero only if all are, else the median of the positive ones."""
    cube = np.full((len(tracks), len(_PANELS), len(steps)), np.nan)
    for plane, track in zip(cube, tracks, strict=True):
        figures = track.figures
        plane[:, np.searchsorted(steps, figures["step"])] = [figures[name] for name in _PANELS]
    positive = cube > 0
    ranked = np.sort(np.where(positive, cube, np.nan), axis=0)
    median = np.take_along_axis(ranked, positive.sum(axis=0, keepdims=True) // 2, axis=0)[0]
    return np.select([np.isinf(cube).any(0), positive.any(0), (cube == 0).any(0)], [np.inf, median, 0], np.nan)


def _verdict(row: _Row, steps: Array, gradient: Array) -> str:
    """The step is spelt out, as an early one is too thin to see in a long run."""
    status = row.tracks[0].status
    if status == "non-finite" and np.isinf(gradient).any():
        return f"{status} by step {steps[np.isinf(gradient)][0]:,}"
    alive, dead = steps[gradient > 0], steps[gradient == 0]
    if alive.size and dead.size:
        if status in ("stuck", "decay-only", "frozen") and dead[-1] > alive[-1]:
            return f"{status} by step {dead[dead > alive[-1]][0]:,}"
        if status == "learning" and dead[-1] < alive[0]:
            return f"{status} by step {alive[0]:,}"
    return status


def _heatmap(ax: Axes, bar: Axes, steps: Array, grid: Array, aided: Array) -> None:
    edges = np.concatenate([[steps[0] - 1], (steps[1:] + steps[:-1]) / 2, [steps[-1] + 0.5]])
    lines = np.arange(len(grid) + 1)
    sized = np.isfinite(grid) & (grid > 0)
    powers = np.log10(np.where(sized, grid, 1))
    low, high = np.percentile(powers[sized], [1, 99]) if sized.any() else (-3, 0)
    scale = Normalize(min(math.floor(low), math.ceil(high) - 3), math.ceil(high))  # narrower would magnify noise
    ax.add_patch(Rectangle((0, 0), 1, 1, transform=ax.transAxes, fc="white", ec=_HATCH, hatch="////", lw=0, zorder=0))
    layers = [(sized & aided, _RAMP), (sized & ~aided, _UNAIDED), (grid == 0, ListedColormap([_GREY]))]
    meshes = [
        ax.pcolormesh(edges, lines, np.ma.array(powers, mask=~shown), cmap=colours, norm=scale, rasterized=True)
        for shown, colours in layers
    ]
    for line, broken in enumerate(np.isinf(grid)):  # outlined, so that one step among thousands shows
        bounds = edges[np.flatnonzero(np.diff(broken, prepend=False, append=False))]
        for start, end in bounds.reshape(-1, 2):
            ax.add_patch(Rectangle((start, line), end - start, 1, color=RED, linewidth=1))
    ax.hlines(lines[1:-1], edges[0], edges[-1], color="white", linewidth=1.2 if len(grid) <= 24 else 0.5)
    ax.set(xlim=(edges[0], edges[-1]), ylim=(len(grid), 0), yticks=[], frame_on=False)
    ax.tick_params(axis="y", length=0)
    ax.grid(False)
    step_axis(ax)
    ticks, labels = MaxNLocator(5, integer=True), FuncFormatter(lambda power, _: f"1e{power:.0f}" if power else "1")
    ax.figure.colorbar(meshes[0], cax=bar, orientation="horizontal", ticks=ticks, format=labels)
    bar.spines[:].set_visible(False)
    bar.tick_params(labelsize=8, length=2)
    bar.set_visible(bool(sized.any()))
