"""Give this process a view of the file system in which every write, by any means, lands in a scratch folder."""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MAX_MOUNTS = 256
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _ALL_PRIVATE = 0x1000, 0x44000
_LEFT_ALONE = {Path("/proc"), Path("/sys"), Path("/dev"), Path("/run")}  # no socket or device works through an overlay
SHARED_MEMORY = Path("/dev/shm")


def cover(upper: Path, work: Path, real: Path) -> list[Path]:
    """Returns the folders whose changes now go to the same path below `upper`. `real` stays the folder that it is."""
    try:
        options = _leave_the_namespace()
        _mount(None, "/", None, _ALL_PRIVATE, None)
    except OSError:  # as in most containers
        return []
    cwd, covered = Path.cwd(), []
    folders = [*itertools.islice(_below(Path("/"), _split(cwd), cwd), MAX_MOUNTS), SHARED_MEMORY]
    with contextlib.ExitStack() as handles:

        def opened(path: Path) -> str:
            """It goes on naming this very folder when another is mounted over it, and needs no quoting."""
            handles.callback(os.close, handle := os.open(path, os.O_PATH))
            return f"/proc/self/fd/{handle}"

        source, layers = opened(real), {}
        for number, folder in enumerate(folders):
            with contextlib.suppress(OSError):
                own = upper / folder.relative_to("/"), work / str(number)
                for path in own:
                    path.mkdir(parents=True, exist_ok=True)
                layers[folder] = "lowerdir={},upperdir={},workdir={}".format(*map(opened, (folder, *own)))
        for folder, text in layers.items():
            with contextlib.suppress(OSError):  # Landlock then refuses writes there
                _mount("overlay", str(folder), "overlay", 0, f"{text},{options}")
                covered.append(folder)
        _mount(source, str(real), None, _BIND, None)
    os.chdir(cwd)
    return covered


def _leave_the_namespace() -> str:
    """Returns the option with which an overlay may be mounted in the new one."""
    library, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if library.unshare(_NEW_MOUNTS) == 0:
        return "redirect_dir=on"
    _check(library.unshare(_NEW_MOUNTS | _NEW_USERS))
    for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    return "userxattr"


def _split(cwd: Path) -> set[Path]:
    """Folders to cover child by child: an overlay hides a mount below it, and cannot copy another user's folder."""
    mounts = [Path(each.mountpoint) for each in psutil.disk_partitions(all=True)]
    own = os.geteuid(), os.getegid()
    foreign = [path for path in (cwd, *cwd.parents) if ((status := path.stat()).st_uid, status.st_gid) != own]
    return {Path("/"), *(parent for path in (*mounts, *foreign) for parent in path.parents)}


def _below(folder: Path, split: set[Path], cwd: Path) -> Iterator[Path]:
    if folder not in split:
        yield folder
        return
    with contextlib.suppress(OSError):
        for child in sorted(set(folder.iterdir()) - _LEFT_ALONE, key=lambda path: not cwd.is_relative_to(path)):
            may_be_written = child in split or child.parent == Path("/") or os.access(child, os.W_OK)
            if (may_be_written or cwd.is_relative_to(child)) and os.path.isdir(child) and not child.is_symlink():
                yield from _below(child, split, cwd)


def _mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None) -> None:
    first, second, third, last = (text and os.fsencode(text) for text in (source, target, kind, options))
    _check(ctypes.CDLL(None, use_errno=True).mount(first, second, third, ctypes.c_ulong(flags), last))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
