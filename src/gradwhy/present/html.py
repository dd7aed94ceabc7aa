"""The report as HTML: a page that needs nothing else, or a fragment for a notebook."""

import base64
import hashlib
import math
import warnings
from collections import Counter
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup, escape

from gradwhy.findings import WORST_FIRST, Report, RunComparison
from gradwhy.present import about, chart, explanation, paths, phrases, run_diff, svg, terminal
from gradwhy.present.history import History, Track
from gradwhy.store.buffer import FIGURES
from gradwhy.text import words
from gradwhy.text.fold import fold

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_TRACKS = 4
_DPI = 130


class _Cell(NamedTuple):
    text: str
    key: str  # a number for the script to sort by; empty goes last


def page(report: Report, history: History | None) -> str:
    style, script = _asset("report.css") + _asset("page.css"), _asset("page.js")
    return _render(
        "page.html",
        report,
        style=Markup(style),
        script=Markup(script),
        style_hash=_digest(style),
        script_hash=_digest(script),
        history_notes=[note for note in history.notes if note not in report.notes] if history else [],
        columns=[name.replace("_", " ") for name in FIGURES] if history else [],
        cells={name: _last_figures(track) for name, track in history.items()} if history else {},
        blank=_cell(math.nan),
        rank=WORST_FIRST.index,
        size=math.prod,
        chart=chart.of(report),
        about=about.lines(report),
        trials={each.name: chart.of_trials(each.trials) for each in report.experiments or () if each.trials},
        outcomes=phrases.OUTCOMES,
        experiments_title=phrases.experiments(report).capitalize(),
        patch_title=phrases.patch(report).capitalize(),
        proofs=phrases.proofs(report),
        svg=svg,
        **_plots(history),
    )


def comparison(found: RunComparison) -> str:
    style = _asset("report.css") + _asset("page.css")
    return _fill(
        "comparison.html",
        comparison=found,
        style=Markup(style),
        style_hash=_digest(style),
        headline=run_diff.headline(found),
        place=run_diff.place,
        sides=[
            (name, phrases.verdict(report), phrases.outcome(report), about.lines(report))
            for name, report in run_diff.sides(found)
        ],
        chart=chart.of_pair(found),
        svg=svg,
    )


def fragment(report: Report, alone: bool = False) -> str:
    """`alone` leaves out the verdict, for a report that holds only an explanation."""
    return _render("fragment.html", report, style=Markup(_asset("report.css")), alone=alone)


def _tables(report: Report) -> list[explanation.Table]:
    found = explanation.tables(report.explanation) if report.explanation else []
    return found + ([explanation.exhausted(report.out_of_memory)] if report.out_of_memory else [])


def _render(template: str, report: Report, **context: Any) -> str:
    everyone = [parameter.name for parameter in report.parameters]
    statuses = Counter(parameter.status for parameter in report.parameters)
    return _fill(
        template,
        report=report,
        statuses=dict(sorted(statuses.items(), key=lambda item: WORST_FIRST.index(item[0]))),
        tally=phrases.outcome(report),
        tallied=phrases.TALLIED,
        crash=phrases.crash(report),
        headline=phrases.verdict(report),
        levels=[finding.level for finding in report.findings if finding.level != "note"],
        folded=lambda names: fold(names, everyone),
        duration=partial(phrases.duration, report),
        offer=partial(phrases.offer, report),
        tables=_tables(report),
        max_open=terminal.MAX_FINDINGS,
        **context,
    )


def _fill(template: str, **context: Any) -> str:
    text = _environment().get_template(template).render(context)
    return text.encode(errors="replace").decode()  # a file's name may hold bytes that are not UTF-8


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gradwhy.present"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(prose=_prose, counted=words.count, shorter=paths.shorter)
    return environment


def _asset(name: str) -> str:
    return _environment().get_template(name).render()


def _digest(text: str) -> Markup:
    return Markup("sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode())


def _prose(text: str) -> Markup:
    """Messages put code in backticks."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return escape(text)
    return Markup().join(Markup("<code>{}</code>").format(part) if i % 2 else part for i, part in enumerate(parts))


def _last_figures(track: Track) -> list[_Cell]:
    """Each as it was last measured: the step that ends a run may have its drift alone."""
    measured = {name: series[~np.isnan(series)] for name, series in track.figures.items()}
    return [_cell(measured[name][-1] if measured[name].size else math.nan, _mark(track, name)) for name in FIGURES]


def _mark(track: Track, figure: str) -> str:
    return "≈" if track.estimated and figure in ("update_size", "update_ratio", "drift") else ""


def _cell(value: float, mark: str = "") -> _Cell:
    if math.isnan(value):
        return _Cell("\N{EN DASH}", "")
    if math.isinf(value):
        return _Cell("not finite", "Infinity")
    return _Cell(f"{mark}{value:.2e}" if value else "0", f"{value:.6g}")


def _plots(history: History | None) -> dict[str, Any]:
    if not history:
        return {"overview": None, "tracks": {}, "kept": 0}
    from gradwhy.present.plot.drawing import png

    def address(figure: "Figure") -> str:
        return "data:image/png;base64," + base64.b64encode(png(figure, _DPI)).decode()

    kept = [track for track in history.values() if track.kept]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table has the name in full
        tracks = {track.name: address(track.plot(loss=False)) for track in _choose(kept)}
        return {"overview": address(history.plot(loss=False)), "tracks": tracks, "kept": len(kept)}


def _choose(kept: list[Track]) -> list[Track]:
    """One of each status, worst first, before a second of any; weight matrices before biases."""
    seen: Counter[str] = Counter()
    order = {}
    for track in sorted(kept, key=lambda track: len(track.shape) < 2):
        order[track.name] = (seen[track.status], WORST_FIRST.index(track.status))
        seen[track.status] += 1
    return sorted(kept, key=lambda track: order[track.name])[:MAX_TRACKS]
