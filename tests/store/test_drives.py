"""Run files and the drives that they lie on: locks, the lack of them, and odd paths."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
from pathlib import PureWindowsPath

import pytest
from command import python

from gradwhy import store
from gradwhy.errors import InputError
from gradwhy.store import database

# Every request for a lock fails, as on NFS with no lock service (ENOLCK) or Lustre without `flock` (ENOSYS).
NO_LOCKS = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>
int fcntl64(int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    if (command == F_SETLK || command == F_SETLKW || command == F_GETLK) { errno = REFUSAL; return -1; }
    return syscall(SYS_fcntl, file, command, va_arg(rest, void *));
}
int fcntl(int, int, ...) __attribute__((alias("fcntl64")));
"""

PRELUDE = """
import os, sqlite3, sys
from pathlib import Path
import numpy as np
from gradwhy import store
from gradwhy.store import database
from gradwhy.store.buffer import Changes, Copy
path = Path("run.gradwhy")
def write(process, steps):
    writer = store.Writer(path, "run", process, {})
    for step in range(steps):
        writer.write(store.encode({"steps": step}), {}, Changes([(1, step, Copy("float64", np.ones(999)))], []))
    return writer
def lengths():
    reader = store.Reader(path)
    buffers = map(reader.buffer, reader.processes)
    return [len(list(buffer.copies(1, buffer.kept_steps(1)))) for buffer in buffers]
try:
    sqlite3.connect("plain.db", 0).execute("BEGIN IMMEDIATE")
    sys.exit("this drive has locks")
except sqlite3.OperationalError:
    os.remove("plain.db")
"""


@pytest.fixture(params=["ENOLCK", "ENOSYS"])
def no_locks(request, tmp_path_factory):
    if not shutil.which("cc") or os.uname().sysname != "Linux":
        pytest.skip("needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("no_locks") / "no_locks.so"
    command = ["cc", "-shared", "-fPIC", f"-DREFUSAL={request.param}", "-xc", "-", "-o", library]
    subprocess.run(command, input=NO_LOCKS, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


def test_writers_and_readers_take_turns_on_a_drive_without_locks(tmp_path, no_locks):
    program = """
write(0, 1)
for process in (1, 2, 3):
    if not os.fork():
        write(process, 60)
        os._exit(0)
for _ in range(10):
    lengths()
print([os.wait()[1] for _ in range(3)], lengths(), os.listdir())
"""
    result = python(tmp_path, "-c", PRELUDE + program, env=no_locks)
    assert result.stdout == "[0, 0, 0] [1, 60, 60, 60] ['run.gradwhy']\n", result.stderr


def test_a_kill_in_the_middle_of_a_write_on_a_drive_without_locks(tmp_path, no_locks):
    program = """
if not os.fork():
    with write(0, 5)._database.transaction(writing=True) as connection:
        connection.execute("UPDATE copies SET data = zeroblob(2000000)")  # more than SQLite keeps in memory
        os.kill(os.getpid(), 9)
os.wait()
print(sorted(os.listdir()))
database.ABANDONED_S = 0
print(lengths(), os.listdir())
"""
    result = python(tmp_path, "-c", PRELUDE + program, env=no_locks)
    left = ["run.gradwhy", "run.gradwhy-journal", "run.gradwhy.lock"]
    assert result.stdout == f"{left}\n[5] ['run.gradwhy']\n", result.stderr


@pytest.mark.parametrize("look", [store.Reader, store.check_target])
def test_a_look_at_a_live_run_keeps_the_writers_lock(tmp_path, look):
    other = "import sqlite3; sqlite3.connect('run', 0).execute('BEGIN IMMEDIATE')"
    with (
        contextlib.closing(store.Writer(tmp_path / "run", "run", 1, {})) as writer,
        writer._database.transaction(writing=True),
    ):
        look(tmp_path / "run")
        assert "database is locked" in python(tmp_path, "-c", other).stderr


def test_sqlite_opens_the_address_of_a_unc_path(tmp_path):
    """Outside Windows, //tmp/folder is /tmp/folder."""
    store.Writer(tmp_path / "run", "id", 1, {}).close()
    path = PureWindowsPath(f"/{tmp_path}/run")
    assert path.drive.startswith("\\\\")
    with contextlib.closing(sqlite3.connect(f"{database.uri(path)}?mode=rw", uri=True)) as connection:
        assert connection.execute("SELECT id FROM run").fetchall() == [("id",)]
    assert database.uri(PureWindowsPath(r"C:\my runs\a#1")) == "file:///C:/my%20runs/a%231"


def test_a_name_that_means_something_in_an_address(tmp_path):
    path = tmp_path / "50%25 é?mode=ro#1"
    store.Writer(path, "id", 1, {}).close()
    assert (store.Reader(path).run, list(tmp_path.iterdir())) == ("id", [path])


def test_a_database_whose_tables_are_still_in_its_log_is_not_taken_for_a_failed_start(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "theirs.db")) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE results (loss)")
        with pytest.raises(InputError, match="will not overwrite"):
            store.check_target(tmp_path / "theirs.db")
