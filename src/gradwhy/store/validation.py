"""Evidence from a file that the user names: its types are sound once it is decoded, but its values may be anything."""

import math
from collections.abc import Callable, Sized
from itertools import pairwise
from typing import Any

import msgspec

from gradwhy.evidence import Evidence, Explanation
from gradwhy.evidence.losses import MAX_POINTS, Objective, Series
from gradwhy.text import masking

MAX_TEXT = 1000  # characters; fitting a line to the screen takes time in the square of its length
MAX_DEPTH = 32
MAX_RANKS = 1 << 20
MAX_COUNT = 1 << 50
MAX_RECORDS = 128  # curves, or parts of one; the rules compare each curve with every other
_QUOTATIONS = ("source", "text", "name", "notes", "failures")  # the fields that may hold a credential


def validated(evidence: Evidence, mask: bool) -> Evidence:
    """With its long texts cut short. Raises ValueError for what no run records and no report could be made of."""
    evidence = msgspec.convert(_clipped(msgspec.to_builtins(evidence), 0, masking.text if mask else str), Evidence)
    if evidence.ranks > MAX_RANKS:
        raise ValueError(f"it claims {evidence.ranks:,} ranks")
    for parameter in evidence.parameters.values():
        _check_shape(parameter.shape, "a parameter")
    _check_number(evidence.inputs or [], "inputs")
    for given in evidence.inputs or ():
        _check_shape(given.shape, "an input")
    if evidence.setup and not 0 <= evidence.setup.began < 1e11:
        raise ValueError("it began at an impossible time")
    _check_losses(evidence)
    if evidence.explanation is not None:
        _check_tables(evidence.explanation)
    return evidence


def _clipped(value: Any, depth: int, quote: Callable[[str], str], field: object = None) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("its records are nested too deeply")
    if isinstance(value, dict):
        return {key: _clipped(item, depth + 1, quote, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_clipped(item, depth + 1, quote, field) for item in value]
    if isinstance(value, str):
        return quote(value[:MAX_TEXT]) if field in _QUOTATIONS else value[:MAX_TEXT]
    return value


def _check_shape(shape: tuple[int, ...], owner: str) -> None:
    if len(shape) > 64 or min(shape, default=0) < 0 or math.prod(shape) >= 1 << 63:
        raise ValueError(f"{owner} has an impossible shape")


def _check_counts(*counts: int) -> None:
    if min(counts, default=0) < 0 or max(counts, default=0) > MAX_COUNT:
        raise ValueError("a record of its loss has an impossible count or step")


def _check_number(records: Sized, noun: str, limit: int = MAX_RECORDS) -> None:
    if len(records) > limit:
        raise ValueError(f"it has {len(records):,} {noun}")


def _check_losses(evidence: Evidence) -> None:
    """The values of a loss are left alone: a real one may be negative, huge or not finite."""
    curves, validations, objectives = evidence.curves or [], evidence.validations or [], evidence.objectives or {}
    _check_number(curves, "loss curves")
    _check_number(validations, "validation losses")
    _check_number(objectives, "records of what a loss is made of")
    for curve in curves:
        _check_counts(curve.passes, curve.steps, curve.began, curve.ended, curve.uphill.samples, curve.uphill.hits)
        _check_series(curve.series)
    for validation in validations:
        _check_series(validation.series)
    for objective in objectives.values():
        _check_objective(objective)


def _check_series(series: Series) -> None:
    points = series.points
    _check_number(points, "points on one loss curve", 2 * MAX_POINTS)
    _check_counts(series.width - 1, series.first_step, *(n for point in points for n in (point.step, point.count)))
    if any(before.step >= after.step for before, after in pairwise(points)):
        raise ValueError("the steps of a loss curve are out of order")


def _check_objective(objective: Objective) -> None:
    _check_number(objective.criteria, "terms in one loss")
    _check_number(objective.broadcasts, "broadcasts in one loss")
    _check_counts(objective.traces)
    for criterion in objective.criteria:
        _check_number(criterion.scores, "scores of one loss function")
        _check_counts(criterion.batches, criterion.samples, criterion.empty, *criterion.traits.values())
        _check_counts(*(score.step for score in criterion.scores))
        _check_shape(criterion.shape, "a prediction")
    for broadcast in objective.broadcasts:
        _check_counts(broadcast.seen, broadcast.relapse.since_step if broadcast.relapse else 0)
        for shape in (*broadcast.shapes, broadcast.result):
            _check_shape(shape, "a broadcast")
        if not {*broadcast.operands} <= {0, 1}:
            raise ValueError("a broadcast is of operands that no op has")


def _check_tables(explanation: Explanation) -> None:
    for backward in explanation.backwards:
        widths = {len(term.modules) for term in backward.terms}
        if (len(widths) > 1 and max(widths) > 1) or not all(shared.uses for shared in backward.shared):
            raise ValueError("a table of its explanation has rows missing")
