"""Zip files, which both torch and numpy write."""

import io
import struct
import zipfile
from pathlib import Path
from typing import IO

from gradwhy.checkpoints.files import Refusal, Region, region_of

MAX_DEFLATE_RATIO = 1032  # the most that the format can reach
END_RECORD = 22  # bytes, without the comment


class _Window(io.RawIOBase):
    """A part of a file. It is opened for each read, because a folder can have more shards than may be open at once."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._region.size)[whence]
        if position < 0:
            raise OSError
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._region.size - self._position, 0)
        with self._region.open_at(self._position) as file:
            data = file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data


class Archive:
    def __init__(self, path: Path, start: int, size: int) -> None:
        self.path = path
        self._start = start
        self._file = _Window(region_of(path, start, size))
        try:
            self._zip = zipfile.ZipFile(self._file)
        except zipfile.BadZipFile:
            raise Refusal("it is truncated or corrupt, or has more than one archive in it") from None
        members = self._zip.infolist()
        # zipfile reads the last archive in a file, and passes over whatever is around it.
        self._file.seek(-END_RECORD - len(self._zip.comment), io.SEEK_END)
        if self._file.read(4) != b"PK\5\6" or min((member.header_offset for member in members), default=0):
            raise Refusal("it has more than one archive, or other data beside it; save each checkpoint to its own file")
        if sum(member.compress_size for member in members) > size:
            raise Refusal("it is corrupt (its zip members claim more bytes than the file has)")
        for member in members:
            ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_DEFLATE_RATIO}.get(member.compress_type)
            if ratio is None or member.flag_bits & 1:  # zipfile cannot unpack bzip2 or LZMA in bounded memory
                raise Refusal("it is encrypted, or compressed in a way that neither torch nor numpy writes")
            if member.file_size > member.compress_size * ratio:
                raise Refusal(f"it is corrupt (`{member.filename}` claims an impossible size)")
        self.members = {member.filename: member for member in members if not member.is_dir()}
        if len(self.members) < sum(not member.is_dir() for member in members):
            raise Refusal("it has two members of the same name")

    def region(self, name: str, big_endian: bool = False) -> Region:
        if name not in self.members:
            raise Refusal(f"it is corrupt (`{name}` is missing from the archive)")
        member = self.members[name]
        compressed = member.compress_type != zipfile.ZIP_STORED

        def open_at(offset: int) -> IO[bytes]:
            # zipfile verifies the checksum, but seeks by reading. Torch can be told to write no checksums.
            if not compressed and (offset > 4096 or not member.CRC):
                self._file.seek(member.header_offset + 26)
                start = member.header_offset + 30 + sum(struct.unpack("<HH", self._file.read(4)))
                return region_of(self.path, self._start + start, member.file_size).open_at(offset)
            file = self._zip.open(member)
            file.seek(offset)
            return file

        return Region(self.path, member.file_size, open_at, big_endian, compressed)

    def head(self, name: str, size: int) -> bytes:
        region = self.region(name)
        with region.open_at(0) as file:
            return file.read(min(size, region.size))
