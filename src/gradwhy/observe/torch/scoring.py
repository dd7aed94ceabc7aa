"""Measure one call of a loss function: its targets, its score, and what kind of values it was given."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwhy.evidence.losses import Kind, Trait
from gradwhy.evidence.setup import Input
from gradwhy.observe.collectors import targets
from gradwhy.observe.collectors.targets import Array, Targets
from gradwhy.observe.torch import measure

ROWS = 16  # of a prediction, to see what kind of values it holds
ROUNDING = 0.03  # of a sum in bfloat16


class Batch(NamedTuple):
    targets: Targets
    score: float
    traits: list[Trait]


def is_readable(tensor: Tensor) -> bool:
    ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout is torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_meta or tensor.is_complex() or tensor.is_quantized)


def _numpy(tensor: Tensor) -> Array:
    return Tensor.detach(tensor).to("cpu", copy=True).double().numpy()


def _rows(tensor: Tensor) -> Array:
    """A row for each sample, with as many of its elements as are worth reading."""
    rows = Tensor.detach(tensor).reshape(_samples(tensor), -1)
    down, across = targets.strides(*rows.shape)
    return _numpy(rows[::down, ::across])


def _samples(tensor: Tensor) -> int:
    return len(tensor) if tensor.dim() else 1


def span(tensor: Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(Tensor.detach(tensor)) if tensor.numel() else (0.0, 0.0)
    return float(low), float(high)


def described(tensor: Tensor) -> Input:
    values = measure.subset(tensor)
    mean, spread = (0.0, 0.0) if values is None else (values.mean(dtype=float), values.std(dtype=float))
    return Input(None, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), float(mean), float(spread))


def _along(tensor: Tensor, axis: int) -> Array:
    """Some whole vectors along an axis."""
    moved = Tensor.detach(tensor).movedim(axis, -1)
    while moved.dim() > 2:
        moved = moved[:, 0] if len(moved) >= ROWS else moved[0]
    return _numpy(moved[:ROWS] if moved.dim() == 2 else moved[None])


def _is_distribution(vectors: Array) -> bool:
    """A row of zeros is padding."""
    sums = vectors.sum(1)
    return bool(vectors.min() >= 0 and sums.any() and (abs(sums[sums != 0] - 1) < ROUNDING).all())


def _prediction_traits(prediction: Tensor, axis: int) -> list[Trait]:
    vectors = _along(prediction, axis)
    with np.errstate(all="ignore"):
        probabilities = vectors.shape[1] > 1 and _is_distribution(vectors)
        seen: dict[Trait, object] = {
            "probabilities": probabilities,
            "positive": vectors.max() > ROUNDING or probabilities,
            "unnormalised": (abs(np.exp(vectors).sum(1) - 1) > 3 * ROUNDING).any(),
        }
    return [trait for trait, holds in seen.items() if holds]


def _score(total: float | None, count: float, options: Mapping[str, Any]) -> float:
    averaged = (
        options.get("reduction", "mean") == "mean" if options.get("size_average") is None else options["size_average"]
    )
    averaged = averaged and options.get("reduce") is not False
    return math.nan if total is None or not count else total if averaged else total / count


def regression(kind: Kind, prediction: Tensor, target: Tensor, width: float = 1.0) -> Batch | None:
    prediction, target = torch.broadcast_tensors(prediction, target)
    if not target.numel():
        return None
    rows = _rows(target)
    batch = targets.of_values(kind, rows, _samples(target), target.numel(), width)
    with np.errstate(all="ignore"):
        return Batch(batch, batch.error(_rows(prediction) - rows), [])


def binary(target: Tensor, total: float | None, options: Mapping[str, Any]) -> Batch | None:
    if not target.numel():
        return None
    given = (options.get(name) for name in ("weight", "pos_weight"))
    weight, positive = (1.0 if factor is None else _rows(factor.expand_as(target)) for factor in given)
    batch = targets.of_binary(_rows(target), _samples(target), target.numel(), weight, positive)
    return Batch(batch, _score(total, batch.count, options), [])


def complements(first: Tensor, second: Tensor) -> Tensor | None:
    """The targets, if these are `y` and `1 - y`, whatever their signs."""
    matches = first.shape == second.shape and first.numel() and np.allclose(abs(_rows(first)) + abs(_rows(second)), 1)
    return first.float().abs() if matches else None


def _counts(labels: Tensor, classes: int, ignored: int | None = None) -> Array:
    values = Tensor.detach(labels).to("cpu", torch.int64, copy=True).numpy().reshape(-1)
    counted = values[(values != ignored) & (values >= 0) & (values < classes)]
    return np.bincount(counted, minlength=classes).astype(float)


def _soft_counts(target: Tensor, axis: int) -> Array:
    others = [other for other in range(target.dim()) if other != axis % target.dim()]
    return abs(_numpy(target.sum(others, dtype=torch.float32) if others else target))


def classes(prediction: Tensor, target: Tensor, total: float | None, options: Mapping[str, Any]) -> Batch | None:
    if not prediction.numel():
        return None
    axis = min(1, prediction.dim() - 1)
    traits, is_soft = _prediction_traits(prediction, axis), target.is_floating_point()
    if is_soft and not _is_distribution(_along(target, axis)) and target.any():
        traits.append("targets-last" if _is_distribution(_along(target, -1)) else "targets-unnormalised")
    ignored = options.get("ignore_index", -100)
    counts = _soft_counts(target, axis) if is_soft else _counts(target, prediction.shape[axis], ignored)
    weight = 1.0 if options.get("weight") is None else _numpy(options["weight"])
    batch = targets.of_classes(counts, _samples(target) if axis else 1, weight, options.get("label_smoothing", 0.0))
    if is_soft and batch.count:
        batch.count = target.numel() // len(counts)
    return Batch(batch, _score(total, batch.count, options), traits)


def picked(classes: int, labels: Tensor, total: float | None) -> Batch:
    batch = targets.of_classes(_counts(labels, classes), _samples(labels))
    return Batch(batch, -_score(total, batch.count, {"reduction": "sum"}), [])


def soft(target: Tensor, total: float | None) -> Batch | None:
    """Only if the weights are a distribution, or its negative: an entropy or a policy's loss has the same form."""
    axes = (axis for axis in (-1, 1)[: target.dim()] if target.numel() and _is_distribution(abs(_along(target, axis))))
    if (axis := next(axes, None)) is None:
        return None
    batch = targets.of_classes(_soft_counts(target, axis), _samples(target))
    return Batch(batch, abs(_score(total, batch.count, {"reduction": "sum"})), [])


def divergence(prediction: Tensor, target: Tensor, as_logarithms: bool) -> Batch | None:
    if not (prediction.numel() and prediction.dim() and target.numel()):
        return None
    low, high = span(target)
    traits = _prediction_traits(prediction, -1)
    traits += ["targets-unlike"] * (high > ROUNDING if as_logarithms else low < -ROUNDING)
    return Batch(Targets("divergence", np.empty(0), _samples(target), _samples(target), low, high), math.nan, traits)
