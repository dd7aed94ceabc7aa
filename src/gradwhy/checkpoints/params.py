"""What MXNet writes: a list of arrays, each with a header of its own, and then a list of names."""

import io
import math
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import IO

from gradwhy.checkpoints.contents import MAX_NAME, MAX_TENSORS, Checkpoint, Entry, Tensor, Unread
from gradwhy.checkpoints.dtypes import DTYPES, DType
from gradwhy.checkpoints.files import Refusal, region_of

MAGIC = (0x112).to_bytes(8, "little") + bytes(8)

_WIDE_SHAPES, _STORAGE_TYPES, _NUMPY_SHAPES = 0xF993FAC8, 0xF993FAC9, 0xF993FACA  # what each version brought
_TYPES = "float32 float64 float16 uint8 int32 int8 int64 bool int16 uint16 uint32 uint64 bfloat16"
_BY_NUMBER = {number: DTYPES[name] for number, name in enumerate(_TYPES.split())}
_STATISTIC = re.compile(r"^aux:|[._](running|moving)_(mean|var)$")


def read(path: Path, file: IO[bytes]) -> Checkpoint:
    file.seek(len(MAGIC))
    stream = _Stream(path, file)
    count = stream.number("Q")
    if count > MAX_TENSORS:
        raise Refusal(f"it claims {count:,} arrays, and the limit is {MAX_TENSORS:,}")
    entries = [_entry(stream) for _ in range(count)]
    named = stream.number("Q")
    if named not in (0, count):
        raise Refusal(f"it is corrupt (it has {count:,} arrays and {named:,} names)")
    checkpoint = Checkpoint("mxnet")
    for index, entry in enumerate(entries):
        name = stream.name() if named else str(index)
        if isinstance(entry, Tensor) and _STATISTIC.search(name):
            entry = replace(entry, statistic=True)
        checkpoint.add(name[4:] if name.startswith(("arg:", "aux:")) else name, entry)
    checkpoint.account_for(path, file.tell())
    return checkpoint


class _Stream:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path = path
        self._file = file

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise Refusal("it is truncated (it ends before its last name)")
        return data

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self._read(struct.calcsize(f"<{code}")))[0])

    def name(self) -> str:
        length = self.number("Q")
        if length > 4 * MAX_NAME:
            raise Refusal(f"it has a name of over {MAX_NAME} characters")
        return self._read(length).decode(errors="backslashreplace")

    def sizes(self, count: int, code: str) -> tuple[int, ...]:
        if not 0 <= count <= 32:
            raise Refusal(f"it is corrupt (an array claims {count:,} dimensions)")
        return tuple(self.number(code) for _ in range(count))

    def shape(self) -> tuple[int, ...] | None:
        """None if it is not known."""
        count = self.number("i")
        if count == -1:
            return None
        shape = self.sizes(count, "q")
        return None if -1 in shape else shape

    def dtype(self) -> DType:
        number = self.number("i")
        if number not in _BY_NUMBER:  # with no size for it, the next array cannot be found
            raise Refusal(f"it has an array of an unknown type, number {number}")
        return _BY_NUMBER[number]

    def tensor(self, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        """Notes where the values are, and moves on past them."""
        region = region_of(self._path, self._file.tell(), math.prod(shape) * dtype.size)
        self._file.seek(region.size, io.SEEK_CUR)
        return Tensor(region, dtype, shape)


def _entry(stream: _Stream) -> Entry:
    version = stream.number("I")
    storage = stream.number("i") if version in (_STORAGE_TYPES, _NUMPY_SHAPES) else 0
    if storage not in (0, 1, 2):  # dense, row-sparse and CSR, which have that many arrays of indices
        raise Refusal(f"it has an array with an unknown kind of storage, number {storage}")
    stored_shape = stream.shape() if storage else None
    versioned = version in (_WIDE_SHAPES, _STORAGE_TYPES, _NUMPY_SHAPES)
    shape = stream.shape() if versioned else stream.sizes(version, "I")  # the first files began with the shape
    if shape is None or (not shape and version != _NUMPY_SHAPES):  # before `mx.np`, there were no scalars
        return Unread("an array with no values")
    stream.number("q")  # the device that it was on
    dtype = stream.dtype()
    if not storage:
        return stream.tensor(dtype, shape)
    indices = [(stream.dtype(), stream.shape()) for _ in range(storage)]
    for part_dtype, part_shape in [(dtype, stored_shape), *indices]:
        stream.tensor(part_dtype, part_shape or (0,))
    return Unread("a sparse tensor")
