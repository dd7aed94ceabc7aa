"""The shortcuts with which small tensors are measured give what torch's own ops would."""

import math

import pytest
import torch

from gradwhy.observe.torch import measure

LAYOUTS = {
    "small": lambda: torch.randn(7, 5),
    "large": lambda: torch.randn(100, 50),
    "double": lambda: torch.randn(7, 5, dtype=torch.float64),
    "bfloat16": lambda: torch.randn(7, 5, dtype=torch.bfloat16),
    "transposed": lambda: torch.randn(5, 7).T,
    "amid NaN": lambda: torch.full((9, 5), math.nan)[1:-1].normal_(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf, -1e30, 1e30])
@pytest.mark.parametrize("index", [0, -1])
def test_one_odd_element_is_seen(layout, value, index):
    tensor = LAYOUTS[layout]()
    tensor[index, index] = value
    assert measure.largest(tensor) == pytest.approx(tensor.abs().max().item(), nan_ok=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [0.0, -0.0, 1e-30, math.nan])
@pytest.mark.parametrize("index", [0, -1])
def test_a_tensor_is_zero_only_if_every_element_is(layout, value, index):
    tensor = LAYOUTS[layout]().zero_()
    tensor[index, index] = value
    assert measure.is_zero(tensor) == (value == 0)
