"""The run file: one SQLite database, which docs/run-files.md describes. Nothing in it is pickled."""

import contextlib
import errno
import functools
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gradwhy import words
from gradwhy.errors import InputError
from gradwhy.evidence import Evidence
from gradwhy.tape import FIGURES, MAX_FIGURE_STEPS, Changes, Copy, Figures

FORMAT_VERSION = 1
APPLICATION_ID = b"gwhy"
SUFFIX = ".gradwhy"
PART_BYTES = 1 << 28  # SQLite's limit for one value is 1 GB
LOCK_WAIT_S = 30
MAX_STEP = 1 << 50  # the figures keep steps as floats
DTYPES = {
    "bfloat16": "<i2",
    "float16": "<f2",
    "float32": "<f4",
    "float64": "<f8",
    "complex64": "<c8",
    "complex128": "<c16",
}

_SIGNS_OF_DAMAGE = (sqlite3.Error, OSError, ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError)
_TABLES = {
    "run": "id TEXT NOT NULL, settings BLOB NOT NULL",
    "evidence": "process INTEGER PRIMARY KEY, record BLOB NOT NULL",
    "figures": "process INTEGER, step INTEGER, parameters BLOB, figures BLOB, PRIMARY KEY (process, step)",
    "copies": "process INTEGER, parameter INTEGER, step INTEGER, part INTEGER, dtype TEXT, shape TEXT, data BLOB,"
    " PRIMARY KEY (process, parameter, step, part)",
}
_DEFINITIONS = [f"CREATE TABLE {name} ({columns})" for name, columns in _TABLES.items()]


def encode(value: object) -> bytes:
    # MessagePack, because JSON cannot hold NaN.
    return msgspec.msgpack.encode(value)


def _header(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise OSError(errno.EINVAL, "it is not a regular file")
    with path.open("rb") as file:
        return file.read(100)


def is_run_file(path: Path) -> bool:
    header = _header(path)
    blank = header[28:32] == b"\0\0\0\1" and header[40:44] == bytes(4)  # one page and no schema: a start that failed
    return header.startswith(b"SQLite format 3\0") and (header[68:72] == APPLICATION_ID or blank)


def _has_our_tables(database: sqlite3.Connection) -> bool:
    """To the letter: a view or a computed column in their place would have SQLite run what the file says."""
    return {sql for (sql,) in database.execute("SELECT sql FROM sqlite_master")} >= {*_DEFINITIONS}


def damaged(name: object, cause: object) -> InputError:
    return InputError(f"{name} is truncated or damaged: {_one_line(cause)}")


def _one_line(cause: object) -> str:
    """An error may quote the file, at any length and with escape codes."""
    return words.printable(str(cause)[:200])


def _step(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value <= MAX_STEP:
        raise ValueError("a step is not a count")
    return value


class Writer:
    """Takes the file over for this run. The processes of one run may share it."""

    def __init__(self, path: Path, run: str, process: int, settings: object) -> None:
        self._run, self._process = run, process
        self._record = b""
        self._figures: dict[int, Figures] = {}
        # The rollback journal, unlike a write-ahead log, leaves a single file and works on network drives.
        self._database = sqlite3.connect(path, LOCK_WAIT_S, isolation_level=None, check_same_thread=False)
        self._database.executescript("PRAGMA synchronous = OFF; PRAGMA auto_vacuum = FULL;")
        with self._transaction() as database:
            if not _has_our_tables(database) or not self._owns_file():
                query = "SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE ?"
                for kind, name in database.execute(query, ("sqlite_%",)).fetchall():
                    database.execute('DROP {} "{}"'.format(kind, name.replace('"', '""')))
                for definition in _DEFINITIONS:
                    database.execute(definition)
                database.execute(f"PRAGMA application_id = {int.from_bytes(APPLICATION_ID)}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                database.execute("INSERT INTO run VALUES (?, ?)", (run, encode(settings)))

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self._database.execute("BEGIN IMMEDIATE")
        with self._database:
            yield self._database

    def _owns_file(self) -> bool:
        return bool(self._database.execute("SELECT id FROM run").fetchone() == (self._run,))

    def write(self, record: bytes, figures: dict[int, Figures], changes: Changes | None = None) -> None:
        new = {step: rows for step, rows in figures.items() if self._figures.get(step) is not rows}
        if record == self._record and not new and not (changes and changes.copies):
            return
        process = self._process
        with self._transaction() as database:
            if not self._owns_file():
                raise OSError("another run has taken the file over")
            database.execute("REPLACE INTO evidence VALUES (?, ?)", (process, record))
            for step in self._figures.keys() - figures.keys():
                database.execute("DELETE FROM figures WHERE process = ? AND step = ?", (process, step))
            for step, (numbers, values) in new.items():
                blobs = numbers.astype("<i8").tobytes(), values.astype("<f8").tobytes()
                database.execute("REPLACE INTO figures VALUES (?, ?, ?, ?)", (process, step, *blobs))
            if changes:
                dropped = [(process, *key) for key in changes.dropped]
                database.executemany("DELETE FROM copies WHERE process = ? AND parameter = ? AND step = ?", dropped)
                database.executemany("REPLACE INTO copies VALUES (?, ?, ?, ?, ?, ?, ?)", self._parts(changes))
        self._record, self._figures = record, figures

    def _parts(self, changes: Changes) -> Iterator[tuple[Any, ...]]:
        for parameter, step, copy in changes.copies:
            shape = ",".join(map(str, copy.bits.shape))
            data = copy.bits.astype(DTYPES[copy.dtype], copy=False).reshape(-1).view(np.uint8).data
            for part, start in enumerate(range(0, max(len(data), 1), PART_BYTES)):
                yield self._process, parameter, step, part, copy.dtype, shape, data[start : start + PART_BYTES]

    def close(self) -> None:
        self._database.close()


class Reader:
    """Holds no connection between calls, so that a run that is being written is never kept waiting for long."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._name = str(path)
        self._check_header()
        self._run = None
        with self._open() as database:
            row = database.execute("SELECT id, settings FROM run").fetchone()
            if row is None or not isinstance(row[0], str):
                raise ValueError("the run has no id")
            self._run, settings = row
            self.settings = msgspec.msgpack.decode(settings, type=dict[str, tuple[str, ...]])
            rows = self._rows(database, "SELECT process, record FROM evidence")
            self.processes = {number: msgspec.msgpack.decode(record, type=Evidence) for number, record in rows}

    @property
    def run(self) -> str:
        return str(self._run)

    def _check_header(self) -> None:
        try:
            header = _header(self._path)
            if not is_run_file(self._path):
                raise InputError(f"{self._name} is {'not a gradwhy run file' if header else 'empty'}")
        except OSError as error:
            raise InputError(f"cannot read {self._name}: {error.strerror}") from None
        version = int.from_bytes(header[60:64])
        if version > FORMAT_VERSION:
            raise InputError(f"{self._name} has format version {version}, from a newer gradwhy; upgrade to read it")

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            # Not read-only, if that can be helped: the journal of a killed writer has to be rolled back.
            uri = f"{self._path.as_uri()}?mode=rw"
            with contextlib.closing(sqlite3.connect(uri, LOCK_WAIT_S, uri=True)) as database:
                database.execute("PRAGMA trusted_schema = OFF")
                if not _has_our_tables(database):
                    raise ValueError("a table is missing or altered")
                if self._run is not None and database.execute("SELECT id FROM run").fetchone() != (self._run,):
                    raise InputError(f"{self._name} has been replaced by another run; load it again")
                yield database
        except InputError:
            raise
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot read {self._name}: {_one_line(error)}") from None
        except MemoryError:
            raise InputError(f"cannot read {self._name}: there is not enough memory") from None
        except _SIGNS_OF_DAMAGE as error:
            raise damaged(self._name, error) from None

    def _rows(self, database: sqlite3.Connection, query: str, *arguments: int) -> list[Any]:
        """No more than the file can hold: pages that point to the same pages yield their rows without end."""
        rows, taken, size = [], 0, 0
        for row in database.execute(query, arguments):
            taken += sum(len(cell) if isinstance(cell, bytes | str) else 1 for cell in row)
            if taken > size and taken > (size := self._path.stat().st_size):
                raise ValueError("its rows take more bytes than it has")
            rows.append(row)
        return rows

    def tape(self, process: int) -> "SavedTape":
        return SavedTape(self, process)


class SavedTape:
    def __init__(self, reader: Reader, process: int) -> None:
        self._open, self._rows = reader._open, reader._rows
        self._process = process

    def figures(self) -> dict[int, Figures]:
        with self._open() as database:
            query = "SELECT step, parameters, figures FROM figures WHERE process = ?"
            rows, found = self._rows(database, query, self._process), {}
            if len(rows) > 2 * MAX_FIGURE_STEPS:  # a plot has a cell for every parameter at every step
                raise ValueError(f"it has figures for {len(rows):,} steps")
            for step, parameters, values in rows:
                numbers = np.frombuffer(parameters, "<i8")
                found[_step(step)] = Figures(numbers, np.frombuffer(values, "<f8").reshape(len(numbers), len(FIGURES)))
            return found

    def kept_steps(self, parameter: int) -> list[int]:
        with self._open() as database:
            query = "SELECT step, part FROM copies WHERE process = ? AND parameter = ? ORDER BY step"
            return [_step(step) for step, part in self._rows(database, query, self._process, parameter) if part == 0]

    def copies(self, parameter: int, steps: list[int]) -> Iterator[Copy]:
        query = "SELECT dtype, shape, data FROM copies WHERE process = ? AND parameter = ? AND step = ? ORDER BY part"
        with self._open() as database:
            for step in steps:
                parts = self._rows(database, query, self._process, parameter, step)
                if not parts:
                    raise InputError(f"the run has moved on from step {step}; take its history again")
                dtype, shape, _ = parts[0]
                if dtype not in DTYPES:
                    raise ValueError("a copy has an unknown type")
                bits = np.frombuffer(b"".join(data for _, _, data in parts), DTYPES[dtype])
                yield Copy(dtype, bits.reshape([int(size) for size in str(shape).split(",") if size]))


class LazyTape:
    """A live run's: the copies are in its file, which is opened only if they are asked for."""

    def __init__(self, path: Path, run: str, process: int, figures: dict[int, Figures]) -> None:
        self._place = path, run, process
        self._figures = figures

    @functools.cached_property
    def _saved(self) -> SavedTape:
        path, run, process = self._place
        reader = Reader(path)
        if reader.run != run:
            raise InputError(f"{path} has been replaced by another run")
        return reader.tape(process)

    def figures(self) -> dict[int, Figures]:
        return self._figures

    def kept_steps(self, parameter: int) -> list[int]:
        return self._saved.kept_steps(parameter)

    def copies(self, parameter: int, steps: list[int]) -> Iterator[Copy]:
        return self._saved.copies(parameter, steps)


def read_folder(folder: Path) -> list[Reader]:
    """The files of a run's processes so far. One that is only just being made is left out."""
    readers = []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        with contextlib.suppress(InputError):
            readers.append(Reader(path))
    return readers
