"""Each case's stored evidence, and the text of its report. Run this file to write the texts anew."""

import gzip

from answers import Outcome
from msgspec import msgpack
from msgspec.structs import replace
from paths import CASES, ROOT, cases

from gradwhy.config import Config
from gradwhy.diagnose import diagnose, experiments
from gradwhy.diagnose.experiments.study import Study, TrialRun
from gradwhy.evidence import Evidence
from gradwhy.evidence.trials import Change
from gradwhy.present import terminal

EVIDENCE = "evidence.msgpack.gz"  # JSON cannot hold NaN
STORED_STUDY = tuple[list[Evidence], list[tuple[Change, TrialRun]]]


def stored_bytes(case):
    return gzip.decompress((case / EVIDENCE).read_bytes())


def stored(case):
    processes = msgpack.decode(stored_bytes(case), type=list[Evidence])
    return Outcome("", None, processes, diagnose(processes, Config()))


def outcome_of(study):
    return Outcome("", None, study.first, experiments.conclude(study, Config(), ""))


def stored_study(case):
    first, trials = msgpack.decode(stored_bytes(case), type=STORED_STUDY)
    study = Study(first, diagnose(first, Config()))
    study.done = dict(trials)
    return study


def _stood_still(**changes):
    """A healthy run with its movement taken out. A script that stood still for no known cause would get a new rule."""
    (evidence,) = stored(CASES / "torch" / "ok-warmup-decay").processes
    evidence.parameters = {number: replace(p, moved=0, fed=0, **changes) for number, p in evidence.parameters.items()}
    return diagnose([evidence], Config())


# The file of each snapshot, and what makes its report.
SNAPSHOTS = {
    **{case / "report.txt": lambda case=case: stored(case).report for case in cases()},
    **{case / "report.txt": lambda case=case: outcome_of(stored_study(case)).report for case in cases("experiments")},
    ROOT / "tests/diagnose/no-update-for-no-known-cause.txt": _stood_still,
    ROOT / "tests/diagnose/no-gradient-for-no-known-cause.txt": lambda: _stood_still(gradient=0.0),
}


def as_text(report):
    """What the terminal shows, and below the line what it leaves out."""
    lines = [terminal.render(report), "-" * 80, f"verdict: {report.verdict}"]
    for place, finding in enumerate(report.findings):
        facts = [f"since step {finding.since}", "sure" if finding.sure else "not sure"]
        facts += [f"on ranks {finding.ranks}"] * bool(finding.ranks)
        lines.append(f"{finding.level}[{finding.code}]: {', '.join(facts)}")
        if finding.level == "note" or place >= terminal.MAX_FINDINGS:
            lines += _in_full(finding)
        lines += [f"  {'stuck' if finding.stuck else 'affects'}: {name}" for name in finding.parameters]
    lines += [f"{parameter.status:<12} {parameter.name}" for parameter in report.parameters]
    return "\n".join(lines) + "\n"


def _in_full(finding):
    marks = [(finding.site, finding.label), *((mark.site, mark.label) for mark in finding.related)]
    return [
        f"  message: {finding.message}",
        *(f"  at {site.file}:{site.line}:{site.column + 1}: {label}".rstrip() for site, label in marks if site),
        *(f"  note: {note}" for note in finding.notes),
        f"  help: {finding.fix}",
    ]


if __name__ == "__main__":
    for path, report in SNAPSHOTS.items():
        path.write_text(as_text(report()), encoding="utf-8")
