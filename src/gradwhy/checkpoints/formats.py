"""Tell a file's format from its first bytes, and hand it to that format's reader."""

import stat
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gradwhy.checkpoints import npz, params, safetensors, shards, torchfile
from gradwhy.checkpoints.archive import MAX_DEFLATE_RATIO, Archive
from gradwhy.checkpoints.contents import MAX_HELD, Checkpoint, Refusal, Tensor, Unread, reading

_FOREIGN = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    b"\x80": "it is a plain pickle, which only its own code can load; save with `torch.save` instead",
    b"\x93NUMPY": "it is one array with no name; save with `numpy.savez` instead",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


def read(path: Path, files: ExitStack) -> Checkpoint:
    """The tensors can be read until `files` is closed."""
    read_file = partial(_read_file, files)
    with reading(path):
        if path.is_dir():
            checkpoint = shards.read_folder(path, read_file)
        else:
            checkpoint = shards.read_index(path, read_file) if path.suffix == ".json" else read_file(path)
        _check(checkpoint)
    return checkpoint


def _read_file(files: ExitStack, path: Path) -> Checkpoint:
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise Refusal("it is not a regular file")
        with path.open("rb") as file:
            head = file.read(32)
            file.seek(0)
            if head.startswith(params.MAGIC):
                return params.read(path, file)
            if torchfile.LEGACY_MAGIC in head:
                return torchfile.read_legacy(path, file)
            if head.startswith((b"PK\3\4", b"PK\5\6")):
                return _read_archive(Archive(path, files.enter_context(path.open("rb"))))
            if head[8:9] == b"{" and (head[6:8] == b"\0\0" or path.suffix == ".safetensors"):
                return safetensors.read(path, file)
        other = "it is not a torch, safetensors, npz or MXNet checkpoint" if head else "it is empty"
        raise Refusal(next((cause for start, cause in _FOREIGN.items() if head.startswith(start)), other))


def _read_archive(archive: Archive) -> Checkpoint:
    if pickle := torchfile.pickle_in(archive):
        return torchfile.read_zip(archive, pickle)
    if any(name.endswith(".npy") for name in archive.members):
        return npz.read(archive)
    raise Refusal("it is a zip archive, but neither a torch checkpoint nor an npz")


def _check(checkpoint: Checkpoint) -> None:
    tensors = [entry for entry in checkpoint.entries.values() if isinstance(entry, Tensor)]
    unread = [(name, entry) for name, entry in checkpoint.entries.items() if isinstance(entry, Unread)]
    if not any(tensor.shape for tensor in tensors):  # an epoch number beside a pickled model is not its weights
        for name, entry in unread:
            if entry.remedy:
                subject = f"`{name}`" if name else "it"
                raise Refusal(f"{subject} is {entry.what}, and loading that would run its code; {entry.remedy}")
    if not tensors:
        others = [entry.what for _, entry in unread] or checkpoint.skipped
        raise Refusal("it has no weights that can be compared" + (f" (only {others[0]})" if others else ""))
    # Views let a small file describe any amount of work.
    on_disk = sum(path.stat().st_size for path in {tensor.region.path for tensor in tensors})
    if (claimed := sum(tensor.work for tensor in tensors)) > on_disk * MAX_DEFLATE_RATIO + MAX_HELD:
        raise Refusal(f"its tensors claim {claimed:,} bytes, and it has {on_disk:,}")
