"""Which layers learn, and since when."""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from gradwhy.present.chart import Chart
from gradwhy.present.plot import loss
from gradwhy.present.plot.drawing import LITERAL, RED, Array, blank, short, step_axis

MAX_ROWS = 60
MAX_LABEL = 48
FEW_FROZEN = 4  # keep their names
_PANELS = ("gradient_norm", "update_ratio", "drift")
_GREY, _AMBER, _HATCH = "#a3a7ad", "#e8a33d", "#c9ccd1"
_RAMP = LinearSegmentedColormap.from_list("gradient", ["#d3f0c4", "#6cc5bd", "#2583bd", "#0b2466"])
_UNAIDED = LinearSegmentedColormap.from_list("no gradient", ["#f9d590", _AMBER, "#b9730c"])
_STATUS_COLOURS = {"learning": "#23864b", "stuck": RED, "non-finite": RED, "decay-only": "#b56a00"}


class Layer(NamedTuple):
    name: str
    status: str
    figures: dict[str, Array]


class _Row(NamedTuple):
    label: str
    tracks: list[Layer]


def draw(tracks: list[Layer], chart: Chart | None) -> Figure:
    """Layers by steps. Only what moves by a gradient is green or blue."""
    steps = np.unique(np.concatenate([track.figures["step"] for track in tracks] or [np.empty(0)]))
    if not steps.size:
        return loss.draw(chart) if chart else blank("no update has been recorded")
    rows = _rows(tracks)
    gradient, ratio, drift = np.stack([_combine(row.tracks, steps) for row in rows], axis=1)
    driven = np.array([[row.tracks[0].status not in ("decay-only", "derived")] for row in rows])
    driven &= (gradient > 0).any(1, keepdims=True) | np.isnan(gradient).all(1, keepdims=True)
    aided = (gradient > 0) | np.isnan(gradient) & driven  # where it was not measured, go by the rest of the row
    height = max(min(0.3 * len(rows), 3.2), 0.155 * len(rows), 0.6)
    figure, area = loss.above(chart, height + 1.6)
    axes, bars = area.subplots(2, 3, height_ratios=[height, 0.1], gridspec_kw={"wspace": 0.05})
    before, after = np.logical_or.accumulate(aided, 1), np.logical_or.accumulate(aided[:, ::-1], 1)[:, ::-1]
    masks = (aided, aided, before & (after | (ratio == 0)))  # drift adds up, so a pause in the gradient is no matter
    for ax, bar, name, grid, mask in zip(axes, bars, _PANELS, (gradient, ratio, drift), masks, strict=True):
        ax.set_title(name.replace("_", " "), fontsize=11, loc="left")
        _heatmap(ax, bar, steps, grid, mask)
    size = 9 if len(rows) <= 24 else 8
    axes[0].set_yticks(np.arange(len(rows)) + 0.5, [short(row.label, MAX_LABEL) for row in rows], size=size, **LITERAL)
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
    area.supxlabel(" ", fontsize=14)  # the layout makes no room for a figure's legend
    area.legend(handles=key, loc="lower center", ncols=4, frameon=False, fontsize=9, borderaxespad=0.1)
    return figure


def _rows(tracks: list[Layer]) -> list[_Row]:
    """What was frozen all along takes one row, which leaves the room to what trains."""
    idle = [track for track in tracks if track.status == "frozen" and not (track.figures["gradient_norm"] > 0).any()]
    if len(idle) <= FEW_FROZEN or len(idle) == len(tracks):
        return _without_prefix(_folded(tracks, MAX_ROWS))
    names = {track.name for track in idle}
    rows = _without_prefix(_folded([track for track in tracks if track.name not in names], MAX_ROWS - 1))
    return [*rows, _Row(f"{len(idle):,} frozen parameters", idle)]


def _without_prefix(rows: list[_Row]) -> list[_Row]:
    """Wrappers give every name the same long start."""
    prefix = _shared([row.label.partition("*")[0] for row in rows])
    if max(len(row.label) for row in rows) <= MAX_LABEL or prefix.count(".") < 2:
        return rows
    kept = prefix.rsplit(".", 2)[1]
    return [row._replace(label=f"…{kept}.{row.label.removeprefix(prefix)}") for row in rows]


def _folded(tracks: list[Layer], most: int) -> list[_Row]:
    """Fold by module, then join neighbours. A row has one status, so a stuck layer cannot hide among others."""
    if len(tracks) <= most:
        return [_Row(track.name, [track]) for track in tracks]
    parts = [re.split(r"(?=[.\[])", track.name) for track in tracks]
    for depth in range(1, max(map(len, parts)) + 1):
        deeper: dict[tuple[str, str], list[Layer]] = {}
        for path, track in zip(parts, tracks, strict=True):
            deeper.setdefault(("".join(path[:depth]), track.status), []).append(track)
        if depth == 1 or len(deeper) <= most:
            modules = deeper
            continue
        if len(modules) < most // 3:  # too coarse to show where things change
            modules = deeper
        break
    counts = Counter(status for _, status in modules)
    shares = dict(counts)
    while sum(shares.values()) > most:
        shares[max(shares, key=shares.__getitem__)] -= 1
    joined: dict[tuple[str, int], dict[str, list[Layer]]] = {}
    seen: Counter[str] = Counter()
    for (module, status), members in modules.items():
        joined.setdefault((status, seen[status] // math.ceil(counts[status] / shares[status])), {})[module] = members
        seen[status] += 1
    return [_row(group) for group in joined.values()]


def _row(modules: dict[str, list[Layer]]) -> _Row:
    tracks = [track for members in modules.values() for track in members]
    first, last = next(iter(modules)), next(reversed(modules))
    if len(tracks) == 1:
        return _Row(tracks[0].name, tracks)
    word = _common_word(modules)
    if first == last:
        return _Row(f"{_shared([track.name for track in tracks]) or first}*{word} ({len(tracks)})", tracks)
    return _Row(f"{first} … {last.removeprefix(_shared([first, last]))}{word and f'.*{word}'} ({len(tracks)})", tracks)


def _common_word(modules: dict[str, list[Layer]]) -> str:
    """What all of them are, as in `lora*`."""
    tails = [
        re.findall(r"[a-z]{3,}", track.name.removeprefix(module))
        for module, tracks in modules.items()
        for track in tracks
    ]
    common = [
        word for word in tails[0] if word not in ("weight", "bias", "default") and all(word in tail for tail in tails)
    ]
    return f"{common[-1]}*" if common else ""


def _shared(names: list[str]) -> str:
    prefixes = (names[0][: match.end()] for match in re.finditer(r"\.", names[0]))
    return max((prefix for prefix in prefixes if all(n.startswith(prefix) for n in names)), key=len, default="")


def _combine(tracks: list[Layer], steps: Array) -> Array:
    """For each panel and step: not finite if any is, zero only if all are, else the median of the positive ones."""
    cube = np.full((len(tracks), len(_PANELS), len(steps)), np.nan)
    for plane, track in zip(cube, tracks, strict=True):
        plane[:, np.searchsorted(steps, track.figures["step"])] = [track.figures[name] for name in _PANELS]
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
