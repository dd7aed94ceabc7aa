"""A run file's tables, and how damage to them shows.

Each row ends in a checksum. Damage to a page or an index can also lose a whole row, so each set of rows that is read
together has a *tally* of its keys.
"""

import sqlite3
import zlib
from collections.abc import Iterable, Sequence

FORMAT_VERSION = 2
FIRST_CHECKED_VERSION = 2

_FIGURES = "process INTEGER, step INTEGER, parameters BLOB, figures BLOB"
_COPIES = "process INTEGER, parameter INTEGER, step INTEGER, part INTEGER, dtype TEXT, shape TEXT, data BLOB"
_COLUMNS = {
    1: {
        "run": "id TEXT NOT NULL, settings BLOB NOT NULL",
        "evidence": "process INTEGER PRIMARY KEY, record BLOB NOT NULL",
        "figures": f"{_FIGURES}, PRIMARY KEY (process, step)",
        "copies": f"{_COPIES}, PRIMARY KEY (process, parameter, step, part)",
    },
    2: {
        "run": "id TEXT NOT NULL, settings BLOB NOT NULL, checksum INTEGER",
        "evidence": "process INTEGER PRIMARY KEY, record BLOB NOT NULL, checksum INTEGER",
        "figures": f"{_FIGURES}, checksum INTEGER, PRIMARY KEY (process, step)",
        "copies": f"{_COPIES}, checksum INTEGER, PRIMARY KEY (process, parameter, step, part)",
        "tallies": "name TEXT PRIMARY KEY, tally INTEGER",
    },
}


def definitions(version: int) -> list[str]:
    return [f"CREATE TABLE {name} ({columns})" for name, columns in _COLUMNS[version].items()]


def are_intact(database: sqlite3.Connection, version: int) -> bool:
    """To the letter: a view or a computed column in their place would have SQLite run what the file says."""
    found = {sql for (sql,) in database.execute("SELECT sql FROM sqlite_master")}
    return version in _COLUMNS and found >= {*definitions(version)}


def run_id(database: sqlite3.Connection) -> object:
    return (database.execute("SELECT id FROM run").fetchone() or [None])[0]


def checksum(cells: Sequence[object]) -> int:
    value = 0
    for cell in cells:
        value = zlib.crc32(cell if isinstance(cell, bytes | memoryview) else f"{cell}\0".encode(), value)
    return value


def put(database: sqlite3.Connection, table: str, *cells: object) -> None:
    database.execute(f"REPLACE INTO {table} VALUES ({'?, ' * len(cells)}?)", (*cells, checksum(cells)))


def tally(keys: Iterable[object]) -> int:
    return sum(checksum([key]) for key in keys)


def tally_name(table: str, *owners: int) -> str:
    return "/".join(map(str, [table, *owners]))


def stored_tally(database: sqlite3.Connection, name: str) -> object:
    return (database.execute("SELECT tally FROM tallies WHERE name = ?", (name,)).fetchone() or [0])[0]


def add_to_tally(database: sqlite3.Connection, name: str, change: int) -> None:
    if change and not database.execute("UPDATE tallies SET tally = tally + ? WHERE name = ?", (change, name)).rowcount:
        database.execute("INSERT INTO tallies VALUES (?, ?)", (name, change))
