"""An explanation as tables, which the terminal and the HTML page both draw."""

import itertools
from typing import NamedTuple

from gradwhy.evidence import BackwardPart, Explanation, Holder, Part, SharedUse, Site, TermPart
from gradwhy.present import paths, text
from gradwhy.text import words
from gradwhy.text.fold import fold

DROWNED = 0.01  # of the largest term's norm
OPPOSING = -0.1  # cosine
MAX_SHARED = 6
MAX_TERMS_BY_MODULE = 6
_FIGURES = ["norm", "share", "cosine"]


class Row(NamedTuple):
    label: str
    place: str
    figures: list[str]
    remark: str = ""
    inner: bool = False


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[Row]
    notes: list[str]


def tables(explanation: Explanation) -> list[Table]:
    found = [_passes(explanation.backwards)] if len(explanation.backwards) > 1 else []
    firsts: dict[object, BackwardPart] = {}
    for part in explanation.backwards:  # the batches of an accumulation are alike
        modules = tuple(module.name for term in part.terms[:1] for module in term.modules)
        if part.terms or all(known.site != part.site for known in firsts.values()):
            firsts.setdefault((part.site, modules), part)
    for part in firsts.values():
        found += [_terms(part)] if part.terms else []
        found += [_uses(shared, first=not index) for index, shared in enumerate(part.shared[:MAX_SHARED])]
        if len(part.shared) > MAX_SHARED:
            found[-1].notes.append(f"{len(part.shared) - MAX_SHARED} more groups of shared parameters are left out")
    return found + ([memory("memory held for backward", explanation.memory)] if explanation.memory else [])


def _place(site: Site | None) -> str:
    return paths.line(site).rpartition("/")[2] if site else ""


def _figures(part: Part) -> list[str]:
    share = ""
    if part.share is not None:
        share = f"{round(part.share, 2) + 0.0:.0%}" if abs(part.share) < 99 else f"{part.share:.0e}"
    return [f"{part.norm:.1e}" if part.norm else "0", share, "" if part.cosine is None else f"{part.cosine:.2f}"]


def remark(part: Part, largest: float) -> str:
    if not part.norm:
        return "inert"
    if part.norm < DROWNED * largest:
        return "drowned"
    return "opposes" if part.cosine is not None and part.cosine < OPPOSING else ""


def _label(term: TermPart) -> str:
    return term.whole.name if term.count == 1 else f"{term.count:,} x {term.whole.name}"


def _terms(backward: BackwardPart) -> Table:
    terms, rows, notes = backward.terms, [], []
    largest = max(term.whole.norm for term in terms)
    for term in terms:
        rows.append(Row(_label(term), _place(term.site), _figures(term.whole), remark(term.whole, largest)))
        for index, module in enumerate(term.modules if len(terms) <= MAX_TERMS_BY_MODULE else []):
            if module.norm and len(term.modules) > 1:
                rivals = max(other.modules[index].norm for other in terms)
                rows.append(Row(module.name, "", _figures(module), remark(module, rivals), inner=True))
        if not term.has_graph:
            notes.append(f"`{term.whole.name}` has no graph: it changes the printed loss, and no gradient")
        elif term.reduction:
            notes.append(f"`{term.whole.name}` is {term.reduction}")
    return Table(f"gradient by term, at {_place(backward.site)}", _FIGURES, rows, list(dict.fromkeys(notes)))


def _uses(shared: SharedUse, first: bool) -> Table:
    rows = [Row(_label(use), _place(use.site), _figures(use.whole)) for use in shared.uses]
    count = sum(use.count for use in shared.uses)
    notes = [f"the gradients of these {count:,} uses are summed, not averaged or overwritten"] if first else []
    if shared.cancelling:
        notes.append(f"large shares cancel to almost nothing for {fold(shared.cancelling, shared.parameters)}")
    return Table(f"gradient by use of {words.first_few(shared.parameters, 2)}", _FIGURES, rows, notes)


def _passes(backwards: list[BackwardPart]) -> Table:
    rows = []
    for (site, fate), run in itertools.groupby(backwards, lambda part: (part.site, part.fate)):
        parts = list(run)
        for group in [parts] if len(parts) > 4 else [[part] for part in parts]:
            norms = [part.norm for part in group if part.norm is not None]
            label = (f"{len(group):,} x " if len(group) > 1 else "") + (site.text if site else "backward")
            norm = f"{sum(norms) / len(norms):.1e}" if norms else ""
            rows.append(Row(label, _place(site), [norm], "added" if fate == "used" else fate))
    lost = any("lost" in part.fate for part in backwards)
    notes = ["a gradient that is lost was cleared or overwritten before any step used it"] if lost else []
    return Table(words.count(len(backwards), "backward pass", "es"), ["norm"], rows, notes)


def memory(title: str, holders: list[Holder]) -> Table:
    rows = []
    for holder in holders:
        label = holder.site.text if holder.site else "other lines"
        rows.append(Row(label, _place(holder.site), [_size(holder.size), f"{holder.tensors:,}"]))
    return Table(f"{title}: {_size(sum(holder.size for holder in holders))}", ["size", "tensors"], rows, [])


def exhausted(holders: list[Holder]) -> Table:
    table = memory("memory ran out; this much was held for backward", holders)
    table.notes.append("use smaller batches, with a backward after each; keep only `loss.item()` for logging")
    return table


def _size(size: float) -> str:
    unit = min((len(str(int(size))) - 1) // 3, 4)
    return f"{size / 1000**unit:.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def lines(explanation: Explanation) -> list[str]:
    found = [line for table in tables(explanation) for line in (*draw(table), "")]
    notes = [line for note in explanation.notes for line in text.wrap(note, "note: ", "  ")]
    return found + notes if notes else found[:-1]


def draw(table: Table) -> list[str]:
    figures = 8 * len(table.columns)
    remarks = max((len(row.remark) + 2 for row in table.rows if row.remark), default=0)
    places = min(max(text.columns(row.place) for row in table.rows), 20)
    room = min(text.WIDTH - 4 - places - figures - remarks, max(text.columns(row.label) + 2 for row in table.rows))
    found = text.wrap(table.title, "", "  ")
    found.append(" " * (4 + room + places) + "".join(f"{column:>8}" for column in table.columns))
    for row in table.rows:
        label = text.fit(("  " if row.inner else "") + row.label, room)
        cells = "".join(f"{figure:>8}" for figure in row.figures)
        found.append(f"  {label}  {text.fit(row.place[-places:], places)}{cells}  {row.remark}".rstrip())
    return found + [line for note in table.notes for line in text.wrap(note, "  = ", "    ")]
