from pathlib import Path

import pytest
from harness import answer, check_answer, check_healthy, one_in, run_case

CASES = sorted(path.parent for path in Path(__file__).with_name("cases").glob("*/case.toml"))
FAULTY = [case for case in CASES if not answer(case).get("healthy")]


@pytest.mark.parametrize("case", one_in(6, CASES), ids=lambda case: case.name)
def test_answer(case):
    check_answer(case, run_case(case))


@pytest.mark.slow
@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case.name)
def test_fixed_twin_raises_no_alarm(case):
    check_healthy(run_case(case, fixed=True), answer(case).get("idle", ()))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_answer_after_the_shortest_opening_trace_and_output_unchanged(case):
    """These scripts are so small that the opening trace covers most of them. A real model's covers three steps."""
    watched, bare = run_case(case, opening_ops=0), run_case(case, watched=False)
    check_answer(case, watched)
    assert (watched.stdout, watched.error) == (bare.stdout, bare.error)
