"""What is asked of every case when it really runs."""

from answers import answer, check_answer
from harness import run_case
from snapshots import stored


def faulty(cases):
    return [case for case in cases if not answer(case).get("healthy")]


def _alarms(outcome):
    return [(finding.code, finding.level, finding.site.line) for finding in outcome.alarms]


def check_live(case):
    """These scripts are so small that the default opening trace covers most of them. A real model's covers 3 steps."""
    default, shortest = run_case(case), run_case(case, opening_ops=0)
    check_answer(case, default)
    check_answer(case, shortest)
    assert _alarms(default) == _alarms(stored(case)), f"run `python3 tasks.py evidence {case.name}`"
    return default, shortest
