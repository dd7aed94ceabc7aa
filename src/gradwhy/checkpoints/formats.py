"""Tell a file's format from its first bytes, and hand it to that format's reader."""

from pathlib import Path

from gradwhy.checkpoints import distributed, folders, nesting, npz, params, safetensors, shards, torchfile
from gradwhy.checkpoints.archive import MAX_DEFLATE_RATIO, Archive
from gradwhy.checkpoints.contents import MAX_HELD, Checkpoint, Readable, Sharded, Tensor, Unread
from gradwhy.checkpoints.files import Refusal, reading, regular

_FOREIGN = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    b"\x80": "it is a plain pickle, which only its own code can load; save with `torch.save` instead",
    b"\x93NUMPY": "it is one array with no name; save with `numpy.savez` instead",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


def read(path: Path) -> Checkpoint:
    with reading(path):
        if path.is_dir():
            checkpoint = folders.read(path, _read_file)
        else:
            checkpoint = shards.read_index(path, _read_file) if path.suffix == ".json" else _read_file(path)
        _mark_stand_ins(checkpoint)
        _check(checkpoint)
    return checkpoint


def _read_file(path: Path) -> Checkpoint:
    with reading(path):
        if path.suffix == ".distcp" or path.name == distributed.METADATA:
            raise Refusal("it is one part of a distributed checkpoint; name its folder")
        with regular(path).open("rb") as file:
            head = file.read(32)
            file.seek(0)
            if head.startswith(params.MAGIC):
                return params.read(path, file)
            if torchfile.LEGACY_MAGIC in head:
                return torchfile.read_legacy(path, file)
            if head.startswith((b"PK\3\4", b"PK\5\6")):
                return _read_archive(Archive(path, 0, path.stat().st_size))
            if head[8:9] == b"{" and (head[6:8] == b"\0\0" or path.suffix == ".safetensors"):
                return safetensors.read(path, file)
        other = "it is not a torch, safetensors, npz or MXNet checkpoint" if head else "it is empty"
        raise Refusal(next((cause for start, cause in _FOREIGN.items() if head.startswith(start)), other))


def _read_archive(archive: Archive) -> Checkpoint:
    if pickle := torchfile.pickle_in(archive):
        saved, storages = torchfile.load_zip(archive, pickle)
        return nesting.collect(saved, "torch", storages)
    if any(name.endswith(".npy") for name in archive.members):
        return npz.read(archive)
    raise Refusal("it is a zip archive, but neither a torch checkpoint nor an npz")


def _mark_stand_ins(checkpoint: Checkpoint) -> None:
    """ZeRO-3 leaves empty tensors where the parameters were. A model's own empty tensors are few, and not weights."""
    empty = [name for name, entry in checkpoint.entries.items() if isinstance(entry, Readable) and entry.shape == (0,)]
    if len(empty) * 2 > len(checkpoint.entries) or any(name.rpartition(".")[2] == "weight" for name in empty):
        stand_in = Unread("an empty stand-in, as DeepSpeed ZeRO-3 leaves; join the weights with its `zero_to_fp32.py`")
        checkpoint.entries |= dict.fromkeys(empty, stand_in)


def _check(checkpoint: Checkpoint) -> None:
    weights = [entry for entry in checkpoint.entries.values() if isinstance(entry, Readable)]
    unread = [(name, entry) for name, entry in checkpoint.entries.items() if isinstance(entry, Unread)]
    if not any(weight.shape for weight in weights):  # an epoch number beside a pickled model is not its weights
        for name, entry in unread:
            if entry.remedy:
                subject = f"`{name}`" if name else "it"
                raise Refusal(f"{subject} is {entry.what}, and loading that would run its code; {entry.remedy}")
    if not weights:
        only = f" (only {unread[0][1].what})" if unread else " (only training state)" if checkpoint.aside else ""
        raise Refusal(checkpoint.lacking or f"it has no weights that can be compared{only}")
    # Views let a small file describe any amount of work.
    entries = [*weights, *checkpoint.aside.values()]
    tensors = [entry for entry in entries if isinstance(entry, Tensor)]
    tensors += [part for entry in entries if isinstance(entry, Sharded) for _, part in entry.parts]
    on_disk = sum(path.stat().st_size for path in {tensor.region.path for tensor in tensors} if path)
    if (claimed := sum(tensor.work for tensor in tensors)) > on_disk * MAX_DEFLATE_RATIO + MAX_HELD:
        raise Refusal(f"its tensors claim {claimed:,} bytes, and it has {on_disk:,}")
