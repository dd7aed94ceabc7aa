"""Words that more than one renderer uses."""

import math
from collections import Counter

from gradwhy.findings import Finding, Loss, Mended, Report, Trend, Unmended
from gradwhy.present import paths
from gradwhy.text import words
from gradwhy.text.fold import fold

LATE = 200  # steps, after which `gradwhy fix` must be told to wait for a fault
SHOWN_TRIES = 4
TALLIED = ("learning", "not-observed")
OUTCOMES = {"held": ("held", "good"), "found": ("failed", "error"), "not-tried": ("not tried", "note")}  # and styles


def duration(report: Report, finding: Finding) -> str:
    """For how long a finding's parameters were stuck, to follow their names."""
    steps = report.steps
    if not finding.stuck or steps < 2 or finding.since >= steps:
        return ""
    return f", from step {finding.since:,} of {steps:,}" if finding.since > 1 else f", for all {steps:,} steps"


_SAYS_NOTHING: dict[Trend, str] = {
    "adversarial": "the losses of nets that play against each other say nothing",
    "policy": "a policy's loss says nothing",
}


def verdict(report: Report) -> str:
    levels = Counter(finding.level for finding in report.findings if finding.level != "note")
    return " and ".join(words.count(count, level) for level, count in levels.items()) or report.verdict


def outcome(report: Report) -> str:
    """What the loss did, and then what the parameters did."""
    return "; ".join([*(loss(curve) + _validation(report, curve) for curve in report.losses[:1]), tally(report)])


def _validation(report: Report, curve: Loss) -> str:
    """Only where one line validates, late in the run, in the units of the training loss."""
    if len(curve.terms) != 1 or not math.isclose(curve.constant or 0, curve.terms[0].constant or -1, rel_tol=0.05):
        return ""
    late = [v for v in report.validations if v.kind == curve.terms[0].kind and 2 * v.steps[-1] > curve.steps[-1]]
    shown = len(late) == 1 and curve.trend not in _SAYS_NOTHING
    return f", validation {words.figure(late[0].values[-1])}" if shown else ""


def loss(curve: Loss) -> str:
    if curve.trend in _SAYS_NOTHING:
        return _SAYS_NOTHING[curve.trend]
    guess = "" if curve.constant is None else f"a constant guess gets {words.figure(curve.constant)}"
    remarks: dict[Trend, list[str]] = {
        "improved": [guess],
        "maximised": ["it is being maximised"],
        "flat": ["it has not fallen", guess],
        "no-better-than-constant": ["no better than a constant guess" + guess.replace("a constant guess", ", which")],
        "too-short": ["too short to tell", guess],
        "moving-targets": ["it says little, as its targets move with the model"],
    }
    remark = "; ".join(filter(None, remarks.get(curve.trend, [])))
    start, end = ("NaN" if math.isnan(value) else words.figure(value) for value in (curve.start, curve.end))
    return f"loss {start} -> {end}" + (f" ({remark})" if remark else "")


def tally(report: Report) -> str:
    statuses = [parameter.status for parameter in report.parameters]
    steps = words.count(report.steps, "step") if report.steps else words.count(report.backwards, "backward pass", "es")
    unseen = f", {statuses.count('not-observed')} not observed" if "not-observed" in statuses else ""
    share = f"{statuses.count('learning')} of {words.count(len(statuses), 'parameter')}"
    if stops := [parameter.stopped_at for parameter in report.parameters if parameter.stopped_at]:
        end = f"to the end of {steps}" if max(stops) < report.steps else "to the end"
        return f"{share} learned {end}, and {len(stops)} until step {max(stops):,}{unseen}"
    return f"{share} learned in {steps}{unseen}"


def experiments(report: Report) -> str:
    return f"experiments, from the same seed and for up to {words.count(report.steps, 'step')} each"


def offer(report: Report, finding: Finding) -> str:
    steps = f" --steps {min(report.steps, 2 * finding.since)}" if finding.since > LATE else ""
    return f"`gradwhy fix{steps}` has an edit to try"


def proofs(report: Report) -> list[tuple[str, str, str, list[tuple[str, str]]]]:
    """For each finding that `gradwhy fix` took on: a style, a head, a text, and remarks with their kinds."""
    done = report.patch.mended if report.patch else []
    found = [("good", f"mended[{each.code}]", "; and then, ".join(each.edits), _proof(report, each)) for each in done]
    left = report.unmended or []
    return found + [("warning", f"not mended[{each.finding.code}]", *_unmended(report, each)) for each in left]


def _proof(report: Report, mended: Mended) -> list[tuple[str, str]]:
    """What the runs without the edit and with it did."""
    everyone = list(dict.fromkeys([*(each.name for each in report.parameters), *mended.learning]))
    rows = [("was stuck", fold(mended.stuck, everyone))] if mended.stuck else []
    rows += [("learns now", fold(mended.learning, everyone))] if mended.learning else []
    rows += [(when, loss(curve)) for when, curve in (("before", mended.before), ("after", mended.after)) if curve]
    is_in_doubt = mended.not_compared and mended.before and mended.after
    return rows + [("note", f"the two losses were not compared: {mended.not_compared}")] * bool(is_in_doubt)


def _unmended(report: Report, left: Unmended) -> tuple[str, list[tuple[str, str]]]:
    """One that came to light under the patch has not been shown yet."""
    finding, tried = left.finding, left.tried
    head = f"{finding.message} ({paths.line(finding.site)}{', with the patch' if report.patch else ''})"
    rows = [("tried", f"{each.edit}; but {each.reason}") for each in tried[:SHOWN_TRIES]]
    rows += [("tried", words.count(len(tried) - SHOWN_TRIES, "more edit"))] * (len(tried) > SHOWN_TRIES)
    return head, [*rows, ("by hand", left.advice)]


def patch(report: Report) -> str:
    left = f"; {words.count(len(report.unmended), 'finding')} left" if report.unmended else ""
    if report.patch is None:
        return f"no edit was proved, so there is no patch{left}"
    proved = f"{words.count(len(report.patch.mended), 'finding')}, proved in {words.count(report.patch.steps, 'step')}"
    return (
        f"applied a patch for {proved}{left}"
        if report.patch.applied
        else f"a patch for {proved}{left}; `--apply` writes it"
    )


def crash(report: Report) -> str:
    """Empty for a run that ended as it was meant to, or has not ended."""
    run = report.run
    if run.ending == "killed":
        return f"the run was killed by {run.signal}" if run.signal else "the run was killed"
    if run.ending != "raised":
        return ""
    place = f" at {paths.line(run.site)}" if run.site else ""
    plainer = {"KeyboardInterrupt": "was interrupted", "SystemExit": "exited with an error status"}
    crashed = f"crashed with {run.exception}" if run.exception else "crashed"
    return f"the run {plainer.get(run.exception, crashed)}{place}"
