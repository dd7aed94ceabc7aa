"""A folder: the model in it, and every other file there that may hold tensors."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gradwhy.checkpoints import distributed, nesting, shards
from gradwhy.checkpoints.contents import Checkpoint, Unread
from gradwhy.checkpoints.files import Refusal, reading, regular
from gradwhy.checkpoints.shards import Reader
from gradwhy.errors import InputError

_MODELS = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin")  # by preference
_NO_TENSORS = re.compile(
    r"\.(png|jpe?g|gif|webp|pdf|pyc|spm|gradwhy)$|^events\.out\.tfevents\.|(token|piece).*\.model$"
)
_NEVER_TEXT = (".bin", ".ckpt", ".npz", ".params", ".pickle", ".pkl", ".pt", ".pth", ".safetensors")
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x1a]")  # which text does not have


def read(folder: Path, read_file: Reader) -> Checkpoint:
    checkpoint = _model(folder, read_file)
    steps = list(folder.glob("global_step*"))  # DeepSpeed names a subfolder after the step, so two saves never match
    for path in _files(folder):
        if path not in checkpoint.files:
            name = path.relative_to(folder).as_posix()
            name = re.sub(r"^global_step\d+/", "global_step/", name) if len(steps) == 1 else name
            _add(checkpoint, name, path, read_file)
    return checkpoint


def _model(folder: Path, read_file: Reader) -> Checkpoint:
    if (folder / distributed.METADATA).exists():
        return distributed.read(folder)
    if any(folder.glob("*.distcp")):
        raise Refusal("the folder has no `.metadata`: the save did not finish, or was made without collectives")
    files = next((found for pattern in _MODELS if (found := sorted(folder.glob(pattern)))), None)
    if files is None:
        if any(any(folder.glob(f"{below}zero_pp_rank_*_model_states.pt")) for below in ("", "*/")):
            raise Refusal("DeepSpeed ZeRO-3 divided it among its ranks; join the weights with its `zero_to_fp32.py`")
        raise Refusal(
            "the folder has no safetensors file, shard index, pytorch_model.bin or `.metadata`; "
            "name the file or folder that has the model"
        )
    if files[0].suffix != ".json":
        return shards.merge(list(_one_model(files, read_file)), read_file)
    if len(files) > 1:
        raise Refusal(f"the folder has several indexes ({', '.join(file.name for file in files)}); name one")
    return shards.read_index(files[0], read_file)


def _one_model(files: list[Path], read_file: Reader) -> Iterator[Path]:
    """A file that repeats a name is another model, and no shard of the first."""
    names: set[str] = set()
    for file in files:
        if names.isdisjoint(own := read_file(file).weights()):
            names.update(own)
            yield file


def _files(folder: Path) -> Iterator[Path]:
    """A distributed checkpoint counts as one file: its metadata."""

    def refuse(error: OSError) -> None:
        raise Refusal(f"{error.filename}: {error.strerror}")

    seen = set()
    for parent, children, names in os.walk(folder, onerror=refuse, followlinks=True):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
            continue
        seen.add(real)
        if distributed.METADATA in names:
            yield Path(parent, distributed.METADATA)
            names = [name for name in names if not name.endswith(".distcp")]
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _add(checkpoint: Checkpoint, name: str, path: Path, read_file: Reader) -> None:
    name = name.removesuffix(f"/{distributed.METADATA}")
    try:
        with reading(path):
            if _NO_TENSORS.search(path.name) or _is_text(path):
                return
            other = distributed.read(path.parent) if path.name == distributed.METADATA else read_file(path)
    except InputError as error:
        checkpoint.add(name, Unread(str(error).removeprefix(f"cannot read {path}: ")))
        return
    random = all(map(nesting.is_random_state, other.entries.values()))
    for key, entry in (other.entries | other.aside).items():
        checkpoint.add(f"{name}:{key}", entry, aside_under=name if random or key in other.aside else None)


def _is_text(path: Path) -> bool:
    """Not what a failed save leaves, nor a pointer to weights that were never fetched."""
    with regular(path).open("rb") as file:
        head = file.read(4096)
    return not (path.suffix in _NEVER_TEXT or head.startswith(b"version https://git-lfs") or _CONTROL.search(head))
