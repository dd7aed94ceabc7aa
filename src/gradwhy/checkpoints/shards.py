"""A checkpoint in several files, given as its folder or its index."""

import json
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from gradwhy.checkpoints.contents import Checkpoint, Refusal, reading
from gradwhy.checkpoints.safetensors import MAX_HEADER

# In order of preference: a model's folder often has the same weights twice, and optimizer.pt beside them.
_IN_FOLDER = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin")

Reader = Callable[[Path], Checkpoint]


def read_folder(folder: Path, read_file: Reader) -> Checkpoint:
    files = next((found for pattern in _IN_FOLDER if (found := sorted(folder.glob(pattern)))), None)
    if files is None:
        raise Refusal("the folder has no safetensors file, shard index or pytorch_model.bin; name the file itself")
    if files[0].suffix != ".json":
        return _merge(files, read_file)
    if len(files) > 1:
        raise Refusal(f"the folder has several indexes ({', '.join(file.name for file in files)}); name one")
    return read_index(files[0], read_file)


def read_index(index: Path, read_file: Reader) -> Checkpoint:
    with reading(index):
        if not index.is_file() or index.stat().st_size > MAX_HEADER:
            raise Refusal(f"a shard index is a file of at most {MAX_HEADER >> 20} MiB")
        described = json.loads(index.read_bytes())
        homes = described.get("weight_map") if isinstance(described, dict) else None
        if not isinstance(homes, dict) or not homes:
            raise Refusal("it is JSON, but not a shard index (it has no `weight_map`)")
        shards = sorted(set(homes.values()))
        for shard in shards:
            # Judged by its text, with either kind of slash. Links are followed: the Hugging Face cache is made of them.
            if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
                raise Refusal(f"the shard `{shard}` is outside the index's folder")
        checkpoint = _merge([index.parent / shard for shard in shards], read_file)
        for name, shard in homes.items():
            if name not in checkpoint.entries:
                raise Refusal(f"it lists `{name}`, which `{shard}` does not have")
        return checkpoint


def _merge(files: list[Path], read_file: Reader) -> Checkpoint:
    whole = Checkpoint("")
    for file in files:
        part = read_file(file)
        whole.format = part.format
        for name, entry in part.entries.items():
            whole.add(name, entry)
    return whole
