"""The means and spreads by which a trial standardises the data."""

import torch

from gradwhy.observe.torch.trials.moments import Moments


def test_an_empty_batch_adds_nothing():
    """As when a mask has picked no targets."""
    batch = torch.tensor([[1.0, 10.0], [3.0, 30.0]])
    moments = Moments(batch[:0])
    for each in (batch[:0], batch, batch[:0]):
        moments.add(each)
    assert (moments.means.tolist(), moments.spreads.tolist()) == ([2, 20], [1, 10])
