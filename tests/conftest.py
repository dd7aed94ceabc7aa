import gc

import pytest

from gradwhy import errors


@pytest.fixture(autouse=True)
def bugs_are_raised(monkeypatch):
    """The product goes on after a bug in a rule, which a test that expects no finding would take for a pass."""
    monkeypatch.setattr(errors, "UNFORESEEN", ())


def pytest_collection_finish():
    """All that has been imported stays to the end, so no full collection need walk it again."""
    gc.collect()
    gc.freeze()
