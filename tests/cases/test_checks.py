"""Every case for `gradwhy check`, live."""

import pytest
from answers import check_answer, check_healthy
from checking import study_case
from live import faulty
from paths import cases
from snapshots import outcome_of

pytestmark = pytest.mark.slow
ALL = cases("experiments")


@pytest.mark.parametrize("case", ALL, ids=lambda case: case.name)
def test_the_answer_of_a_check(case):
    check_answer(case, outcome_of(study_case(case)))


@pytest.mark.parametrize("case", faulty(ALL), ids=lambda case: case.name)
def test_a_check_of_the_fixed_twin_raises_no_alarm(case):
    check_healthy(outcome_of(study_case(case, fixed=True)))
