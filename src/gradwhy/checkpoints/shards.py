"""A checkpoint in several files, each with some of its tensors."""

import json
from collections.abc import Callable
from pathlib import Path

from gradwhy.checkpoints.contents import Checkpoint
from gradwhy.checkpoints.files import Refusal, file_within, reading
from gradwhy.checkpoints.safetensors import MAX_HEADER

Reader = Callable[[Path], Checkpoint]


def read_index(index: Path, read_file: Reader) -> Checkpoint:
    with reading(index):
        if not index.is_file() or index.stat().st_size > MAX_HEADER:
            raise Refusal(f"a shard index is a file of at most {MAX_HEADER >> 20} MiB")
        described = json.loads(index.read_bytes())
        weight_map = described.get("weight_map") if isinstance(described, dict) else None
        if not isinstance(weight_map, dict) or not weight_map:
            raise Refusal("it is JSON, but not a shard index (it has no `weight_map`)")
        checkpoint = merge([file_within(index.parent, shard) for shard in sorted(set(weight_map.values()))], read_file)
        checkpoint.count_as_weights(weight_map)
        for name, shard in weight_map.items():
            if name not in checkpoint.entries:
                raise Refusal(f"it lists `{name}`, which `{shard}` does not have")
        return checkpoint


def merge(files: list[Path], read_file: Reader) -> Checkpoint:
    whole = Checkpoint("", files=set(files))
    for file in files:
        part = read_file(file)
        whole.format = part.format
        for name, entry in part.weights().items():
            whole.add(f"{file.name} {name}" if name.startswith("(") else name, entry)
        for name, entry in part.aside.items():
            whole.add(name, entry, aside_under=part.keys[name])
    return whole
