"""Zip files, which both torch and numpy write."""

import struct
import zipfile
from pathlib import Path
from typing import IO

from gradwhy.checkpoints.contents import Refusal, Region, region_of

MAX_DEFLATE_RATIO = 1032  # the most that the format can reach


class Archive:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self._file = file
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise Refusal("it is truncated or corrupt (the zip directory at its end cannot be read)") from None
        members = self._zip.infolist()
        if sum(member.compress_size for member in members) > path.stat().st_size:
            raise Refusal("it is corrupt (its zip members claim more bytes than the file has)")
        for member in members:
            ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_DEFLATE_RATIO}.get(member.compress_type)
            if ratio is None or member.flag_bits & 1:  # zipfile cannot unpack bzip2 or LZMA in bounded memory
                raise Refusal("it is encrypted, or compressed in a way that neither torch nor numpy writes")
            if member.file_size > member.compress_size * ratio:
                raise Refusal(f"it is corrupt (`{member.filename}` claims an impossible size)")
        self.members = {member.filename: member for member in members}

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
                return region_of(self.path, start, member.file_size).open_at(offset)
            file = self._zip.open(member)
            file.seek(offset)
            return file

        return Region(self.path, member.file_size, open_at, big_endian, compressed)

    def head(self, name: str, size: int) -> bytes:
        region = self.region(name)
        with region.open_at(0) as file:
            return file.read(min(size, region.size))
