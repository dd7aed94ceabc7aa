import pytest

from gradwhy.diagnose import context


@pytest.fixture(autouse=True)
def bugs_are_raised(monkeypatch):
    """The product goes on after a bug in a rule, which a test that expects no finding would take for a pass."""
    monkeypatch.setattr(context, "UNFORESEEN", ())
