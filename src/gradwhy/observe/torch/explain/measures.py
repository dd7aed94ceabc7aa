"""The figures of one share of a gradient."""

import math

import torch
from torch import Tensor

from gradwhy.observe.common.tables import Sums
from gradwhy.observe.torch import private, probes


def dot(first: Tensor, second: Tensor) -> float:
    values = [probes.plain(tensor.to_dense()) for tensor in (first, second)]
    if values[0] is None or values[1] is None or values[0].shape != values[1].shape:
        return math.nan
    dtype = torch.promote_types(values[0].dtype, torch.float32)
    return torch.dot(values[0].reshape(-1).to(dtype), values[1].reshape(-1).to(dtype)).item()


def measure(gradient: Tensor, total: Tensor | None) -> Sums:
    norm = probes.norm(private.local_shard(gradient))
    return Sums(norm * norm, math.nan if total is None else dot(gradient, total))
