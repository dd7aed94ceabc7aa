"""Where each weight's values came from, as far as that was seen or the values show."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from torch import Tensor

from gradwhy.observe.registry import Weight
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import measure, private
from gradwhy.observe.tracker import Pair

ROUNDING = 1.004  # of a bound, in bfloat16
MAX_HEAD = 1 << 22  # elements
RARE = 1e-6  # the chance that a uniform draw stays as far below its bound
CHANCE = 5  # standard errors


@dataclass
class Load:
    where: CallStack
    used: bool = False  # one of its layers has run since


class Origin(Struct, gc=False):
    kind: Literal["drawn", "loaded", "copied"]
    load: Load | None = None
    size: float | None = None  # the largest value that was drawn, which shows a later write that was not traced


Origins = weakref.WeakKeyDictionary[Weight, Origin]


is_pretrained = private.filled_by_transformers


def drawn(tensor: Tensor) -> Origin:
    may_be_head = tensor.dim() > 1 and tensor.numel() <= MAX_HEAD
    return Origin("drawn", size=measure.largest(tensor) if may_be_head else None)


def is_as_drawn(origin: Origin, matrix: Tensor) -> bool:
    return origin.size is not None and math.isclose(origin.size, measure.largest(matrix) or 0.0, rel_tol=ROUNDING - 1)


def is_untouched(origins: Origins, weight: Weight) -> bool:
    """It was not seen to be loaded, copied or trained."""
    origin = origins.get(weight)
    return not weight.record.reached and (origin is None or origin.kind == "drawn")


def was_there_before(weight: Weight) -> bool:
    """It was built before watching began."""
    return not weight.where.stack and weight.where.library is None


def by_layer(pairs: Iterable[Pair]) -> list[dict[str, Tensor]]:
    """Each module's own tensors, by their names in it."""
    layers: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor, weight in pairs:
        path, _, name = weight.record.path.rpartition(".")
        layers[path][name] = tensor
    return [layer for layer in layers.values() if "weight" in layer and measure.count(layer["weight"])]


def looks_new(layer: dict[str, Tensor], drawn: bool) -> bool:
    """Training leaves no bias at exactly zero, and soon takes a weight past the bound of torch's own initialiser."""
    matrix, bound = layer["weight"], _bound(layer["weight"])
    bias = measure.largest(layer["bias"]) if "bias" in layer else None
    size = measure.largest(matrix)
    if size is None or (bias or 0.0) > bound:
        return False
    return drawn or bias == 0 or bound * RARE ** (1 / matrix.numel()) < size <= bound


def has_unrelated_rows(matrix: Tensor) -> bool:
    """Random rows are nearly at right angles. Class means and the embeddings of labels are not."""
    values = measure.plain(matrix)
    if values is None or values.dim() < 2 or len(values) < 2:
        return True
    first, second = measure.subset(values[0]), measure.subset(values[1])
    if first is None or second is None:
        return True
    first, second = first.astype(float), second.astype(float)
    return bool((first @ second) ** 2 * first.size <= CHANCE**2 * (first @ first) * (second @ second))


def are_close(one: Tensor, other: Tensor) -> bool:
    """Far closer than two draws of an initialiser."""
    first, second = measure.subset(one), measure.subset(other)
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool(abs(first - second).max() < 0.05 * abs(first).max())


def looks_trained(layer: dict[str, Tensor]) -> bool:
    """No usual initialiser gives a norm uneven scales, or a layer uneven biases past that bound."""
    matrix = layer["weight"]
    vector = matrix if matrix.dim() == 1 else layer.get("bias")
    values = None if vector is None else measure.subset(vector)
    if values is None or values.min() == values.max():
        return False
    return bool(matrix.dim() == 1 or abs(values).max() > _bound(matrix))


def _bound(matrix: Tensor) -> float:
    return ROUNDING / math.sqrt(math.prod(matrix.shape[1:]) or 1)
