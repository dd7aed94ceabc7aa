"""A copy-on-write view of the file system, worked out path by path, for where the kernel gives none."""

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

UPPER, GONE = "upper", "gone"  # folders within a trial's own
_SYSTEM = (Path("/dev"), Path("/proc"), Path("/sys"))


class Copies:
    """It keeps nothing in memory, so all the processes of a trial share one view."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()

    def locate(self, name: str, follow: bool = True) -> Path | None:
        """A path in full; or None if it is none of the user's files."""
        head, tail = os.path.split(name.rstrip(os.sep) or name)
        path = Path(os.path.realpath(head), tail) if tail not in ("", ".", "..") else Path(os.path.realpath(name))
        for _ in range(40 if follow else 0):  # as many links as the kernel follows
            if not os.path.islink(link := self.read(path)):
                break
            path = self.locate(os.path.join(path.parent, os.readlink(link)), follow=False) or link.resolve()
        is_system = any(map(path.is_relative_to, _SYSTEM)) and not path.is_relative_to("/dev/shm")
        return None if not name or is_system or path.is_relative_to(self._folder) or name == os.devnull else path

    def _copy_of(self, path: Path) -> Path:
        return Path(self._folder, UPPER, path.drive.strip(":\\"), *path.parts[1:])

    def _mark_of(self, path: Path) -> Path:
        return Path(self._folder, GONE, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_gone(self, path: Path) -> bool:
        return os.path.isdir(self._folder / GONE) and any(self._mark_of(p).exists() for p in (path, *path.parents))

    def read(self, path: Path) -> Path:
        """Where it is now. A folder stays the real one for as long as that has not been removed."""
        copy = self._copy_of(path)
        if self._is_gone(path):
            return copy
        return copy if os.path.lexists(copy) and not os.path.isdir(path) else path

    def write(self, path: Path, keep: bool = True) -> Path:
        """Where it may be changed. `keep` says that what it holds is needed."""
        copy, now = self._copy_of(path), self.read(path)
        if os.path.isdir(self.read(path.parent)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            if os.path.isdir(now) and not os.path.islink(now):
                copy.mkdir(exist_ok=True)
            elif now != copy and os.path.lexists(now):
                shutil.copy2(now, copy, follow_symlinks=False) if keep or now.is_symlink() else copy.touch()
        return copy

    def names(self, path: Path) -> list[str]:
        now, copy = self.read(path), self._copy_of(path)
        found = [name for name in os.listdir(now) if now == copy or not self._is_gone(path / name)]
        return list(dict.fromkeys([*found, *(os.listdir(copy) if os.path.isdir(copy) else ())]))

    def remove(self, path: Path, remove: Callable[[Path], object], with_contents: bool = False) -> None:
        """`remove` is given a stand-in, and so raises what it would for the real thing."""
        with self._stand_in(path, with_contents) as stand_in:
            remove(stand_in)
        self._mark(path)

    def move(self, source: Path, target: Path) -> None:
        os.lstat(self.read(source))  # raises if there is nothing
        if source != target:
            self._copy_all(source)
            with self._stand_in(target, False) as stand_in:
                os.replace(self._copy_of(source), stand_in)
            self._mark(source)
            self._mark(target)

    @contextlib.contextmanager
    def _stand_in(self, path: Path, with_contents: bool) -> Iterator[Path]:
        """An empty file takes the real one's place only if the operation succeeds."""
        now = self.read(path)
        if os.path.isdir(now) and not os.path.islink(now) and not with_contents and self.names(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(path))
        stand_in = self.write(path, keep=False)
        try:
            yield stand_in
        except OSError:
            if now != stand_in and os.path.isfile(stand_in):
                stand_in.unlink()
            raise

    def _mark(self, path: Path) -> None:
        if os.path.lexists(path):
            self._mark_of(path).parent.mkdir(parents=True, exist_ok=True)
            self._mark_of(path).touch()

    def _copy_all(self, path: Path) -> None:
        if os.path.isdir(copy := self.write(path)) and not copy.is_symlink():
            for name in self.names(path):
                self._copy_all(path / name)
