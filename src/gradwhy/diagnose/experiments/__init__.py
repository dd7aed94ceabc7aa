"""The experiments of `gradwhy check`. Each judges the trials so far, and asks for those that it lacks."""

from collections.abc import Callable

from msgspec.structs import replace

from gradwhy.config import Config
from gradwhy.diagnose import ranking
from gradwhy.diagnose.context import guarded
from gradwhy.diagnose.experiments import data, dependence, gradients, rates
from gradwhy.diagnose.experiments.study import PENDING, Study, Verdict, not_tried
from gradwhy.evidence.trials import Change
from gradwhy.findings import Experiment, Report, TrialCurve

# A fault that an earlier one finds would make every later one come out badly too.
EXPERIMENTS: dict[str, Callable[[Study], Verdict]] = {
    "input": dependence.input_used,
    "samples": dependence.samples_apart,
    "targets": dependence.targets_hidden,
    "backward": gradients.backward,
    "scale": data.scale,
    "labels": data.labels,
    "rate": rates.rate,
}
_NAMES = {
    "probe": "changed inputs",
    "scale": "standardised data",
    "shuffle": "shuffled labels",
    "one-batch": "one batch alone",
}
UNEXPLAINED = "no experiment explains it: look at the data, try a larger model, and train for longer"


def _verdicts(study: Study, config: Config) -> dict[str, Verdict]:
    study.missing, study.failures, found, cause = [], [], {}, ""
    if study.report.has_error or study.report.verdict == "no-training-seen":
        return {}
    has_cause = any(f.level != "note" and f.code != "not-improving" for f in study.report.findings)
    for name, experiment in EXPERIMENTS.items():
        is_moot, verdict = cause or (has_cause and name == "labels"), not_tried("gradwhy itself failed")
        with guarded(f"the experiment `{name}`", study.failures):
            verdict = not_tried(f"mend the {cause or 'warning'} above first") if is_moot else experiment(study)
        if verdict.finding and not ranking.without_ignored([verdict.finding], config):
            verdict = verdict._replace(
                finding=None, ignored=verdict.finding, detail=f"{verdict.detail}, and that is ignored"
            )
        cause = cause or (verdict.finding.level if verdict.finding else "")
        found[name] = verdict
    return found


def wanted(study: Study, config: Config) -> list[Change]:
    """The trials to run next, the likeliest causes first."""
    _verdicts(study, config)
    return sorted(study.missing, key=lambda change: change.kind != "probe")


def name_of(change: Change, study: Study) -> str:
    rate = [rates.name_of(study, change)] if change.factor != 1 else []
    return " and ".join([*filter(None, [_NAMES.get(change.kind)]), *rate])


def conclude(study: Study, config: Config, halt: str) -> Report:
    """`halt` says why the trials that are missing were not run."""
    verdicts, report = _verdicts(study, config), study.report
    new = [replace(verdict.finding, onset=0) for verdict in verdicts.values() if verdict.finding]
    findings = [f for f in report.findings if not (new and f.code == "not-improving")]
    if verdicts and not study.missing:
        findings = [replace(f, fix=UNEXPLAINED) if f.code == "not-improving" else f for f in findings]
    rows = [_row(study, name, verdict, halt) for name, verdict in verdicts.items()]
    notes = [f"{halt}, so this is what is known so far"] if halt and (study.missing or not verdicts) else []
    if report.has_error:
        notes.append("no experiment was run" + ": mend the error first" * report.is_judged)
    findings = ranking.ranked([*findings, *new])
    verdict = "problems" if new else report.verdict
    report = replace(report, ignored=[*report.ignored, *(each.ignored for each in verdicts.values() if each.ignored)])
    report = replace(report, verdict=verdict, findings=findings, experiments=rows, notes=[*report.notes, *notes])
    report.note_failures(study.failures)
    return report


def _row(study: Study, name: str, verdict: Verdict, halt: str) -> Experiment:
    trials = sorted(verdict.trials, key=lambda change: change.factor)
    curves = [
        TrialCurve(name_of(change, study), curve.summary(), change.targets)
        for change in trials
        if (curve := study.curve(change))
    ]
    curves = [TrialCurve("your script", study.own.summary()), *curves] if curves else []
    detail = halt if verdict is PENDING else verdict.detail
    return Experiment(
        name, "found" if verdict.finding else "held" if verdict.was_tried else "not-tried", detail, curves
    )
