import pytest
from accelerate.state import AcceleratorState


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """These tests exist to run the real libraries, so a skip is a failure."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps one configuration for the whole process, which a fork would inherit from the test before."""
    AcceleratorState._reset_state(reset_partial_state=True)
