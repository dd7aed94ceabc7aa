"""The search of `gradwhy fix`: try the edits for each finding in turn, and keep those that are proved."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from gradwhy import errors
from gradwhy.diagnose import edits, proof
from gradwhy.diagnose.context import Context
from gradwhy.diagnose.edits.fault import Edit, Fault
from gradwhy.diagnose.proof import Outcome
from gradwhy.editing.project import Project
from gradwhy.evidence import Evidence
from gradwhy.findings import Finding, Mended, Rejected, Report, Unmended

MAX_EDITS = 8  # that are tried for one finding
MAX_HIDDEN = 5  # faults in a row, each of which shows only when the one before is mended
MAX_TRIALS = 24  # for one finding, with those that it hides
MAX_FINDINGS = 20


class Runner(Protocol):
    """Both return None if there is no time left."""

    def run(self, project: Project, what: str, before: Outcome) -> Outcome | None:
        """The script as it is in `project`, after the edit that `what` describes."""

    def check(self, project: Project, outcome: Outcome) -> Outcome | None:
        """The same outcome, with what the experiments add."""


class State(NamedTuple):
    project: Project
    outcome: Outcome
    steps: tuple[tuple[Finding, str], ...] = ()  # the edits that have led here from the last state that was proved


class Result(NamedTuple):
    first: Outcome
    project: Project
    last: Outcome
    mended: list[Mended]
    unmended: list[Unmended]


class _OutOfTimeError(Exception):
    pass


def candidates(
    finding: Finding, outcome: Outcome, project: Project, arguments: list[str]
) -> Iterator[tuple[Edit, Project]]:
    return edits.candidates(Fault(finding, Context(outcome.evidence_of(finding)), project, arguments))


def mark_editable(report: Report, processes: list[Evidence], arguments: list[str]) -> None:
    outcome, project = Outcome(processes, report), Project()
    for finding in outcome.alarms[:MAX_FINDINGS]:
        with contextlib.suppress(*errors.UNFORESEEN):  # the finding stands without the offer
            finding.has_edit = any(edit.splices for edit, _ in candidates(finding, outcome, project, arguments))


class Search:
    def __init__(self, runner: Runner, arguments: list[str]) -> None:
        self._runner, self._arguments = runner, arguments
        self._tried: dict[tuple[str, ...], list[Rejected]] = {}
        self._advice: dict[tuple[str, ...], str] = {}
        self._trials = 0

    def run(self, project: Project, first: Outcome) -> Result:
        state, mended = State(project, first), list[Mended]()
        try:
            while len(mended) + len(self._tried) < MAX_FINDINGS:
                waiting = [each for each in state.outcome.alarms if proof.key(each) not in self._tried]
                if not (waiting or state.outcome.is_checked or state.outcome.report.has_error):
                    state = self._checked(state)
                    first = first if mended else state.outcome
                elif not waiting:
                    break
                elif (found := self._mend(waiting[0], state)) is not None:
                    mended.append(_mended(state.outcome, found))
                    state = found._replace(steps=())
                    self._tried.clear()  # what failed may have failed for this fault
        except _OutOfTimeError:
            pass
        left = [(each, proof.key(each)) for each in state.outcome.alarms]
        unmended = [Unmended(each, self._tried.get(key, []), self._advice.get(key, each.fix)) for each, key in left]
        return Result(first, state.project, state.outcome, mended, unmended)

    def _checked(self, state: State) -> State:
        if (outcome := self._runner.check(state.project, state.outcome)) is None:
            raise _OutOfTimeError
        return state._replace(outcome=outcome)

    def _mend(self, finding: Finding, start: State) -> State | None:
        self._tried[proof.key(finding)], self._trials = [], 0
        return self._from(start, finding, start)

    def _from(self, state: State, finding: Finding, start: State) -> State | None:
        """An edit after which another fault shows is kept only if that one can be mended too."""
        hiding, root = [], proof.key(state.steps[0][0] if state.steps else finding)
        for edit, project in itertools.islice(
            candidates(finding, state.outcome, state.project, self._arguments), MAX_EDITS
        ):
            if not edit.splices and not state.steps:
                self._advice[root] = edit.what
            if not edit.splices or project.sources == start.project.sources or self._trials >= MAX_TRIALS:
                continue
            after = self._try(State(project, state.outcome, (*state.steps, (finding, edit.what))), start)
            if not (reason := proof.objection([each for each, _ in after.steps], start.outcome, after.outcome)):
                return after
            self._tried[root].append(Rejected(", and ".join(what for _, what in after.steps), reason))
            hidden = [] if edit.is_second_guess else proof.new_alarms(start.outcome, after.outcome)
            if hidden and proof.is_gone(finding, state.outcome, after.outcome) and len(after.steps) <= MAX_HIDDEN:
                hiding.append((after, hidden[0]))
        return next(filter(None, (self._from(after, hidden, start) for after, hidden in hiding)), None)

    def _try(self, state: State, start: State) -> State:
        """What only the experiments have shown, only they can show to be gone."""
        self._trials += 1
        if (outcome := self._runner.run(state.project, state.steps[-1][1], start.outcome)) is None:
            raise _OutOfTimeError
        state = state._replace(outcome=outcome)
        return self._checked(state) if start.outcome.is_checked and not outcome.report.has_error else state


def _mended(before: Outcome, state: State) -> Mended:
    findings, after = [finding for finding, _ in state.steps], state.outcome
    old, new = proof.curves(findings[0], before, after)
    return Mended(
        code=findings[0].code,
        site=findings[0].site,
        edits=[what if each is findings[0] else f"for {each.code}, {what}" for each, what in state.steps],
        stuck=findings[0].parameters if findings[0].stuck else [],
        learning=proof.newly_learning(before, after),
        before=old.summary() if old else None,
        after=new.summary() if new else None,
        not_compared=proof.why_not_compared(findings, before, after),
    )
