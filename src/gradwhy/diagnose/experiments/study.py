"""The first run of a check and the trials that have ended, and how their losses are compared."""

import math
from functools import cached_property
from typing import NamedTuple

from gradwhy.diagnose import progress
from gradwhy.diagnose.context import Context
from gradwhy.diagnose.progress import Progress
from gradwhy.evidence import Evidence
from gradwhy.evidence.losses import Criterion
from gradwhy.evidence.trials import Change, Probe, place
from gradwhy.findings import Finding, Report

FEWEST_STEPS = 20  # on which a loss is judged
PROBE_STEP = 4  # by then, layers that start at zero have moved
DIVERGED = 20  # times the loss at the start
CLEAR_GAIN = 0.1  # the least share of a loss by which another is clearly lower
NO_LOSS = {
    "adversarial": "a lower loss is no better when nets play against each other",
    "policy": "a policy's loss does not say which run is better",
    "moving-targets": "the targets move with the model, so a lower loss need not be better",
}


class TrialRun(NamedTuple):
    processes: list[Evidence]
    failure: str = ""  # the type of the exception, or the signal


class Verdict(NamedTuple):
    """Of one experiment."""

    detail: str
    finding: Finding | None = None
    was_tried: bool = True
    trials: tuple[Change, ...] = ()
    ignored: Finding | None = None


def not_tried(reason: str) -> Verdict:
    return Verdict(reason, was_tried=False)


PENDING = not_tried("")


def leader(processes: list[Evidence]) -> Evidence:
    return min(
        processes, key=lambda evidence: (not evidence.time, evidence.rank or 0, -evidence.time), default=Evidence()
    )


def level(curve: Progress) -> float:
    """Where it ends: the mean of its last fifth."""
    return progress.mean(curve.stretch(0.8, 1)) if curve.is_finite else math.inf


def _has_diverged(curve: Progress) -> bool:
    return not curve.is_finite or (curve.curve.steps >= FEWEST_STEPS and level(curve) > DIVERGED * curve.start > 0)


def has_diverged(processes: list[Evidence]) -> bool:
    return any(map(_has_diverged, progress.of(leader(processes))))


def constant(curve: Progress) -> float | None:
    """What a model that ignores its input would score on the terms of a known kind, the others being at best 0."""
    known = [
        c for c in curve.criteria if c.plain and (c.factor or 0) > 0 and progress.is_known(c, progress.MAX_OPTIMISM)
    ]
    return sum((c.constant or 0) * (c.factor or 0) for c in known) or None


class Study:
    def __init__(self, first: list[Evidence], report: Report) -> None:
        self.first, self.report = first, report
        self.evidence = leader(first)
        self.context = Context(self.evidence)
        self.done: dict[Change, TrialRun] = {}
        self.missing: list[Change] = []  # what the experiments have asked for in vain, the most urgent first
        self.failures: list[str] = []  # of the experiments themselves

    @cached_property
    def own(self) -> Progress:
        """Of the line that trained longest."""
        return max(reversed(progress.of(self.evidence)), key=lambda each: each.curve.steps)

    @cached_property
    def why_no_loss(self) -> str:
        """Why trials cannot be judged by their losses, if that is so."""
        if not any(each.points for each in progress.of(self.evidence)) or not self.own.points:
            return "no loss was recorded"
        if self.own.says_nothing or self.own.climbs:
            return NO_LOSS.get(self.own.says_nothing or "", "the loss is being maximised")
        return f"there are fewer than {FEWEST_STEPS} steps to judge by" if self.own.curve.steps < FEWEST_STEPS else ""

    @cached_property
    def criterion(self) -> Criterion | None:
        """The largest term of a known kind."""
        criteria = self.own.criteria if progress.of(self.evidence) else []
        known = (each for each in criteria if each.paired_at and (each.factor or 0) > 0 and each.scores)
        return max(known, key=lambda each: each.scores[-1].model * (each.factor or 0), default=None)

    @property
    def loss_place(self) -> str:
        return place(self.criterion.paired_at) if self.criterion else ""

    @property
    def is_whole(self) -> bool:
        """The script ended by itself, so that no later step can make up for a slow start."""
        return self.evidence.ending == "finished" and self.own.curve.steps >= progress.LONG_ENOUGH

    def shown(self, value: float) -> float:
        return value * self.own.scale

    def steps_for(self, change: Change) -> int:
        """A script that ended by itself does so again."""
        return change.step + 4 if change.kind == "probe" else self.evidence.steps + (self.evidence.ending == "finished")

    def run(self, change: Change) -> TrialRun | None:
        if change not in self.done and change not in self.missing:
            self.missing.append(change)
        return self.done.get(change)

    def curve(self, change: Change) -> Progress | None:
        """None unless the trial has ended, has made its change, and ran long enough or diverged."""
        run = self.run(change)
        evidence = leader(run.processes if run else [])
        if evidence.trial is None or (change.factor != 1 and not evidence.trial.rate_changes):
            return None
        if change.kind != "none" and not evidence.trial.changes:
            return None
        own, found = (
            [each for each in progress.of(e) if each.curve.site == self.own.curve.site]
            for e in (self.evidence, evidence)
        )
        index = [each.curve.id for each in own].index(self.own.curve.id)
        curve = found[index] if index < len(found) else None
        return curve if curve and (curve.curve.steps >= FEWEST_STEPS or not curve.is_finite) else None

    def why_not(self, change: Change) -> Verdict:
        """For a trial that has no curve."""
        if (run := self.done.get(change)) is None:
            return PENDING
        if run.failure:
            return not_tried(f"its trial ended with {run.failure} at step {leader(run.processes).steps:,}")
        return not_tried("its trial could not make the change, or ended too early")

    def _probe_change(self, steps: int) -> Change:
        start = self.own.curve.series.first_step if progress.of(self.evidence) else 0
        return Change("probe", loss=self.loss_place, step=max(min(start + steps, self.evidence.steps - 1), 0))

    def probe(self, at_start: bool = False) -> Probe | Verdict:
        if self.evidence.framework != "torch":
            return not_tried("this needs PyTorch")
        change = self._probe_change(0 if at_start else PROBE_STEP)
        run = self.run(change)
        trial = leader(run.processes).trial if run else None
        return trial.probe if trial and trial.probe else self.why_not(change)


def is_clearly_below(curve: Progress, reference: float) -> bool:
    gain = reference - level(curve)
    return curve.is_finite and gain > max(CLEAR_GAIN * abs(reference), 4 * progress.noise(curve.stretch(0.8, 1)))
