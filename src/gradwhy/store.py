"""The run file: one SQLite database, with a row of evidence for each process."""

import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from gradwhy.evidence import Evidence

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"gwhy")
SUFFIX = ".gradwhy"

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE evidence (process INTEGER PRIMARY KEY, record BLOB NOT NULL);
COMMIT;
"""


def encode(evidence: Evidence) -> bytes:
    # MessagePack, because JSON cannot hold NaN.
    return msgspec.msgpack.encode(evidence)


class Writer:
    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def write(self, record: bytes) -> None:
        self._database.execute("REPLACE INTO evidence VALUES (0, ?)", (record,))

    def close(self) -> None:
        self._database.close()


def read(path: Path) -> list[Evidence]:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
        rows = database.execute("SELECT record FROM evidence ORDER BY process").fetchall()
    return [msgspec.msgpack.decode(record, type=Evidence) for (record,) in rows]


def read_folder(folder: Path) -> list[Evidence]:
    """The evidence of every process so far. A file that is only just being made counts as empty."""
    found = []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        try:
            found += read(path)
        except sqlite3.OperationalError:
            continue
    return found
