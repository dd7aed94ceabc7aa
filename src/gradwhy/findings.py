"""The outcome of a diagnosis. Renderers are functions of a `Report` alone."""

from typing import Literal

from msgspec import Struct

from gradwhy.evidence import Explanation, Holder, Mark, Site

Level = Literal["error", "warning", "note"]
Verdict = Literal["learning", "problems", "no-training-seen"]
Status = Literal["learning", "stuck", "decay-only", "frozen", "derived", "redundant", "non-finite"]

LEVELS: tuple[Level, ...] = ("error", "warning", "note")
WORST_FIRST: tuple[Status, ...] = ("non-finite", "stuck", "decay-only", "learning", "redundant", "derived", "frozen")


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
    sure: bool = True  # False if the rest of the run may yet show it to be harmless
    ranks: list[int] = []  # on which it holds
    shards_only: bool = False


class ParameterStatus(Struct):
    name: str
    status: Status
    shape: tuple[int, ...] = ()
    id: int = 0  # in the evidence and on the tape
    estimated: bool = False  # its update size and drift come from a sample
    changed: bool = False  # its value at the end is not the one that it started with
    sharded: bool = False
    excused: bool = False  # a finding about it was ignored


class Report(Struct):
    verdict: Verdict
    steps: int
    findings: list[Finding] = []
    parameters: list[ParameterStatus] = []
    backwards: int = 0
    ignored: int = 0  # findings silenced by a comment or by configuration
    complete: bool = True  # False if gradwhy itself failed during the run
    notes: list[str] = []
    explanation: Explanation | None = None
    out_of_memory: list[Holder] = []

    @property
    def has_error(self) -> bool:
        return any(finding.level == "error" for finding in self.findings)
