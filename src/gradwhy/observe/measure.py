"""What an observer must be able to measure, and the forms in which it hands the results over."""

import functools
import math
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gradwhy.evidence import Parameter
from gradwhy.store.buffer import Copy

SUBSET_SIZE = 1024
BUCKETS = 1021  # a prime, so that rows of any width fall into different ones
SUM_BOUNDS = (1e-2, 1e-3, 1e-4, 1e-5)  # the scale on which a small sum is recorded, as a share of its largest part
_INTEGERS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}

# A framework's own, or a handle on one. A weight has `requires_grad`, `is_leaf` and `grad`, which mean what torch's do.
Tensor = Any


@functools.lru_cache(maxsize=4096)
def subset_stride(count: int, size: int = SUBSET_SIZE) -> int:
    stride = -(-count // size)
    while math.gcd(stride, count) != 1:  # or it would meet the same few columns
        stride += 1
    return stride


def widened(values: NDArray[Any]) -> NDArray[Any]:
    """A copy, in at least single precision."""
    is_wide = values.dtype.char in "fd"
    return values.copy() if is_wide else values.astype(np.promote_types(values.dtype, np.float32))


def subset_of(flat: NDArray[Any]) -> NDArray[Any]:
    return widened(flat[:: subset_stride(flat.size)])


def largest_in(flat: NDArray[Any]) -> float:
    """`argmin` and `argmax` find a NaN too, and start in a fifth of the time of `min` and `max`."""
    low, high = -flat.item(flat.argmin()), flat.item(flat.argmax())
    return (low if low > high else high) + 0.0  # type: ignore[no-any-return]


class Work:
    """Elements measured, with a fixed charge for each tensor. It is what a trace is billed."""

    def __init__(self) -> None:
        self._elements = 0

    def add(self, elements: int) -> None:
        self._elements += 1000 + elements

    def take(self) -> int:
        elements, self._elements = self._elements, 0
        return elements


class Fingerprint(Struct, eq=False, gc=False):
    """Evenly spread elements say how far a tensor moved; a checksum of all its bits says whether it did."""

    values: NDArray[Any]
    checksum: int

    @classmethod
    def of(cls, flat: NDArray[Any]) -> "Fingerprint":
        integers = _INTEGERS[flat.itemsize]
        return cls(subset_of(flat), int(np.add.reduce(flat.view(integers), None, integers)))

    def same(self, other: "Fingerprint") -> bool:
        return self.checksum == other.checksum and self.values.tobytes() == other.values.tobytes()

    def move_from(self, old: "Fingerprint") -> float:
        """The largest change among the sampled elements, relative to the largest of them."""
        if self.values.shape != old.values.shape:
            return 1.0
        with np.errstate(all="ignore"):
            change = np.abs(self.values - old.values)
            move = float(np.fmax.reduce(change) / np.abs(self.values[np.isfinite(self.values)]).max(initial=1e-30))
        return move if math.isfinite(move) else 1.0


class Measures(Protocol):
    """None means that a tensor cannot be measured. Nothing here changes a tensor, a graph or any random state."""

    work: Work

    def describe(self, tensor: Tensor, record: Parameter, /) -> None:
        """Fill in its shape, its dtype and what kind of tensor it is."""

    def in_forward(self) -> bool:
        """Whether a model is being called."""

    def is_declared(self, tensor: Tensor, /) -> bool:
        """Whether it is of the framework's parameter class."""

    def count(self, tensor: Tensor, /) -> int:
        """The elements that this process holds: none, before a lazy layer's first call."""

    def size_in_bytes(self, tensor: Tensor, /) -> int: ...

    def on_host(self, tensor: Tensor, /) -> bool:
        """Whether reading it waits for no device."""

    def anchor(self, tensor: Tensor, /) -> object:
        """What keeps its values alive."""

    def version(self, tensor: Tensor, /) -> int:
        """It rises whenever a backward, or an op in place, writes to the tensor."""

    def largest(self, tensor: Tensor, /) -> float | None:
        """The largest magnitude. A norm would underflow on tiny gradients and overflow in half precision."""

    def norm(self, tensor: Tensor, /) -> float:
        """The Euclidean norm: infinity if any element is not finite, and NaN if it cannot be measured."""

    def fingerprint(self, tensor: Tensor, /) -> Fingerprint | None: ...

    def subset(self, tensor: Tensor, /) -> NDArray[Any] | None:
        """The elements that a fingerprint holds."""

    def elements(self, tensor: Tensor, /) -> NDArray[Any] | None:
        """All of them, flat, in at least single precision."""

    def buckets(self, tensor: Tensor, /) -> NDArray[Any] | None:
        """Sums of every 1,021st element. A change in a few scattered elements moves these by about as much."""

    def copy(self, tensor: Tensor, /) -> Copy | None:
        """An exact one on the CPU, in memory of numpy's own."""


def bounds_above(bounds: tuple[float, ...], part: float, whole: float) -> tuple[float, ...]:
    """Of these falling bounds, those that `part / whole` does not exceed."""
    if part > bounds[0] * whole:  # as at nearly every step
        return ()
    return tuple(bound for bound in bounds if part <= bound * whole)
