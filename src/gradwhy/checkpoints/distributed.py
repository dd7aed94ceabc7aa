"""What `torch.distributed.checkpoint` writes: `.metadata`, and `.distcp` files of `torch.save` archives end to end."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from gradwhy.checkpoints import nesting, pickles, rebuild, torchfile
from gradwhy.checkpoints.archive import Archive
from gradwhy.checkpoints.contents import Checkpoint, Entry, Sharded, Tensor, Unread
from gradwhy.checkpoints.files import Refusal, Region, file_within, reading, region_of, whole_numbers

METADATA = ".metadata"


def read(folder: Path) -> Checkpoint:
    with file_within(folder, METADATA).open("rb") as file:
        # It grows with the number of ranks, and is never compressed, so its own size bounds the work.
        metadata = pickles.load(file, extra_opcodes=(folder / METADATA).stat().st_size)[0].state
    stored: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
    storages: list[Region] = []
    used: Counter[Path] = Counter()
    for index, place in metadata["storage_data"].items():
        path, length = file_within(folder, place.state["relative_path"]), place.state["length"]
        with reading(path):
            value, own = _load(path, place.state)
        used[path] += length
        stored[index.value.state["fqn"]].append((index.value.state.get("offset"), value))
        if index.value.state.get("offset") is None:  # not a tensor, so it is searched like any other file
            storages += own
    saved: dict[str, Any] = {}
    nested = metadata.get("planner_data") or {}
    for name, described in metadata["state_dict_metadata"].items():
        *parents, key = map(str, nested.get(name) or [name])
        level = saved
        for parent in parents:
            level = level.setdefault(parent, {})
        if key in level:
            raise Refusal(f"two tensors are named `{name}`")
        parts = stored.pop(name, [])
        if described.name.endswith(".TensorStorageMetadata"):
            level[key] = _joined(folder, _size(described.state["size"]), parts)
        else:
            ((_, level[key]),) = parts
    if stored:
        raise Refusal(f"it is corrupt (its metadata does not describe `{next(iter(stored))}`)")
    checkpoint = nesting.collect(saved, "torch-distributed", storages)
    for path in sorted({*used, *folder.glob("*.distcp")}):
        checkpoint.account_for(path, used[path], f"(rest of {path.name})")
    checkpoint.files = {folder / METADATA, *used, *folder.glob("*.distcp")}
    return checkpoint


def _load(path: Path, place: dict[str, Any]) -> tuple[Any, list[Region]]:
    region = region_of(path, place["offset"], place["length"])
    with region.open_at(0) as file:
        if place.get("transform_descriptors") or file.read(4) != b"PK\3\4":
            raise Refusal("it is compressed, or not in torch's own format; convert the folder with `dcp_to_torch_save`")
    archive = Archive(path, place["offset"], region.size)
    return torchfile.load_zip(archive, torchfile.pickle_in(archive) or "data.pkl")


def _size(size: pickles.Placeholder) -> tuple[int, ...]:
    numbers = tuple(size.arguments[0][:33])
    whole_numbers(*numbers)
    return numbers


def _joined(folder: Path, shape: tuple[int, ...], stored: list[tuple[Any, Any]]) -> Entry:
    parts = []
    for offsets, value in stored:
        built = rebuild.tensor_of(value)
        if built is None or not isinstance(built.entry, Tensor) or built.attributes:
            return built.entry if built and isinstance(built.entry, Unread) else Unread("a tensor subclass")
        parts.append((_size(offsets), built.entry))
    if not parts or sum(part.elements for _, part in parts) != math.prod(shape):
        return Unread("a tensor whose shards are not all there")
    return Sharded(folder, parts[0][1].dtype, shape, sorted(parts, key=lambda part: part[0]))
