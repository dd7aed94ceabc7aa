"""What `numpy.savez` and `numpy.savez_compressed` write."""

import io
import warnings

from numpy.lib import format as npy

from gradwhy.checkpoints.archive import Archive
from gradwhy.checkpoints.contents import Checkpoint, Entry, Tensor, Unread, column_major_strides
from gradwhy.checkpoints.dtypes import DTYPES
from gradwhy.checkpoints.rebuild import is_text

MAX_HEADER = 4096


def read(archive: Archive) -> Checkpoint:
    checkpoint = Checkpoint("npz")
    for member in archive.members:
        if not member.endswith(".npy"):
            checkpoint.add(member, Unread("a member of the archive that is not an array"))
        elif entry := _entry(archive, member):
            checkpoint.add(member.removesuffix(".npy").replace("/", "."), entry)
    return checkpoint


def _entry(archive: Archive, member: str) -> Entry | None:
    head = io.BytesIO(archive.head(member, MAX_HEADER))
    parse = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):  # numpy remarks on headers from Python 2
        shape, column_major, dtype = parse(head)
    if dtype.hasobject:
        return Unread("a pickled object array", "save each array by its name: `numpy.savez(file, **arrays)`")
    if is_text(dtype.kind, dtype.itemsize):
        return None
    if dtype.name not in DTYPES:
        return Unread(f"an array of type {dtype.name}")
    strides = column_major_strides(shape) if column_major else None
    tensor = Tensor(archive.region(member, dtype.str[0] == ">"), DTYPES[dtype.name], shape, strides, head.tell())
    return tensor if tensor.offset + tensor.size >= tensor.region.size else Unread("an array with more data after it")
