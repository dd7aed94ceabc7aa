"""Which of many like tests run by default."""

import pytest


def mostly_slow(names, every=5):
    return [pytest.param(name, marks=[pytest.mark.slow] if n % every else []) for n, name in enumerate(names)]
