"""Opening an SQLite file, and taking turns at it, on any drive."""

import contextlib
import errno
import os
import sqlite3
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import quote

LOCK_WAIT_S = 30
ABANDONED_S = 20  # a lock folder's holder is taken for dead once it has written nothing for this long

_drives: dict[int, bool] = {}  # whether each has locks


def uri(path: PurePath) -> str:
    """Not `as_uri`, which takes the server of a UNC path for a host, and SQLite refuses any host."""
    text = path.as_posix()
    return "file://" + quote(os.fsencode(text if text.startswith("/") else f"/{text}"), safe="/:")


class Header(NamedTuple):
    application: int
    version: int
    blank: bool  # it has never had a table


def header(path: Path) -> Header | None:
    """None if it is no database. Nothing is locked or changed, for the file may be someone else's.

    SQLite reads it, because closing a descriptor of our own would drop every lock that this process has on the file.
    """
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise OSError(errno.EINVAL, "it is not a regular file")
    if not os.access(path, os.R_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if status.st_size < 100:
        return None
    try:
        with contextlib.closing(sqlite3.connect(f"{uri(path.absolute())}?immutable=1", uri=True)) as connection:
            connection.execute("PRAGMA writable_schema = ON")  # or a truncated file's header is not read
            names = "application_id", "user_version", "schema_version"
            application, version, schema = (connection.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
    except sqlite3.DatabaseError:
        return None
    return Header(application, version, blank=not schema and not os.path.exists(f"{path}-wal"))


class Database:
    """Where the drive has no locks, as on some network drives, a folder beside the file serves as one."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self._path = path = Path(os.path.realpath(path))
        self._lock: Path | None = None
        # Not read-only, if that can be helped: the journal of a killed writer has to be rolled back.
        query = "mode=rwc" if create else "mode=rw"
        if not _has_locks(path, create):
            # SQLite's own "unix-dotfile" never gets over a kill, and before 3.47 it ignores the journal.
            if create or os.access(path.parent, os.W_OK):
                self._lock, query = Path(f"{path}.lock"), f"{query}&vfs=unix-none"
            else:
                query = "mode=ro&vfs=unix-none"
        self._connection = sqlite3.connect(
            f"{uri(path)}?{query}", timeout=LOCK_WAIT_S, isolation_level=None, check_same_thread=False, uri=True
        )
        self._connection.execute("PRAGMA trusted_schema = OFF")

    @contextlib.contextmanager
    def turn(self) -> Iterator[sqlite3.Connection]:
        if self._lock is not None:
            self._take(self._lock)
        try:
            yield self._connection
        finally:
            if self._lock is not None:
                with contextlib.suppress(FileNotFoundError):
                    self._lock.rmdir()

    @contextlib.contextmanager
    def transaction(self, writing: bool = False) -> Iterator[sqlite3.Connection]:
        with self.turn() as connection, connection:
            connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield connection

    def _take(self, lock: Path) -> None:
        deadline = time.monotonic() + LOCK_WAIT_S
        while time.monotonic() < deadline:
            with contextlib.suppress(FileExistsError):
                return lock.mkdir()
            with contextlib.suppress(FileNotFoundError), tempfile.TemporaryFile(dir=lock.parent) as clock:
                now = os.fstat(clock.fileno()).st_mtime  # the drive's time, which need not be ours
                if now - max(self._path.stat().st_mtime, lock.stat().st_mtime) > ABANDONED_S:
                    lock.rmdir()
            time.sleep(0.01)
        raise sqlite3.OperationalError("database is locked")

    def close(self) -> None:
        self._connection.close()


def _has_locks(path: Path, create: bool) -> bool:
    """SQLite would take their lack for another's lock, and wait. Asked once for a drive, before we lock on it."""
    if sys.platform == "win32":
        return True
    import fcntl

    drive = path.parent.stat().st_dev
    if drive not in _drives:
        descriptor = os.open(path, os.O_RDONLY | (os.O_CREAT if create else 0), 0o644)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
            _drives[drive] = True
        except OSError as error:
            _drives[drive] = error.errno in (errno.EAGAIN, errno.EACCES)
        finally:
            os.close(descriptor)
    return _drives[drive]
