"""The tensor or array that loading a pickle would have built from one of its calls."""

import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradwhy.checkpoints.contents import MAX_TOKEN, Entry, Tensor, Unread, column_major_strides
from gradwhy.checkpoints.dtypes import DTYPES
from gradwhy.checkpoints.files import Refusal, Region
from gradwhy.checkpoints.pickles import Placeholder, Reference

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_UNREAD = {
    "qtensor": "a quantized tensor",
    "sparse_tensor": "a sparse tensor",
    "nested_tensor": "a nested tensor",
    "meta_tensor_no_storage": "a meta tensor",
}
_SHARD = "one rank's part of a sharded tensor; save with `torch.distributed.checkpoint`"


@dataclass(frozen=True)
class Built:
    entry: Entry | None  # None for text and numbers
    attributes: Any = None  # which may hold more tensors
    parameter: bool = False
    requires_grad: bool = False
    token: bool = False  # a few bytes, such as a date


def tensor_of(value: Any) -> Built | None:
    """None for a container, or any other object."""
    if isinstance(value, Entry):
        return Built(value)
    if isinstance(value, Reference):
        return Built(Unread("a storage with no tensor") if value.region else Unread("data kept outside the file"))
    if (data := _bytes(value)) is not None:
        raw = Tensor(_held(data), DTYPES["uint8"], (len(data),), opaque=True)
        return Built(raw if data else None, token=len(data) <= MAX_TOKEN)
    if not isinstance(value, Placeholder) or not value.arguments:
        return None
    return _from_numpy(value) if value.name.startswith("numpy.") else _from_torch(value)


def storage_type(storage: Any) -> str:
    kind = storage[1].name.rpartition(".")[2].removesuffix("Storage")
    if kind not in _STORAGES:
        raise Refusal(f"it has an unknown kind of storage, `{storage[1].name}`")
    return _STORAGES[kind]


def _from_torch(call: Placeholder) -> Built | None:
    module, _, kind = call.name.partition("._rebuild_")
    if module not in ("torch._utils", "torch._tensor"):
        return None
    if kind in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor", "device_tensor_from_numpy"):
        inner = tensor_of(call.arguments[0]) or Built(Unread("a tensor subclass"))
        attributes = call.arguments[3] if kind == "parameter_with_state" else inner.attributes
        return replace(inner, attributes=attributes, parameter=kind.startswith("parameter"))
    if kind in ("from_type", "from_type_v2"):  # a subclass, or a tensor with attributes
        function, subclass, arguments, attributes = call.arguments
        if subclass.name.endswith((".DTensor", ".ShardedTensor")):
            return Built(Unread(_SHARD))
        inner = tensor_of(Placeholder(function.name, arguments)) or Built(Unread("a tensor subclass"))
        return inner if isinstance(inner.entry, Unread) else replace(inner, attributes=attributes)
    if kind not in ("tensor", "tensor_v2", "tensor_v3"):
        return Built(Unread(_UNREAD.get(kind, "a tensor subclass")))
    reference, offset, shape, strides, *rest = call.arguments[:8]
    storage = reference.id
    name = rest.pop(2).name.removeprefix("torch.") if kind == "tensor_v3" else storage_type(storage)
    if name not in DTYPES:
        return Built(Unread(f"a tensor of type {name}"))
    if len(storage) > 5 and storage[5]:  # torch before 0.4 had views of storages
        offset = int(offset) + int(storage[5][1])
    flags = rest[2] if len(rest) > 2 and rest[2] else {}
    dtype, conjugate, negative = DTYPES[name], bool(flags.get("conj")), bool(flags.get("neg"))
    layout = tuple(shape[:33]), tuple(strides[:33]), int(offset) * dtype.size
    tensor = Tensor(reference.region, dtype, *layout, conjugate=conjugate, negative=negative)
    return Built(tensor, requires_grad=bool(rest and rest[0]))


def _from_numpy(call: Placeholder) -> Built | None:
    if call.name.endswith(".multiarray.scalar"):
        return Built(None)
    if call.name.endswith(".multiarray._reconstruct"):
        shape, described, column_major, data = call.state[-4:]
    elif call.name.endswith("._frombuffer") and call.arguments[3] in ("C", "F"):
        data, described, shape = call.arguments[:3]
        column_major = call.arguments[3] == "F"
    else:
        return None
    if isinstance(data, list):  # an array of objects
        return Built(None, data)
    code = described.arguments[0]
    if is_text(code[0], described.state[5]):
        return Built(None)
    raw = data.encode("latin-1") if isinstance(data, str) else _bytes(data)  # Python 2 wrote bytes as text
    if raw is None or code[0] not in "biufc" or np.dtype(code[:3]).name not in DTYPES:
        return Built(Unread(f"an array of type {code:.20}"))
    shape = tuple(shape[:33])
    strides = column_major_strides(shape) if column_major else None
    tensor = Tensor(_held(raw, described.state[1] == ">"), DTYPES[np.dtype(code[:3]).name], shape)
    return Built(replace(tensor, strides=strides))


def is_text(kind: str, item_size: int) -> bool:
    """Of a numpy type; dates count. Long strings of bytes do not, because one may be a whole file."""
    return kind in "UMm" or (kind == "S" and item_size <= MAX_TOKEN)


def _bytes(value: Any) -> bytes | bytearray | None:
    if isinstance(value, Placeholder) and value.name in ("__builtin__.bytes", "builtins.bytes") and not value.arguments:
        return b""
    return value if isinstance(value, bytes | bytearray) else None


def _held(data: bytes | bytearray, big_endian: bool = False) -> Region:
    return Region(None, len(data), lambda offset: io.BytesIO(data[offset:]), big_endian)
