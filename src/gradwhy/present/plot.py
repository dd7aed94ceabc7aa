"""Pictures of a history. They bypass pyplot, so the user's backend and open figures are left alone."""

import io
import math
import re
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from numpy.typing import NDArray

if TYPE_CHECKING:
    from gradwhy.history import History, Track

MAX_ROWS = 60
MAX_STEPS = 200  # copies read for one picture
MAX_READ = 200_000_000  # elements read for one picture
MAX_SAMPLE = 20_000  # elements behind a percentile
MAX_LINES = 20
_HUGE = 1e150  # matplotlib's axis arithmetic overflows near the largest float
_PANELS = ("gradient_norm", "update_ratio", "drift")
_BLUE, _GREY, _AMBER, _RED, _HATCH = "#2171b5", "#a3a7ad", "#e8a33d", "#d6174b", "#c9ccd1"
_RAMP = LinearSegmentedColormap.from_list("gradient", ["#d3f0c4", "#6cc5bd", "#2583bd", "#0b2466"])
_UNAIDED = LinearSegmentedColormap.from_list("no gradient", ["#f9d590", _AMBER, "#b9730c"])
_STATUS_COLOURS = {"learning": "#23864b", "stuck": _RED, "non-finite": _RED, "decay-only": "#b56a00"}
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

Array = NDArray[Any]


class _Picture(Figure):
    def _repr_png_(self) -> bytes:
        """IPython learns to show figures only once pyplot has drawn one."""
        return png(self, 100)


class _Row(NamedTuple):
    label: str
    tracks: list["Track"]


def png(figure: Figure, dpi: int) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def overview(history: "History") -> Figure:
    """Layers by steps. Only what moves by a gradient is green or blue."""
    tracks = list(history.values())
    steps = np.unique(np.concatenate([track.figures["step"] for track in tracks] or [np.empty(0)]))
    if not steps.size:
        figure = _Picture(figsize=(6, 0.8))
        figure.text(0.5, 0.5, "no update has been recorded", ha="center", va="center")
        return figure
    rows = _rows(tracks)
    gradient, ratio, drift = np.stack([_combine(row.tracks, steps) for row in rows], axis=1)
    driven = np.array([[row.tracks[0].status not in ("decay-only", "derived")] for row in rows])
    driven &= (gradient > 0).any(1, keepdims=True) | np.isnan(gradient).all(1, keepdims=True)
    aided = (gradient > 0) | np.isnan(gradient) & driven  # where it was not measured, go by the rest of the row
    height = max(min(0.3 * len(rows), 3.2), 0.155 * len(rows), 0.6)
    figure = _Picture(figsize=(12, height + 1.6), layout="constrained")
    axes, bars = figure.subplots(2, 3, height_ratios=[height, 0.1], gridspec_kw={"wspace": 0.05})
    before, after = np.logical_or.accumulate(aided, 1), np.logical_or.accumulate(aided[:, ::-1], 1)[:, ::-1]
    masks = (aided, aided, before & (after | (ratio == 0)))  # drift adds up, so a pause in the gradient is no matter
    for ax, bar, name, grid, mask in zip(axes, bars, _PANELS, (gradient, ratio, drift), masks, strict=True):
        ax.set_title(name.replace("_", " "), fontsize=11, loc="left")
        _heatmap(ax, bar, steps, grid, mask)
    size = 9 if len(rows) <= 24 else 8
    axes[0].set_yticks(np.arange(len(rows)) + 0.5, [_short(row.label, 44) for row in rows], size=size, **_LITERAL)
    axes[2].yaxis.tick_right()
    verdicts = [_verdict(row, steps, norms) for row, norms in zip(rows, gradient, strict=True)]
    axes[2].set_yticks(np.arange(len(rows)) + 0.5, verdicts, size=size)
    for text, row in zip(axes[2].get_yticklabels(), rows, strict=True):
        text.set_color(_STATUS_COLOURS.get(row.tracks[0].status, "#70757d"))
    key = [
        Patch(color=_AMBER, label="moved without a gradient"),
        Patch(color=_GREY, label="exactly zero"),
        Patch(color=_RED, label="not finite"),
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
            ax.add_patch(Rectangle((start, line), end - start, 1, color=_RED, linewidth=1))
    ax.hlines(lines[1:-1], edges[0], edges[-1], color="white", linewidth=1.2 if len(grid) <= 24 else 0.5)
    ax.set(xlim=(edges[0], edges[-1]), ylim=(len(grid), 0), yticks=[], frame_on=False)
    ax.tick_params(axis="y", length=0)
    ax.grid(False)
    _step_axis(ax)
    ticks, labels = MaxNLocator(5, integer=True), FuncFormatter(lambda power, _: f"1e{power:.0f}" if power else "1")
    ax.figure.colorbar(meshes[0], cax=bar, orientation="horizontal", ticks=ticks, format=labels)
    bar.spines[:].set_visible(False)
    bar.tick_params(labelsize=8, length=2)
    bar.set_visible(bool(sized.any()))


def track(track: "Track") -> Figure:
    """The values and their distribution if copies were kept, above the figures."""
    figures = track.figures
    steps = figures.pop("step")
    figure = _Picture(figsize=(12, 5.6 if track.kept else 2.6), layout="constrained")
    remark = "; update size and drift are estimated from a sample" if track.estimated else ""
    title = f"{_short(track.name, 70)}  {tuple(track.shape)}  {track.status}{remark}"
    figure.suptitle(title, x=0.005, ha="left", fontsize=12, **_LITERAL)
    grid = figure.add_gridspec(2, 1, height_ratios=[1.8, 1]) if track.kept else figure.add_gridspec(1, 1)
    if track.kept:
        top = grid[0].subgridspec(1, 2)
        _values(track, figure.add_subplot(top[0]), figure.add_subplot(top[1]))
    cells = grid[-1].subgridspec(1, len(figures))
    for index, (name, series) in enumerate(figures.items()):
        _series(figure.add_subplot(cells[index]), name.replace("_", " "), steps, series)
    for ax in figure.axes:
        _step_axis(ax)
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def _values(track: "Track", lines: Axes, bands: Axes) -> None:
    size = math.prod(track.shape)
    steps = track.steps[_spread(len(track.steps), min(max(MAX_READ // max(size, 1), 8), MAX_STEPS))]
    chosen = _pick(size, MAX_LINES)
    elements, levels = np.full((len(steps), len(chosen)), np.nan), np.full((len(steps), 7), np.nan)
    broken, is_complex = np.zeros(len(steps), bool), False
    for index, value in enumerate(track._values_at(steps.tolist())):
        is_complex = np.iscomplexobj(value)
        flat = (np.abs(value) if is_complex else value).reshape(-1)
        present = chosen < flat.size  # a table may have grown
        elements[index, present] = flat[chosen[present]]
        finite = np.isfinite(flat)
        if not finite.all():
            broken[index], flat = True, flat[finite]
        if flat.size:
            sample = flat[_pick(flat.size, MAX_SAMPLE)].astype(np.float64).clip(-_HUGE, _HUGE)
            levels[index] = [flat.min(), *np.percentile(sample, [5, 25, 50, 75, 95]), flat.max()]
    elements, levels = np.where(np.isinf(elements), np.nan, elements).clip(-_HUGE, _HUGE), levels.clip(-_HUGE, _HUGE)
    marker = "." if len(steps) <= 30 else ""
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
        _rug(ax, steps[broken], 0.97, _RED, "not finite")


def _series(ax: Axes, title: str, steps: Array, series: Array) -> None:
    sized = np.isfinite(series) & (series != 0)
    shown = np.where(sized, series, np.nan).clip(-_HUGE, _HUGE)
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
    _rug(ax, steps[np.isinf(series)], 0.97, _RED, "not finite")


def _rug(ax: Axes, steps: Array, height: float, colour: str, label: str) -> None:
    """Marks along an edge, for what has no place on the scale."""
    if steps.size:
        ax.plot(steps, np.full(len(steps), height), "|", color=colour, transform=ax.get_xaxis_transform())
        inward = 0.07 if height < 0.5 else -0.07
        x, side = (0.02, "left") if steps.mean() < ax.dataLim.intervalx.mean() else (0.98, "right")
        ax.text(x, height + inward, label, transform=ax.transAxes, ha=side, va="center", color=colour, size=8)


def _step_axis(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{round(step):,}"))
    ax.tick_params(axis="both" if ax.get_frame_on() else "x", labelsize=8)
    ax.set_xlabel("step", fontsize=8, labelpad=1)


def _spread(count: int, limit: int) -> Array:
    return np.linspace(0, count - 1, min(count, limit)).round().astype(np.int64)


def _pick(count: int, limit: int) -> Array:
    """At random, as a stride could follow one column; the same elements on every step."""
    return np.arange(count) if count <= limit else np.random.default_rng(0).choice(count, limit, replace=False)


def _short(name: str, limit: int) -> str:
    name = "".join(character if character.isprintable() else "?" for character in name)
    return name if len(name) <= limit else f"{name[: limit // 4]}…{name[limit // 4 + 1 - limit :]}"
