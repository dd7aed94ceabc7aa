"""The outcome of a diagnosis. Renderers are functions of a `Report` alone."""

from typing import Literal

from msgspec import Struct

from gradwhy.evidence import Explanation, Holder, Mark, RunEnding, Site
from gradwhy.evidence.losses import Kind
from gradwhy.evidence.setup import Setup

Level = Literal["error", "warning", "note"]
Verdict = Literal["learning", "problems", "no-training-seen"]
Status = Literal["learning", "stuck", "decay-only", "frozen", "derived", "redundant", "non-finite", "not-observed"]

LEVELS: tuple[Level, ...] = ("error", "warning", "note")
WORST_FIRST: tuple[Status, ...] = (
    "non-finite",
    "stuck",
    "decay-only",
    "learning",
    "not-observed",
    "redundant",
    "derived",
    "frozen",
)


class Finding(Struct):
    code: str
    level: Level
    message: str
    fix: str
    site: Site | None
    parameters: list[str] = []
    label: str = ""  # what was measured at the site
    related: list[Mark] = []
    notes: list[str] = []
    stuck: bool = True  # whether its parameters are kept from learning, or only touched by it
    since: int = 0  # the step at which the symptom began
    onset: int | None = None  # `since`, or what else the evidence says of it; None if it does not say
    sure: bool = True  # False if the rest of the run may yet show it to be harmless
    ranks: list[int] = []  # on which it holds
    shards_only: bool = False
    factor: float = 0.0  # on the learning rate, with which a trial did far better
    twins: tuple[str, str] | None = None  # the network that the loss runs, and the one that should learn
    has_edit: bool = False  # for `gradwhy fix` to try

    @property
    def sites(self) -> list[Site | None]:
        """Its own, and then the related ones."""
        return [self.site, *(mark.site for mark in self.related)]


class ParameterStatus(Struct):
    name: str
    status: Status
    shape: tuple[int, ...] = ()
    id: int = 0  # in the evidence and in the history
    estimated: bool = False  # its update size and drift come from a sample
    changed: bool = False  # its value at the end is not the one that it started with
    sharded: bool = False
    stopped_at: int = 0  # the step, if it learned until then
    excused: bool = False  # a finding about it was ignored


# What a loss curve shows. The last three are losses that say nothing, because their aim moves as they train.
Trend = Literal[
    "improved",
    "maximised",
    "flat",
    "no-better-than-constant",
    "too-short",
    "not-finite",
    "adversarial",
    "policy",
    "moving-targets",
]


class LossTerm(Struct):
    """A loss function of a known kind. Its figures are means over the targets."""

    kind: Kind
    site: Site | None
    score: float  # on the last batch that was traced
    constant: float | None


class Loss(Struct):
    """Of one line that calls backward. A value is the mean of the steps since the one before, up to its own."""

    site: Site | None
    trend: Trend
    start: float
    end: float
    constant: float | None  # what the best constant prediction would score
    steps: list[int]
    values: list[float]
    rates: list[float | None]
    terms: list[LossTerm]


class ValidationLoss(Struct):
    kind: Kind
    site: Site | None
    steps: list[int]
    values: list[float]


class TrialCurve(Struct):
    name: str  # of what was changed
    loss: Loss
    is_rescaled: bool = False  # its targets were standardised, so its loss is in other units


class Experiment(Struct):
    """One question of `gradwhy check`, and its answer."""

    name: str
    outcome: Literal["held", "found", "not-tried"]
    detail: str
    trials: list[TrialCurve] = []  # the script's own comes first


class OptimizerSummary(Struct):
    """Its rates are listed by group."""

    name: str
    kind: str
    steps: int
    first_rates: list[float | None]
    peak_rates: list[float]
    last_rates: list[float | None]
    schedulers: list[str]


class Mended(Struct):
    """A finding that a patch mends, and the proof."""

    code: str
    site: Site | None
    edits: list[str]  # in words; several, if the first brought other faults to light
    stuck: list[str]  # the parameters that were
    learning: list[str]  # those that learn now, and did not before
    before: Loss | None
    after: Loss | None
    not_compared: str = ""  # why the two losses cannot be


class Rejected(Struct):
    edit: str
    reason: str


class Unmended(Struct):
    finding: Finding
    tried: list[Rejected]
    advice: str  # the change to make by hand


class Patch(Struct):
    diff: str  # with any credentials masked
    mended: list[Mended]
    steps: int  # of the run that proved it
    applied: bool = False


class Report(Struct):
    verdict: Verdict
    steps: int
    findings: list[Finding] = []
    parameters: list[ParameterStatus] = []
    backwards: int = 0
    losses: list[Loss] = []  # the one that sums the run up comes first
    validations: list[ValidationLoss] = []
    experiments: list[Experiment] | None = None  # None if this is no check
    patch: Patch | None = None
    unmended: list[Unmended] | None = None  # None unless this is from `gradwhy fix`
    ignored: list[Finding] = []  # silenced by a comment or by configuration
    complete: bool = True  # False if gradwhy itself failed during the run, or while it judged the evidence
    is_judged: bool = True  # False for the latter
    notes: list[str] = []
    explanation: Explanation | None = None
    out_of_memory: list[Holder] = []
    run: RunEnding = RunEnding("finished")
    setup: Setup | None = None  # None for a file from before that was recorded
    ranks: int = 0
    optimizers: list[OptimizerSummary] = []

    @property
    def has_error(self) -> bool:
        """One that the diagnosis has failed to rule out counts too."""
        return not self.is_judged or any(finding.level == "error" for finding in self.findings)

    def note_failures(self, failures: list[str]) -> None:
        """Of the diagnosis. What was found stands, and nothing is known to be well."""
        if failures:
            self.complete = self.is_judged = False
            self.verdict = "problems" if self.verdict == "problems" else "no-training-seen"
            lead = "the diagnosis is incomplete and may miss a fault, because gradwhy itself failed"
            self.notes += [f"{lead}: {failure}" for failure in dict.fromkeys(failures)]


class Difference(Struct):
    topic: Literal["finding", "parameters", "optimizer", "schedule", "data", "loss", "setup"]
    message: str
    step: int | None = 0  # from which it holds; None if it is of the run as a whole
    site: Site | None = None  # in the second run
    weight: float = 0.0  # how often such a difference is the reason for a run that goes wrong


class RunComparison(Struct):
    names: tuple[str, str]
    good: Report
    bad: Report
    differences: list[Difference]  # the likeliest reason first
    parts_at: int | None  # the step from which the losses differ by more than their noise
    not_compared: list[str]
