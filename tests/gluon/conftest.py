import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """These tests exist to run the real MXNet, so a skip is a failure."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report
