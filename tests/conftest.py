import gc

import pytest

from gradwhy import errors


@pytest.fixture(autouse=True)
def bugs_are_raised(monkeypatch):
    """The product goes on after a bug in a rule, which a test that expects no finding would take for a pass."""
    monkeypatch.setattr(errors, "UNFORESEEN", ())


@pytest.fixture(params=[{"opening_ops": 0}, pytest.param({}, marks=pytest.mark.slow)], ids=["short", "default"])
def opening(request):
    """Options for the first trace. A real model spends its budget within a few steps, and a toy only after hundreds."""
    return request.param


def pytest_collection_finish():
    """All that has been imported stays to the end, so no full collection need walk it again."""
    gc.collect()
    gc.freeze()
