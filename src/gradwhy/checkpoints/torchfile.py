"""What `torch.save` writes: a zip archive, or the legacy format of before torch 1.6."""

import io
from pathlib import Path
from typing import IO, Any

from gradwhy.checkpoints import nesting, pickles
from gradwhy.checkpoints.archive import Archive
from gradwhy.checkpoints.contents import SAVE_INSTEAD, Checkpoint
from gradwhy.checkpoints.dtypes import DTYPES
from gradwhy.checkpoints.files import Refusal, Region, region_of
from gradwhy.checkpoints.pickles import Reference
from gradwhy.checkpoints.rebuild import storage_type

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_RECORDS = ("data.pkl", "version", "byteorder", ".format_version", ".storage_alignment", ".data/serialization_id")


def pickle_in(archive: Archive) -> str | None:
    return next((name for name in archive.members if name.partition("/")[2] == "data.pkl"), None)


def load_zip(archive: Archive, pickle: str) -> tuple[Any, list[Region]]:
    """A description of what was saved, and every member of the archive that may hold values."""
    folder = pickle.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.members:
        raise Refusal(f"it is a TorchScript archive, which is a program; {SAVE_INSTEAD}")
    big_endian = f"{folder}byteorder" in archive.members and archive.head(f"{folder}byteorder", 8) == b"big"
    with archive.region(pickle).open_at(0) as file:
        saved, references = pickles.load(io.BufferedReader(file))  # type: ignore[type-var]  # zipfile reads slowly
    records = {folder + record for record in (*_RECORDS, ".data/version")}
    storages = {name: archive.region(name, big_endian) for name in archive.members if name not in records}
    for reference in _to_storages(references):
        name = f"{folder}data/{_text(reference.id[2])}"
        reference.region = storages.get(name) or archive.region(name)  # which says that it is missing
    return saved, list(storages.values())


def read_legacy(path: Path, file: IO[bytes]) -> Checkpoint:
    for _ in ("magic number", "version", "system"):
        pickles.load(file)
    saved, references = pickles.load(file)
    references = _to_storages(references)
    sizes = {_text(reference.id[2]): DTYPES[storage_type(reference.id)].size for reference in references}
    keys, _ = pickles.load(file)
    storages = {}
    for key in map(_text, keys):
        size = int.from_bytes(file.read(8), "little") * sizes.pop(key)
        storages[key] = region_of(path, file.tell(), size)
        file.seek(size, io.SEEK_CUR)
    for reference in references:
        reference.region = storages[reference.id[2]]
    checkpoint = nesting.collect(saved, "torch-legacy", storages.values())
    checkpoint.account_for(path, file.tell())
    return checkpoint


def _to_storages(references: list[Reference]) -> list[Reference]:
    return [reference for reference in references if reference.id[0] == "storage"]


def _text(key: Any) -> str:
    if not isinstance(key, str) or len(key) > 100:
        raise Refusal("it is corrupt (a storage has no name)")
    return key
