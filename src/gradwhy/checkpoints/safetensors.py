"""A safetensors file: the length of a JSON header, the header, and the data."""

import json
from pathlib import Path
from typing import IO

from gradwhy.checkpoints.contents import Checkpoint, Tensor, Unread
from gradwhy.checkpoints.dtypes import DTYPES
from gradwhy.checkpoints.files import Refusal, region_of, whole_numbers

MAX_HEADER = 32 << 20

_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def read(path: Path, file: IO[bytes]) -> Checkpoint:
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER:
        raise Refusal(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER >> 20} MiB")
    header = json.loads(file.read(region_of(path, 8, length).size))
    header.pop("__metadata__", None)
    checkpoint = Checkpoint("safetensors")
    spans: dict[int, int] = {}
    for name, described in header.items():
        start, end = described["data_offsets"]
        whole_numbers(start, end)
        region = region_of(path, 8 + length + start, end - start)
        spans[start] = max(end, spans.get(start, 0))
        if described["dtype"] not in _TYPES:
            checkpoint.add(name, Unread(f"a tensor of type {described['dtype']!s:.20}"))
            continue
        tensor = Tensor(region, DTYPES[_TYPES[described["dtype"]]], tuple(described["shape"]))
        if tensor.size != region.size:
            raise Refusal(f"it is corrupt (the shape of `{name}` does not match its data)")
        checkpoint.add(name, tensor)
    checkpoint.account_for(path, 8 + length + sum(end - start for start, end in spans.items()))
    return checkpoint
