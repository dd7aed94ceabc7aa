"""What a loss curve shows: where it began and ended, against what, and whether it can show anything at all."""

import math
import statistics
from functools import cached_property
from itertools import accumulate, pairwise

from gradwhy.evidence import Evidence, Optimizer, Parameter, Site
from gradwhy.evidence.losses import Criterion, Curve, Kind, Objective, Point, Score
from gradwhy.findings import Loss, LossTerm, Trend, ValidationLoss

LONG_ENOUGH = 100  # steps, before which a flat loss may only be a slow start
GAIN = 0.02  # the least share by which one loss counts as lower than another
FAR_LOWER = 0.8  # times the last loss
MAX_OPTIMISM = 0.1  # of a constant's score; above it too few targets were seen to know it
REGRESSIONS = ("squared", "absolute", "huber")


def mean(points: list[Point]) -> float:
    return statistics.fmean([p.mean for p in points], [p.count for p in points])


def noise(points: list[Point]) -> float:
    """The standard error of their mean, apart from any slope."""
    steps = [after.mean - before.mean for before, after in pairwise(points)]
    middle = statistics.median(steps) if steps else 0.0
    return statistics.fmean([abs(step - middle) for step in steps] or [0.0]) / math.sqrt(len(points))


class Progress:
    def __init__(self, evidence: Evidence, curve: Curve, after: int = -1) -> None:
        """`after` leaves out the steps up to that one."""
        self._evidence = evidence
        self.curve = curve
        self.objective = (evidence.objectives or {}).get(curve.id) or Objective()
        self.criteria = self.objective.criteria
        self.points = [p for p in curve.series.points if p.count > 0 and math.isfinite(p.mean) and p.step > after]
        self.first_step = max(curve.series.first_step, after + 1)
        self.others = [other for other in evidence.curves or () if other is not curve]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._evidence.optimizers if optimizer.order in self.curve.trains]

    @property
    def weights(self) -> list[Parameter]:
        known = self._evidence.parameters
        return [known[number] for number in self.curve.parameters if number in known]

    def stretch(self, start: float, end: float) -> list[Point]:
        """By shares of its length. It has at least one point."""
        first = min(int(start * len(self.points)), len(self.points) - 1)
        return self.points[first : max(int(end * len(self.points)), first + 1)]

    @property
    def start(self) -> float:
        return self.points[0].mean if self.curve.series.first is None else self.curve.series.first

    @cached_property
    def end(self) -> float:
        return mean(self.stretch(0.9, 1))

    @property
    def is_finite(self) -> bool:
        """A last point with no values at all is one that is still being read."""
        return bool(self.points) and self.curve.series.points[-2:][0].step <= self.points[-1].step

    @property
    def only(self) -> Criterion | None:
        """The loss function, if the loss is nothing else."""
        alone = len(self.criteria) == 1 and not (self.objective.other_terms or self.objective.penalties)
        return self.criteria[0] if alone else None

    @cached_property
    def scale(self) -> float:
        """What undoes a division by the number of batches that are accumulated."""
        passes = round(self.curve.passes / max(self.curve.steps, 1))
        by_number = (1 / factor for factor in self.objective.factors if factor > 0)
        if passes > 1 and (near := [n for n in by_number if passes / 1.1 <= n <= passes * 1.5]):
            return round(near[0])
        by_tokens = self.only is not None and 0.6 < (self.only.factor or 0) * passes < 1.6
        return passes if passes > 1 and by_tokens else 1

    @property
    def constant(self) -> float | None:
        """What the best constant prediction would score, in the curve's units."""
        only = self.only
        if only is None or not (only.plain and only.constant and is_known(only, MAX_OPTIMISM)):
            return None
        constant = only.constant * (only.factor or 0)
        return constant if constant > 0 and not self._rose_unseen(only, constant) else None

    def _rose_unseen(self, criterion: Criterion, constant: float) -> bool:
        """Past the constant, since its last trace. It may only have been weighted up, or been given more classes."""
        if not (self.points and criterion.scores and self._ends_at(constant)):
            return False
        last = criterion.scores[-1]
        return last.model < last.constant and last.step < self.since_relapse.first_step

    @property
    def is_below_constant(self) -> bool:
        """By more than the constant's score differs between batches."""
        if self.constant is None or self.only is None:
            return False
        constants = [score.constant for score in self.only.scores]
        error = statistics.pstdev(constants) / math.sqrt(len(constants)) / (statistics.fmean(constants) or 1)
        return self.end + 2 * noise(self.stretch(0.9, 1)) < (1 - GAIN - 2 * error) * self.constant

    @property
    def climbs(self) -> bool:
        """The updates go up its gradient."""
        uphill = self.curve.uphill
        asked = any(group.maximizes for optimizer in self.optimizers for group in optimizer.groups)
        return asked or (uphill.samples >= 2 and uphill.hits >= 0.9 * uphill.samples)

    @property
    def is_superseded(self) -> bool:
        """Another line went on to train the same weights, as after a rate finder or a warm-up."""
        own = set(self.curve.parameters)
        return any(other.began > self.curve.ended and own & set(other.parameters) for other in self.others)

    @property
    def takes_turns(self) -> bool:
        return any(_overlap(self.curve, other) for other in self.others)

    @cached_property
    def says_nothing(self) -> Trend | None:
        """Its own aim moves as it trains. That goes for the losses that take turns with it too."""
        together = [self, *(Progress(self._evidence, other) for other in self.others if _overlap(self.curve, other))]
        if any(each.objective.acts and not each._is_supervised for each in together):
            return "policy"
        if any(one.curve.plays_against(other.curve) for one in together for other in together if one is not other):
            return "adversarial"
        known = self._evidence.parameters
        teachers = [known[n] for criterion in self.criteria for n in criterion.teachers if n in known]
        alone = all(criterion.teachers for criterion in self.criteria)
        return "moving-targets" if alone and any(p.changed or p.moved or p.written for p in teachers) else None

    @property
    def _is_supervised(self) -> bool:
        criteria = self.criteria
        return bool(criteria) and not self.objective.other_terms and all(c.op and c.plain for c in criteria)

    @property
    def has_fallen(self) -> bool:
        early, late, sign = self.stretch(0, 0.25), self.stretch(0.75, 1), -1 if self.climbs else 1
        margin = GAIN * abs(mean(early)) + 2 * math.hypot(noise(early), noise(late))
        at_once = len(late) > 2 and sign > 0 and self.start - GAIN * abs(self.start) > max(p.high for p in late)
        return len(self.points) > 3 and (sign * (mean(early) - mean(late)) > margin or at_once)

    @property
    def has_levelled_off(self) -> bool:
        """A slow, even fall is lost in the noise between two thirds of the run, and shows over the whole."""
        early, middle, late = (self.stretch(part / 3, (part + 1) / 3) for part in range(3))
        lately, in_all = mean(middle) - mean(late), mean(early) - mean(late)
        margin = GAIN * abs(mean(late)) + 2 * math.hypot(noise(middle), noise(late))
        return lately < margin and not (in_all > margin and lately > in_all / 4)

    @cached_property
    def since_relapse(self) -> "Progress":
        """The part after a stretch in which the loss was far lower than at its end, or else the whole."""
        votes = list(accumulate(1 if p.mean < FAR_LOWER * self.end else -1 for p in self.points))
        last = max(range(len(votes)), key=votes.__getitem__)  # a low batch here and there does not move it
        low, since = self.points[last // 2 : last + 1], self.points[last + 1 :]  # without the fall from the start
        if votes[last] <= 0 or min(len(low), len(since)) < max(len(votes) / 20, 3):
            return self
        is_clear = mean(low) + 3 * math.hypot(noise(low), noise(since)) < FAR_LOWER * mean(since)
        return Progress(self._evidence, self.curve, low[-1].step) if is_clear else self

    def recent(self, criterion: Criterion) -> list[Score]:
        """The traced batches of the later part. Traces are rare by the time of a relapse, so all since then count."""
        is_relapse = self.first_step > self.curve.series.first_step and self._ends_at(self.constant)
        first = self.first_step + (0 if is_relapse else 0.4 * (self.points[-1].step - self.first_step))
        return [score for score in criterion.scores if score.step >= first]

    def _ends_at(self, constant: float | None) -> bool:
        """Or above it."""
        return constant is not None and self.end > (1 - GAIN) * constant

    @property
    def trend(self) -> Trend:
        if not self.is_finite:
            return "not-finite"
        if self.says_nothing:
            return self.says_nothing
        short = self.curve.steps < LONG_ENOUGH
        if self._ends_at(self.constant) and not self._beats_constant:
            return "too-short" if short else "no-better-than-constant"
        if self.has_fallen:
            return "maximised" if self.climbs else "improved"
        return "too-short" if short else "flat"

    @property
    def _beats_constant(self) -> bool:
        """On the very same batches, which is exact where the constant's score over all of them is an estimate."""
        scores = self.since_relapse.recent(self.only) if self.only else []
        return bool(scores) and gain(scores)[0] - 2 * gain(scores)[1] > GAIN

    def summary(self) -> Loss:
        scale, constant, points = self.scale, self.constant if self.points else None, self.curve.series.points
        return Loss(
            site=self.curve.site,
            trend=self.trend,
            start=self.start * scale if self.points else math.nan,
            end=self.end * scale if self.is_finite else math.nan,
            constant=None if constant is None else constant * scale,
            steps=[point.step for point in points],
            values=[point.mean * scale for point in points],
            rates=[point.rate for point in points],
            terms=[
                LossTerm(c.kind, c.site, c.scores[-1].model, c.constant if is_known(c, MAX_OPTIMISM) else None)
                for c in self.criteria
                if c.scores
            ],
        )


def is_known(criterion: Criterion, optimism: float) -> bool:
    return criterion.constant is not None and criterion.optimism < optimism * criterion.constant


def gain(scores: list[Score]) -> tuple[float, float]:
    """The share by which the model beats the constant on these batches, and its standard error."""
    weights = [max(score.targets, 1) for score in scores]
    constant = statistics.fmean([score.constant for score in scores], weights) or math.nan
    gains = [(score.constant - score.model) / constant for score in scores]
    middle = statistics.fmean(gains, weights)
    spread = math.hypot(*(each - middle for each in gains)) / math.sqrt(len(gains) - 1) if len(gains) > 1 else 0.0
    return middle, spread / math.sqrt(len(gains))


def _overlap(one: Curve, other: Curve) -> bool:
    return one.began < other.ended and other.began < one.ended


def of(evidence: Evidence) -> list[Progress]:
    return [Progress(evidence, curve) for curve in evidence.curves or () if curve.series.points]


def losses(processes: list[Evidence]) -> list[Loss]:
    """The one that sums the run up comes first. The ranks of a job have one curve between them, which is their mean."""
    alike: dict[object, list[Loss]] = {}
    for number, evidence in enumerate(processes):
        seen: dict[object, int] = {}
        found = sorted(of(evidence), key=lambda each: (each.curve.steps < 3, -each.curve.ended))
        for each in found:
            line = each.curve.site and (each.curve.site.file, each.curve.site.line)
            seen[line] = seen.get(line, 0) + 1
            alike.setdefault((line, seen[line], None if evidence.ranks > 1 else number), []).append(each.summary())
    return [_over_ranks(group) for group in alike.values()]


def _over_ranks(group: list[Loss]) -> Loss:
    first = max(group, key=lambda loss: loss.steps[-1])
    tables = [dict(zip(loss.steps, loss.values, strict=True)) for loss in group]
    first.values = [_average([table[step] for table in tables if step in table]) for step in first.steps]
    first.start, first.end = _average([loss.start for loss in group]), _average([loss.end for loss in group])
    constants = [loss.constant for loss in group if loss.constant is not None]
    first.constant = _average(constants) if constants else None
    first.trend = "not-finite" if math.isnan(first.end) else first.trend
    return first


def _average(values: list[float]) -> float:
    return sum(values) / len(values)


def validations(processes: list[Evidence]) -> list[ValidationLoss]:
    alike: dict[tuple[Kind, Site | None, int, int | None], list[Point]] = {}
    for number, evidence in enumerate(processes):
        for place, record in enumerate(evidence.validations or ()):
            key = (record.kind, record.site, place, None if evidence.ranks > 1 else number)
            alike.setdefault(key, []).extend(point for point in record.series.points if point.count > 0)
    found = []
    for (kind, site, _, _), points in alike.items():
        steps = sorted({point.step for point in points})
        values = [mean([point for point in points if point.step == step]) for step in steps]
        found += [ValidationLoss(kind, site, steps, values)] * bool(steps)
    return found
