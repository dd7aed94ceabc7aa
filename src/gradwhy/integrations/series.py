"""Parameters' figures, summed up by module into a few series for a logger."""

import math
from collections import defaultdict

from gradwhy.observe.explain.tables import modules_of

MAX_GROUPS = 16

Row = dict[str, float]


class Series:
    def __init__(self) -> None:
        self._step = -1
        self._groups: dict[str, str] = {}

    def advance(self, step: int, rows: dict[str, Row]) -> dict[str, float]:
        if step <= self._step:
            return {}
        self._step = step
        if not rows.keys() <= self._groups.keys():  # otherwise a series keeps its meaning
            self._groups = _groups(list(self._groups | rows))
        members: defaultdict[str, list[Row]] = defaultdict(list)
        for name, row in rows.items():
            members[self._groups[name]].append(row)
        return {
            f"gradwhy/{figure}/{group}": value
            for group, together in members.items()
            for figure, value in _summary(together).items()
            if not math.isnan(value)
        }


def _groups(names: list[str]) -> dict[str, str]:
    """A wide model has too many modules even at the top, so neighbours share a series."""
    modules = modules_of(names)
    distinct = list(dict.fromkeys(modules.values()))
    size = math.ceil(len(distinct) / MAX_GROUPS)
    runs = [distinct[start : start + size] for start in range(0, len(distinct), size)]
    labels = {module: module if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs for module in run}
    return {name: labels[module] for name, module in modules.items()}


def _summary(rows: list[Row]) -> Row:
    def norm(figure: str) -> float:
        measured = [row[figure] for row in rows if not math.isnan(row[figure])]
        return math.hypot(*measured) if measured else math.nan

    # A weight's norm is not recorded, but follows from the size and the ratio of an update.
    weights = math.hypot(*(row["update_size"] / row["update_ratio"] for row in rows if row["update_ratio"] > 0))
    update = norm("update_size")
    ratio = update if update in (0, math.inf) else update / weights if weights else math.nan
    return {"gradient_norm": norm("gradient_norm"), "update_ratio": ratio, "drift": norm("drift")}
