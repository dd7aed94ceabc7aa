"""A loss that was far lower for a while is told from one that is only noisy."""

import numpy as np

from gradwhy.diagnose.progress import Progress
from gradwhy.evidence import Evidence
from gradwhy.evidence.losses import Curve


def relapse_in(losses):
    curve = Curve(1, None)
    for step, loss in enumerate(losses):
        curve.series.add(step, loss)
    return Progress(Evidence(), curve).since_relapse.first_step


def errors_at_chance():
    """Fifty runs of 300 steps, with batches of 16."""
    return np.random.default_rng(0).chisquare(16, (50, 300)) / 16


def test_noise_is_no_relapse():
    assert not any(map(relapse_in, errors_at_chance()))


def test_a_relapse_is_found_near_its_step():
    steps = np.arange(300)
    for losses in errors_at_chance() * np.where((steps > 20) & (steps < 160), 0.2, 1):
        assert abs(relapse_in(losses) - 160) <= 20
