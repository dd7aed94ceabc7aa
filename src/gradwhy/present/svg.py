"""The chart of the loss, in the page's coordinates: percentages, so that it stretches and its text does not."""

import itertools
import math
from typing import NamedTuple

from gradwhy.present.chart import Curve, Scale


class Shape(NamedTuple):
    path: str
    dots: list[tuple[float, float]]


def across(steps: Scale, step: float) -> float:
    return round(100 * steps.place(step), 2)


def down(scale: Scale, value: float) -> float:
    return round(100 * (1 - scale.place(value)), 2)


def shape(curve: Curve, steps: Scale, scale: Scale) -> Shape:
    """A line for each stretch of finite values. A value on its own needs a dot to be seen."""
    stretches = [
        [(across(steps, step), down(scale, value)) for step, value in points]
        for gap, points in itertools.groupby(zip(curve.steps, curve.values, strict=True), lambda p: math.isnan(p[1]))
        if not gap
    ]
    path = " ".join("M" + " ".join(f"{x:g},{y:g}" for x, y in points) for points in stretches)
    dots = [point for points in stretches if curve.shows_every_point or len(points) == 1 for point in points]
    return Shape(path, dots)
