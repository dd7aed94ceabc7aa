"""The run file: one SQLite database, which docs/run-files.md describes. Nothing in it is pickled."""

import contextlib
import functools
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gradwhy.errors import InputError
from gradwhy.evidence import Evidence
from gradwhy.tape import FIGURES, Changes, Copy, Figures

FORMAT_VERSION = 1
APPLICATION_ID = b"gwhy"
SUFFIX = ".gradwhy"
PART_BYTES = 1 << 28  # SQLite's limit for one value is 1 GB
LOCK_WAIT_S = 30
DTYPES = {
    "bfloat16": "<i2",
    "float16": "<f2",
    "float32": "<f4",
    "float64": "<f8",
    "complex64": "<c8",
    "complex128": "<c16",
}

_TABLES = {
    "run": "id TEXT NOT NULL, settings BLOB NOT NULL",
    "evidence": "process INTEGER PRIMARY KEY, record BLOB NOT NULL",
    "figures": "process INTEGER, step INTEGER, parameters BLOB, figures BLOB, PRIMARY KEY (process, step)",
    "copies": "process INTEGER, parameter INTEGER, step INTEGER, part INTEGER, dtype TEXT, shape TEXT, data BLOB,"
    " PRIMARY KEY (process, parameter, step, part)",
}


def encode(value: object) -> bytes:
    # MessagePack, because JSON cannot hold NaN.
    return msgspec.msgpack.encode(value)


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(100)


def is_run_file(path: Path) -> bool:
    header = _header(path)
    return header.startswith(b"SQLite format 3\0") and header[68:72] == APPLICATION_ID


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
            tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            if "run" not in tables or not self._owns_file():
                for name in tables:
                    database.execute('DROP TABLE "{}"'.format(name.replace('"', '""')))
                for name, columns in _TABLES.items():
                    database.execute(f"CREATE TABLE {name} ({columns})")
                database.execute(f"PRAGMA application_id = {int.from_bytes(APPLICATION_ID)}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                database.execute("INSERT INTO run VALUES (?, ?)", (run, encode(settings)))

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self._database.execute("BEGIN IMMEDIATE")
        with self._database:
            yield self._database

    def _owns_file(self) -> bool:
        return bool(self._database.execute("SELECT * FROM run").fetchone()[0] == self._run)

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
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not tables >= _TABLES.keys():
                raise ValueError("a table is missing")
            self._run, settings = database.execute("SELECT id, settings FROM run").fetchone()
            self.settings = msgspec.msgpack.decode(settings, type=dict[str, tuple[str, ...]])
            rows = database.execute("SELECT process, record FROM evidence").fetchall()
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
                if self._run is not None and database.execute("SELECT id FROM run").fetchone() != (self._run,):
                    raise InputError(f"{self._name} has been replaced by another run; load it again")
                yield database
        except InputError:
            raise
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot read {self._name}: {error}") from None
        except (sqlite3.Error, ValueError, TypeError, KeyError, RecursionError, msgspec.DecodeError) as error:
            raise InputError(f"{self._name} is truncated or damaged: {error}") from None

    def tape(self, process: int) -> "SavedTape":
        return SavedTape(self, process)


class SavedTape:
    def __init__(self, reader: Reader, process: int) -> None:
        self._open = reader._open
        self._process = process

    def figures(self) -> dict[int, Figures]:
        with self._open() as database:
            query = "SELECT step, parameters, figures FROM figures WHERE process = ?"
            found = {}
            for step, parameters, values in database.execute(query, (self._process,)).fetchall():
                numbers = np.frombuffer(parameters, "<i8")
                found[int(step)] = Figures(numbers, np.frombuffer(values, "<f8").reshape(len(numbers), len(FIGURES)))
            return found

    def kept_steps(self, parameter: int) -> list[int]:
        with self._open() as database:
            query = "SELECT step FROM copies WHERE process = ? AND parameter = ? AND part = 0 ORDER BY step"
            return [int(step) for (step,) in database.execute(query, (self._process, parameter))]

    def copies(self, parameter: int, steps: list[int]) -> Iterator[Copy]:
        query = "SELECT dtype, shape, data FROM copies WHERE process = ? AND parameter = ? AND step = ? ORDER BY part"
        with self._open() as database:
            for step in steps:
                parts = database.execute(query, (self._process, parameter, step)).fetchall()
                if not parts:
                    raise InputError(f"the run has moved on from step {step}; take its history again")
                dtype, shape, _ = parts[0]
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
