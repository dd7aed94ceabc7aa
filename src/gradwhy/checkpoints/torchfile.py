"""What `torch.save` writes: a zip archive, or the legacy format of before torch 1.6."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

from gradwhy.checkpoints import nesting, pickles
from gradwhy.checkpoints.archive import Archive
from gradwhy.checkpoints.contents import SAVE_INSTEAD, Checkpoint, Entry, Refusal, Region, Tensor, Unread, region_of
from gradwhy.checkpoints.dtypes import DTYPES
from gradwhy.checkpoints.pickles import Placeholder

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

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
_WRAPPERS = ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
_UNREAD = {
    "qtensor": "a quantized tensor",
    "sparse_tensor": "a sparse tensor",
    "nested_tensor": "a nested tensor",
    "meta_tensor_no_storage": "a meta tensor",
}


def pickle_in(archive: Archive) -> str | None:
    return next((name for name in archive.members if name.partition("/")[2] == "data.pkl"), None)


def read_zip(archive: Archive, pickle: str) -> Checkpoint:
    folder = pickle.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.members:
        raise Refusal(f"it is a TorchScript archive, which is a program; {SAVE_INSTEAD}")
    big_endian = f"{folder}byteorder" in archive.members and archive.head(f"{folder}byteorder", 8) == b"big"
    with archive.region(pickle).open_at(0) as file:
        saved, _ = pickles.load(io.BufferedReader(file))  # type: ignore[type-var]  # small reads are slow in zipfile
    return nesting.collect(
        saved, partial(_entry, lambda key: archive.region(f"{folder}data/{key}", big_endian)), "torch"
    )


def read_legacy(path: Path, file: IO[bytes]) -> Checkpoint:
    for _ in ("magic number", "version", "system"):
        pickles.load(file)
    saved, references = pickles.load(file)
    sizes = {_text(ref.id[2]): DTYPES[_storage_type(ref.id)].size for ref in references if ref.id[0] == "storage"}
    keys, _ = pickles.load(file)
    regions = {}
    for key in map(_text, keys):
        size = int.from_bytes(file.read(8), "little") * sizes.pop(key)
        regions[key] = region_of(path, file.tell(), size)
        file.seek(size, io.SEEK_CUR)
    return nesting.collect(saved, partial(_entry, regions.__getitem__), "torch-legacy")


def _text(key: Any) -> str:
    if not isinstance(key, str) or len(key) > 100:
        raise Refusal("it is corrupt (a storage has no name)")
    return key


def _storage_type(storage: Any) -> str:
    kind = storage[1].name.rpartition(".")[2].removesuffix("Storage")
    if kind not in _STORAGES:
        raise Refusal(f"it has an unknown kind of storage, `{storage[1].name}`")
    return _STORAGES[kind]


def _entry(region: Callable[[str], Region], call: Placeholder) -> Entry | None:
    """The tensor that torch would have built from this call, if any."""
    module, _, kind = call.name.partition("._rebuild_")
    if module not in ("torch._utils", "torch._tensor") or not call.arguments:
        return None
    if kind in _WRAPPERS:
        return _entry(region, call.arguments[0])
    if kind in ("from_type", "from_type_v2"):  # a subclass, or a tensor with attributes
        return _entry(region, Placeholder(call.arguments[0].name, call.arguments[2]))
    if kind not in ("tensor", "tensor_v2", "tensor_v3"):
        return Unread(_UNREAD.get(kind, "a tensor subclass"))
    reference, offset, shape, strides, *rest = call.arguments[:8]
    storage = reference.id
    name = rest.pop(2).name.removeprefix("torch.") if kind == "tensor_v3" else _storage_type(storage)
    if name not in DTYPES:
        return Unread(f"a tensor of type {name}")
    if len(storage) > 5 and storage[5]:  # torch before 0.4 had views of storages
        offset = int(offset) + int(storage[5][1])
    flags = rest[2] if len(rest) > 2 and rest[2] else {}
    dtype = DTYPES[name]
    return Tensor(
        region(_text(storage[2])),
        dtype,
        tuple(shape[:33]),
        tuple(strides[:33]),
        int(offset) * dtype.size,
        conjugate=bool(flags.get("conj")),
        negative=bool(flags.get("neg")),
    )
