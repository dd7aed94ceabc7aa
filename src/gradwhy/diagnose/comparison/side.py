"""One of the two runs that are compared."""

import math

from gradwhy.diagnose.context import Context
from gradwhy.diagnose.experiments.study import leader
from gradwhy.evidence import Evidence
from gradwhy.findings import Report


class Side:
    def __init__(self, processes: list[Evidence], report: Report) -> None:
        self.evidence, self.report = Context(leader(processes)).evidence, report
        self.loss = report.losses[0] if report.losses else None


def ratio(one: float, other: float) -> float:
    """The larger over the smaller."""
    low, high = sorted((abs(one), abs(other)))
    return high / low if low else math.inf if high else 1.0


def weight_by_ratio(one: float, other: float, least: float, most: float) -> float:
    """`most` from a factor of ten on."""
    return least + (most - least) * min(math.log10(ratio(one, other)), 1.0)


def was(new: object, old: object) -> str:
    return f"{new}, and was {old}"
