"""The run file: one SQLite database, which docs/run-files.md describes. Nothing in it is pickled."""

import contextlib
import functools
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from gradwhy import outputs
from gradwhy.errors import InputError
from gradwhy.evidence import Evidence
from gradwhy.store import migration, tables
from gradwhy.store.buffer import FIGURES, MAX_FIGURE_STEPS, ByStep, Changes, Copy, Figures, HistoryBuffer
from gradwhy.store.database import Database, header
from gradwhy.text import masking, words

APPLICATION_ID = int.from_bytes(b"gwhy")
SUFFIX = ".gradwhy"
PART_BYTES = 1 << 28  # SQLite's limit for one value is 1 GB
MAX_STEP = 1 << 50  # the figures keep steps as floats
DTYPES = {
    "bfloat16": "<i2",
    "float16": "<f2",
    "float32": "<f4",
    "float64": "<f8",
    "complex64": "<c8",
    "complex128": "<c16",
}

_SIGNS_OF_DAMAGE = (sqlite3.Error, ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError)


def encode(value: object) -> bytes:
    if isinstance(value, Evidence):
        value = _with_messages_masked(value)
    # MessagePack, because JSON cannot hold NaN. Whatever is worked out from a user's numpy number is one too.
    return msgspec.msgpack.encode(value, enc_hook=np.generic.item)


def _with_messages_masked(evidence: Evidence) -> Evidence:
    """They may quote an exception, which may quote anything. Source lines are masked as they are read."""
    explanation = evidence.explanation
    return replace(
        evidence,
        failures=list(map(masking.text, evidence.failures)),
        notes=list(map(masking.text, evidence.notes)),
        explanation=explanation and replace(explanation, notes=list(map(masking.text, explanation.notes))),
    )


def is_run_file(path: Path) -> bool:
    found = header(path)
    return found is not None and (found.application == APPLICATION_ID or found.blank)  # blank: a start that failed


def check_target(path: Path) -> None:
    """Before training begins: raises unless a run can be saved in this file, or in this folder."""
    if path.is_dir():
        outputs.check_folder(path)
    else:
        outputs.check(path, is_run_file, journal=True)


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
        self._figures: ByStep = {}
        # The rollback journal, unlike a write-ahead log, leaves a single file and works on network drives.
        self._database = Database(path, create=True)
        try:
            self._take_over(settings)
        except sqlite3.DatabaseError as error:
            self.close()
            if error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT or not is_run_file(path):
                raise
            os.truncate(path, 0)  # a damaged earlier run must not cost this one
            self._database = Database(path, create=True)
            self._take_over(settings)

    def _take_over(self, settings: object) -> None:
        with self._database.turn() as database:
            # secure_delete, or what was replaced, such as an earlier run's source lines, would linger in free space.
            database.executescript("PRAGMA synchronous = OFF; PRAGMA auto_vacuum = FULL; PRAGMA secure_delete = ON;")
        with self._database.transaction(writing=True) as database:
            if not tables.are_intact(database, tables.FORMAT_VERSION) or tables.run_id(database) != self._run:
                query = "SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE ?"
                for kind, name in database.execute(query, ("sqlite_%",)).fetchall():
                    database.execute('DROP {} "{}"'.format(kind, name.replace('"', '""')))
                for definition in tables.definitions(tables.FORMAT_VERSION):
                    database.execute(definition)
                database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {tables.FORMAT_VERSION}")
                tables.put(database, "run", self._run, encode(settings))

    def write(self, record: bytes, figures: ByStep, changes: Changes | None = None) -> None:
        new = {step: rows for step, rows in figures.items() if self._figures.get(step) is not rows}
        if record == self._record and not new and not (changes and changes.copies):
            return
        process = self._process
        with self._database.transaction(writing=True) as database:
            if tables.run_id(database) != self._run:
                raise OSError("another run has taken the file over")
            if not database.execute("SELECT 1 FROM evidence WHERE process = ?", (process,)).fetchone():
                tables.add_to_tally(database, "evidence", tables.tally([process]))
            tables.put(database, "evidence", process, record)
            self._write_figures(database, figures, new)
            if changes:
                self._write_copies(database, changes)
        self._record, self._figures = record, figures

    def _write_figures(self, database: sqlite3.Connection, figures: ByStep, new: ByStep) -> None:
        process = self._process
        stored = {step for (step,) in database.execute("SELECT step FROM figures WHERE process = ?", (process,))}
        for step in stored - figures.keys():
            database.execute("DELETE FROM figures WHERE process = ? AND step = ?", (process, step))
        for step, (numbers, values) in new.items():
            blobs = numbers.astype("<i8").tobytes(), values.astype("<f8").tobytes()
            tables.put(database, "figures", process, step, *blobs)
        change = tables.tally(new.keys() - stored) - tables.tally(stored - figures.keys())
        tables.add_to_tally(database, tables.tally_name("figures", process), change)

    def _write_copies(self, database: sqlite3.Connection, changes: Changes) -> None:
        process, tallies = self._process, Counter[int]()
        query = "DELETE FROM copies WHERE process = ? AND parameter = ? AND step = ?"
        replaced = [copy[:2] for copy in changes.copies]  # there already, if an interrupted write is made again
        for parameter, step in (*changes.dropped, *replaced):
            if database.execute(query, (process, parameter, step)).rowcount:
                tallies[parameter] -= tables.tally([step])
        for parameter, step, copy in changes.copies:
            tallies[parameter] += tables.tally([step])
            shape = ",".join(map(str, copy.bits.shape))
            data = copy.bits.astype(DTYPES[copy.dtype], copy=False).reshape(-1).view(np.uint8).data
            for part, start in enumerate(range(0, max(len(data), 1), PART_BYTES)):
                piece = data[start : start + PART_BYTES]
                tables.put(database, "copies", process, parameter, step, part, copy.dtype, shape, piece)
        for parameter, change in tallies.items():
            tables.add_to_tally(database, tables.tally_name("copies", process, parameter), change)

    def close(self) -> None:
        self._database.close()


class Reader:
    """Holds no connection between calls, so that a run that is being written is never kept waiting for long."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._name = str(path)
        self._check_header()
        self.run = ""
        self.version = 0
        with self._open() as file, self._transaction(file) as database:
            rows = self._whole_rows(database, "run", "")
            if not rows or not isinstance(rows[0][0], str):
                raise ValueError("the run has no id")
            self.run, settings = rows[0]
            self.settings = msgspec.msgpack.decode(settings, type=dict[str, tuple[str, ...]])
            rows = self._whole_rows(database, "evidence", "")
            self._check_tally(database, [number for number, _ in rows], "evidence")
        with self._refusing():
            self.processes = {number: migration.decode(record, self.version) for number, record in rows}

    def _check_header(self) -> None:
        with self._refusing():
            found = header(self._path)
            if found is None or not (found.application == APPLICATION_ID or found.blank):
                raise InputError(f"{self._name} is {'not a gradwhy run file' if self._size() else 'empty'}")
        if (version := found.version) > tables.FORMAT_VERSION:
            raise InputError(f"{self._name} has format version {version}, from a newer gradwhy; upgrade to read it")

    def _size(self) -> int:
        return self._path.stat().st_size

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot read {self._name}: {_one_line(error)}") from None
        except OSError as error:
            raise InputError(f"cannot read {self._name}: {error.strerror}") from None
        except MemoryError:
            raise InputError(f"cannot read {self._name}: there is not enough memory") from None
        except _SIGNS_OF_DAMAGE as error:
            raise damaged(self._name, error) from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[Database]:
        with self._refusing(), contextlib.closing(Database(self._path)) as file:
            yield file

    @contextlib.contextmanager
    def _transaction(self, file: Database) -> Iterator[sqlite3.Connection]:
        with file.transaction() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if not tables.are_intact(database, version):
                raise ValueError("a table is missing or altered")
            if self.version and tables.run_id(database) != self.run:
                raise InputError(f"{self._name} has been replaced by another run; load it again")
            self.version = version
            yield database

    def _rows(self, database: sqlite3.Connection, query: str, *arguments: int) -> list[Any]:
        """No more than the file can hold: pages that point to the same pages yield their rows without end."""
        rows, taken, size = [], 0, 0
        for row in database.execute(query, arguments):
            taken += sum(len(cell) if isinstance(cell, bytes | str) else 1 for cell in row)
            if taken > size and taken > (size := self._size()):
                raise ValueError("its rows take more bytes than it has")
            rows.append(row)
        return rows

    def _whole_rows(self, database: sqlite3.Connection, table: str, which: str, *arguments: int) -> list[Any]:
        rows = self._rows(database, f"SELECT * FROM {table} {which}", *arguments)
        if self.version < tables.FIRST_CHECKED_VERSION:
            return rows
        # A damaged index can lead to a sound row other than the one that was asked for.
        if any(tables.checksum(row[:-1]) != row[-1] or row[: len(arguments)] != arguments for row in rows):
            raise ValueError(f"a checksum in its table `{table}` does not match")
        return [row[:-1] for row in rows]

    def _check_tally(self, database: sqlite3.Connection, keys: list[int], table: str, *owners: int) -> None:
        if self.version >= tables.FIRST_CHECKED_VERSION:
            if tables.tally(keys) != tables.stored_tally(database, tables.tally_name(table, *owners)):
                raise ValueError(f"its table `{table}` does not have the rows that were written")

    def buffer(self, process: int) -> "SavedBuffer":
        return SavedBuffer(self, process)


class SavedBuffer:
    def __init__(self, reader: Reader, process: int) -> None:
        self._reader = reader
        self._process = process

    def figures(self) -> ByStep:
        reader, found = self._reader, {}
        with reader._open() as file, reader._transaction(file) as database:
            rows = reader._whole_rows(database, "figures", "WHERE process = ?", self._process)
            reader._check_tally(database, [row[1] for row in rows], "figures", self._process)
            if len(rows) > 2 * MAX_FIGURE_STEPS:  # a plot has a cell for every parameter at every step
                raise ValueError(f"it has figures for {len(rows):,} steps")
            for _, step, parameters, values in rows:
                numbers = np.frombuffer(parameters, "<i8")
                found[_step(step)] = Figures(numbers, np.frombuffer(values, "<f8").reshape(len(numbers), len(FIGURES)))
        return found

    def kept_steps(self, parameter: int) -> list[int]:
        reader = self._reader
        with reader._open() as file, reader._transaction(file) as database:
            query = "SELECT step, part FROM copies WHERE process = ? AND parameter = ? ORDER BY step"
            steps = [_step(step) for step, part in reader._rows(database, query, self._process, parameter) if part == 0]
            reader._check_tally(database, steps, "copies", self._process, parameter)
        return sorted(steps)

    def copies(self, parameter: int, steps: list[int]) -> Iterator[Copy]:
        reader, which = self._reader, "WHERE process = ? AND parameter = ? AND step = ? ORDER BY part"
        with reader._open() as file:
            for step in steps:
                with reader._transaction(file) as database:  # one for each, so that a live run can write in between
                    parts = reader._whole_rows(database, "copies", which, self._process, parameter, step)
                if not parts and step not in self.kept_steps(parameter):
                    raise InputError(f"the run has moved on from step {step}; take its history again")
                if not parts or [row[3] for row in parts] != list(range(len(parts))):
                    raise ValueError("a part of a copy is missing")
                *_, dtype, shape, _ = parts[0]
                if dtype not in DTYPES:
                    raise ValueError("a copy has an unknown type")
                bits = np.frombuffer(b"".join(row[-1] for row in parts), DTYPES[dtype])
                yield Copy(dtype, bits.reshape([int(size) for size in str(shape).split(",") if size]))


class LazyBuffer(SavedBuffer):
    """A live run's: the copies are in its file, which is opened only if they are asked for."""

    def __init__(self, path: Path, run: str, process: int, figures: ByStep) -> None:
        self._path, self._run, self._process, self._figures = path, run, process, figures

    @functools.cached_property
    def _reader(self) -> Reader:  # type: ignore[override]
        reader = Reader(self._path)
        if reader.run != self._run:
            raise InputError(f"{self._path} has been replaced by another run")
        return reader

    def figures(self) -> ByStep:
        return self._figures


Buffer = HistoryBuffer | SavedBuffer  # a history to read, in memory or on disk


def try_read(path: Path) -> Reader | None:
    with contextlib.suppress(InputError):
        return Reader(path)
    return None


def read_folder(folder: Path) -> list[Reader]:
    """The files of a run's processes so far. One that is only just being made is left out."""
    return [reader for path in sorted(folder.glob(f"*{SUFFIX}")) if (reader := try_read(path))]
