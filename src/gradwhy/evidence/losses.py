"""The loss: its curve, and what it is made of."""

import math
from typing import Literal

from msgspec import Struct, field

from gradwhy.evidence.basics import Site, Streak

MAX_POINTS = 128


class Point(Struct, array_like=True):
    """A stretch of steps."""

    step: int  # the last of them
    count: int = 0  # of finite values
    mean: float = math.nan
    high: float = -math.inf
    rate: float | None = None  # the highest, of the optimizer's first group

    def add(self, count: int, mean: float, high: float) -> None:
        if count:
            self.mean = self.mean + (mean - self.mean) * count / (self.count + count) if self.count else mean
            self.count, self.high = self.count + count, high if high > self.high else self.high

    def add_rate(self, rate: float | None) -> None:
        if rate is not None and rate != self.rate:
            self.rate = max(self.rate or 0.0, rate)


class Series(Struct, omit_defaults=True):
    """Values by step. When it is full, its stretches become twice as long."""

    points: list[Point] = []
    width: int = 1
    first_step: int = 0
    first: float | None = None  # the mean of that step alone

    def at(self, step: int) -> Point:
        """The point that holds a step. No step may be added behind the last."""
        points, stretch = self.points, step // self.width
        if points and stretch <= points[-1].step // self.width:
            point = points[-1]
            if stretch < point.step // self.width:
                point = next((known for known in reversed(points) if known.step // self.width <= stretch), points[0])
            point.step = step if step > point.step else point.step
            return point
        if len(points) >= MAX_POINTS:
            self._widen()
            return self.at(step)
        self.first_step = self.first_step if points else step
        points.append(Point(step))
        return points[-1]

    def _widen(self) -> None:
        width, merged = 2 * self.width, list[Point]()
        for old in self.points:
            if not merged or merged[-1].step // width != old.step // width:
                merged.append(Point(old.step))
            merged[-1].step = old.step
            merged[-1].add(old.count, old.mean, old.high)
            merged[-1].add_rate(old.rate)
        self.points, self.width = merged, width

    def add(self, step: int, value: float, count: int = 1) -> None:
        point = self.at(step)
        if math.isfinite(value):
            point.add(count, value, value)
            if step == self.first_step and (self.width == 1 or self.first is None):
                self.first = point.mean if self.width == 1 else value


class Curve(Struct, omit_defaults=True):
    """What one line has called backward on, for one set of weights, without a gradient scaler's factor."""

    id: int
    site: Site | None
    series: Series = field(default_factory=Series)
    passes: int = 0
    steps: int = 0  # in which those fell
    began: int = 0  # in time
    ended: int = 0
    parameters: list[int] = []  # a few of those that it reaches
    # Optimizers, by their `order`.
    trains: list[int] = []  # that step on its gradient
    reaches: list[int] = []  # whose weights get its gradient
    reads: list[int] = []  # whose weights its value depends on
    uphill: Streak = field(default_factory=Streak)  # an update went along the gradient, and not against it

    def plays_against(self, other: "Curve") -> bool:
        """It is scored by weights that only the other trains. A probe only reads its encoder, and is not read."""
        theirs, ours = set(other.trains) - set(self.trains), set(self.trains) - set(other.trains)
        mutual = theirs & set(self.reads) and ours & set(other.reads)
        return bool(ours and (theirs & set(self.reaches) or mutual))


class Validation(Struct, omit_defaults=True):
    """A loss function whose result no backward starts from. Values are means over the targets."""

    kind: "Kind"
    site: Site | None
    series: Series = field(default_factory=Series)


Kind = Literal["cross-entropy", "binary", "squared", "absolute", "huber", "divergence"]

Trait = Literal[
    "probabilities",  # the prediction is not negative, and adds up to 1 over the classes
    "positive",  # some of it is above 0
    "unnormalised",  # as logarithms, it does not add up to 1 over the classes
    "features-last",  # a layer made the last axis, and the loss reads another of the same length
    "targets-last",  # the targets add up to 1 over the last axis, and not over the one that the loss reads
    "targets-unnormalised",
    "targets-unlike",  # logarithms, where the loss was told to expect probabilities, or the reverse
]


class Head(Struct, frozen=True, omit_defaults=True):
    """The last op that did more to a prediction than to reshape it."""

    op: str
    site: Site | None
    weight: int | None = None  # if it is a layer


class Score(Struct, array_like=True):
    """On one traced batch, as means over its targets."""

    step: int
    targets: int
    model: float
    constant: float


class Criterion(Struct, omit_defaults=True):
    """A loss function of a known kind, built in or written by hand, as the traces saw it."""

    kind: Kind
    op: str  # "" if it is written by hand
    site: Site | None
    paired_at: Site | None = None  # the one op that is given both the prediction and the targets
    batches: int = 0
    samples: int = 0  # in all of them
    targets: int = 0  # that counted
    empty: int = 0  # batches in which none did
    masked_at: Site | None = None
    lowest_target: float = math.inf
    highest_target: float = -math.inf
    teachers: list[int] = []  # a few of the parameters that the targets come from

    head: Head | None = None
    scores_from: Head | None = None  # the op before the softmax or sigmoid that belongs to the loss
    shape: tuple[int, ...] = ()  # of the prediction
    lowest: float = 0.0
    highest: float = 0.0
    traits: dict[Trait, int] = {}  # in how many batches
    bounds: tuple[float, float] | None = None  # that the head keeps to
    outside: float = 0.0  # the mean share of the targets that lie beyond those
    floor: float = 0.0  # the mean score of a prediction that is as close as they allow

    constant: float | None = None  # the mean score of the best constant prediction
    optimism: float = 0.0  # the part of that which makes up for its being fitted to the same targets
    scores: list[Score] = []  # the latest
    factor: float | None = None  # the mean of its part in the loss, over its score
    plain: bool = True  # that part is its score times a number, with no weights for samples and no root
    negated_at: Site | None = None


class Broadcast(Struct, omit_defaults=True):
    """Two operands with the same elements a sample, whose samples landed on different axes."""

    op: str
    site: Site | None
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # the prediction's first, if either is one
    result: tuple[int, ...]
    operands: tuple[int, int] = (0, 1)  # their places in the call
    seen: int = 0
    relapse: Streak | None = None  # over the traces of its loss, if the line had matching shapes before


class Objective(Struct, omit_defaults=True):
    """What a curve's loss is made of."""

    traces: int = 0
    criteria: list[Criterion] = []
    other_terms: bool = False  # that depend on the data, and are of no known kind
    penalties: bool = False  # terms that depend on the weights alone
    factors: list[float] = []  # the numbers by which the finished loss was last multiplied
    acts: bool = False  # before any training, something was drawn from its model's output
    broadcasts: list[Broadcast] = []
    renormalised: tuple[Head, Head] | None = None  # a softmax or sigmoid, and the op that takes its result for scores
    input_size: float = 0.0  # the largest root mean square of the data that a layer was given
    input_site: Site | None = None
