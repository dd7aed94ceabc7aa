"""A comparison of two checkpoints for the terminal, in 80 columns and one screen."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import TextIO

from gradwhy.checkpoints.compare import Comparison, Row
from gradwhy.checkpoints.measure import Change
from gradwhy.present.text import WIDTH, columns, fit, paint, wrap
from gradwhy.text import words
from gradwhy.text.fold import fold, ranges
from gradwhy.text.words import printable

MAX_ROWS = 14
MAX_DETAILS = 3
LARGE = 64 << 20  # bytes; anything less is over before a bar could be read
_LABEL = 12
_NUMBERS = "{:>10}{:>10}{:>9}"


@contextlib.contextmanager
def progress_bar(stream: TextIO) -> Iterator[Callable[[int, int], None]]:
    shown = None
    wanted = stream.isatty()

    def show(done: int, total: int) -> None:
        nonlocal shown
        if wanted and total >= LARGE and (percent := 100 * done // total) != shown:
            shown = percent
            stream.write(f"\rcomparing [{'#' * (percent * 2 // 5):<40}] {percent:3}% of {total / 1e6:,.0f} MB")
            stream.flush()

    try:
        yield show
    finally:
        if shown is not None:
            stream.write(f"\r{'':{WIDTH - 1}}\r")
            stream.flush()


def render(comparison: Comparison, *, colour: bool = False) -> str:
    page = _Page(comparison.rows, colour)
    for label, source in (("old", comparison.old), ("new", comparison.new)):
        root = f", weights under `{source.root}`" if source.root else ""
        page.paragraph(label, "bold", f"{source.path} ({source.format}{root})")
    page.lines.append("")
    page.table([row for row in comparison.rows if row.status == "changed" and not row.statistic])
    page.lists()
    page.training_state(comparison.training_state)
    page.lines += [""] if page.lines[-1] else []
    headline, style = _headline(comparison)
    page.lines += [page.paint(line, style) for line in wrap(f"gradwhy: {headline}", "", "  ")]
    for note in comparison.notes:
        page.lines += wrap(printable(note), "  - ", "    ")
    return "\n".join(page.lines) + "\n"


def _headline(comparison: Comparison) -> tuple[str, str]:
    rows = comparison.rows
    weights = [row for row in rows if row.change and not row.statistic]
    changed = sum(row.status == "changed" for row in weights)
    tally = f"{changed:,} of {words.count(len(weights), 'weight')} changed"
    headline = tally if weights else "no weight could be compared"
    if comparison.verdict == "identical":
        what = "the model's " if comparison.training_state else ""
        headline = f"nothing changed in {what}{words.count(len(rows), 'tensor')}"
    elif comparison.verdict == "only-statistics-changed":
        headline = f"only running statistics moved; {headline}"
    counts: Counter[str] = Counter(row.status for row in rows)
    counts["unread"] += sum(row.status == "unread" for row in comparison.state_rows)
    counts["retyped"] = sum(row.retyped for row in rows)
    counts["non-finite"] = sum(bool(row.new and row.new.non_finite) for row in rows)
    for kind in ("added", "removed", "reshaped", "retyped", "unread", "non-finite"):
        headline += f"; {counts[kind]:,} {kind}" if counts[kind] else ""
    if any(row.status not in ("unchanged", "unread") or row.retyped for row in comparison.state_rows):
        headline += "; the training state differs"
    return headline, "error" if counts["non-finite"] else "good" if changed else "warning"


def _outcome(rows: list[Row]) -> str:
    statuses = {"changed" if row.retyped else row.status for row in rows}
    if "unread" in statuses:
        return "unread"
    alike = {"unchanged": "unchanged", "added": "only in new", "removed": "only in old"}
    return alike.get(statuses.pop(), "changed") if len(statuses) == 1 else "changed"


def _non_finite(row: Row) -> str:
    before, after = (side.non_finite if side else 0 for side in (row.old, row.new))
    if not before and not after:
        return ""
    return f"{words.count(after, 'value')} NaN or infinite" + (f" ({before:,} before)" if before else "")


def _reshaped(row: Row) -> str:
    return f"{list(row.old.shape)} -> {list(row.new.shape)}" if row.old and row.new and not row.change else ""


def _retyped(row: Row) -> str:
    return f"{row.old.dtype} -> {row.new.dtype}" if row.old and row.new and row.retyped else ""


def _groups(rows: list[Row]) -> list[list[Row]]:
    """The finest grouping that fits: each tensor, the same tensor of numbered blocks, then ever larger modules."""
    if len(rows) <= MAX_ROWS:
        return [[row] for row in rows]
    patterns = [["#" if part.isdecimal() else part for part in row.name.split(".")] for row in rows]
    groups: dict[tuple[str, ...], list[Row]] = {}
    for depth in range(min(max(map(len, patterns)), 12), 0, -1):
        groups = defaultdict(list)
        for row, pattern in zip(rows, patterns, strict=True):
            groups[tuple(pattern[:depth])].append(row)
        if len(groups) <= MAX_ROWS:
            break
    return list(groups.values())


def _label(group: list[Row]) -> str:
    """`layers.{6-11}.mlp.* (24)`"""
    if len(group) == 1:
        return group[0].name
    parts = []
    for column in map(set, zip(*(row.name.split(".") for row in group), strict=False)):
        if len(column) > 1 and not all(part.isdecimal() for part in column):
            parts.append("*")
            break
        parts.append(column.pop() if len(column) == 1 else ranges(list(column)))
    return f"{'.'.join(parts)} ({len(group):,})"


def _total(group: list[Row]) -> Change:
    total = Change()
    for row in group:
        total.add(row.change or Change())
    return total


def _numbers(change: Change) -> str:
    relative = "from 0" if change.norm and not change.old_norm else f"{change.relative:.3g}"
    percent = 100 * change.share
    share = "<0.1%" if percent < 0.1 else ">99.9%" if 99.9 < percent < 100 else f"{percent:.3g}%"
    # With no norm, what changed is not finite.
    return _NUMBERS.format(*((f"{change.largest:.3g}", relative) if change.norm else "--"), share)


class _Page:
    def __init__(self, rows: list[Row], colour: bool) -> None:
        self.lines: list[str] = []
        self._rows = rows
        self._everyone = [row.name for row in rows]
        self._weights = [row.name for row in rows if not row.statistic]
        self.paint = partial(paint, colour=colour)

    def paragraph(self, label: str, style: str, text: str) -> None:
        first, *rest = wrap(printable(text), " " * _LABEL, " " * _LABEL) or [""]
        self.lines += [self.paint(label, style) + first[len(label) :], *rest]

    def table(self, rows: list[Row]) -> None:
        if not rows:
            return
        entries = [(_label(group), _total(group), len(group)) for group in _groups(rows)]
        if len(entries) > MAX_ROWS:
            entries.sort(key=lambda entry: -entry[1].relative)
        heading = _NUMBERS.format("max abs", "relative", "elements")
        longest = max(columns(label) for label, _, _ in entries[:MAX_ROWS])
        room = min(max(longest, 20), WIDTH - 2 - len(heading))
        self.lines.append(self.paint(f"{'changed':{room + 2}}{heading}", "bold"))
        self.lines += [f"  {fit(label, room)}{_numbers(total)}" for label, total, _ in entries[:MAX_ROWS]]
        if rest := sum(count for _, _, count in entries[MAX_ROWS:]):
            self.lines.append(f"  and {rest:,} more that changed less; --json has them all")
        self.lines.append("")

    def lists(self) -> None:
        for status, remark in (("unchanged", ""), ("rounded", ": no more than the change of type explains")):
            if names := [row.name for row in self._rows if row.status == status and not row.statistic]:
                self.paragraph(status, "warning", self._fold(names, self._weights) + remark)
        if statistics := [row for row in self._rows if row.statistic and row.change]:
            moved = [row.name for row in statistics if row.status == "changed"]
            text = f"{len(moved):,} of {words.count(len(statistics), 'running statistic')} moved"
            where = f": {self._fold(moved, [row.name for row in statistics])}" if moved else ""
            self.paragraph("statistics", "note", text + where)
        for status in ("added", "removed"):
            if names := [row.name for row in self._rows if row.status == status]:
                self.paragraph(status, "note", self._fold(names, self._everyone))
        self._details("reshaped", "note", _reshaped)
        self._details("retyped", "note", _retyped)
        self._details("unread", "warning", lambda row: row.reason or "")
        self._details("non-finite", "error", _non_finite)

    def training_state(self, state: dict[str, list[Row]]) -> None:
        label = "not weights"
        for outcome in ("changed", "only in old", "only in new", "unread", "unchanged"):
            if shown := [key for key, rows in state.items() if _outcome(rows) == outcome]:
                self.paragraph(label, "note", f"{outcome}: {words.first_few(shown, MAX_ROWS)}")
                label = ""

    def _details(self, label: str, style: str, describe: Callable[[Row], str]) -> None:
        alike = defaultdict(list)
        for row in self._rows:
            if detail := describe(row):
                alike[detail].append(row.name)
        groups = list(alike.items())
        texts = [f"{self._fold(names, self._everyone)}: {detail}" for detail, names in groups[:MAX_DETAILS]]
        if rest := [name for _, names in groups[MAX_DETAILS:] for name in names]:
            texts.append(f"also {self._fold(rest, self._everyone)}")
        for index, text in enumerate(texts):
            self.paragraph("" if index else label, style, text)

    def _fold(self, names: list[str], everyone: list[str]) -> str:
        if len(names) == len(everyone) > MAX_DETAILS:
            return f"all {len(names):,}"
        return fold(names, everyone)
