"""Element types, under torch's names, with those that numpy lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str
    stored: str  # the numpy type that holds the bits
    decode: Callable[[Array], Array] = np.asarray
    epsilon: float = 0.0  # the gap between 1 and the next number
    tiny: float = 0.0  # the smallest number above 0

    @property
    def size(self) -> int:
        return np.dtype(self.stored).itemsize


def _native(name: str) -> DType:
    if np.dtype(name).kind not in "fc":
        return DType(name, name)
    limits = np.finfo(name)
    return DType(name, name, epsilon=float(limits.eps), tiny=float(limits.smallest_subnormal))


def _float8(name: str, digits: int, bias: int, special: dict[int, float]) -> DType:
    codes = np.arange(256)
    exponent, fraction = (codes & 127) >> digits, codes % 2**digits / 2**digits
    table = np.where(codes > 127, -1, 1) * (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    table[list(special)] = list(special.values())
    return DType(name, "uint8", table.take, 2.0**-digits, float(table[1]))


def _complex32(bits: Array) -> Array:
    return bits.view(np.float16).astype(np.float32).view(np.complex64)


_NATIVE = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_E5M2_SPECIAL = {124: np.inf, 252: -np.inf} | dict.fromkeys([125, 126, 127, 253, 254, 255], np.nan)

DTYPES = {
    dtype.name: dtype
    for dtype in [
        *map(_native, _NATIVE.split()),
        DType("bool", "uint8"),
        DType("bfloat16", "uint16", lambda bits: (bits.astype(np.uint32) << 16).view(np.float32), 2.0**-7, 2.0**-133),
        DType("complex32", "uint32", _complex32, 2.0**-10, 2.0**-24),
        _float8("float8_e4m3fn", 3, 7, {127: np.nan, 255: np.nan}),
        _float8("float8_e4m3fnuz", 3, 8, {128: np.nan}),
        _float8("float8_e5m2", 2, 15, _E5M2_SPECIAL),
        _float8("float8_e5m2fnuz", 2, 16, {128: np.nan}),
        DType("float8_e8m0fnu", "uint8", np.append(2.0 ** np.arange(-127, 128), np.nan).take, 1.0, 2.0**-127),
    ]
}
