"""Python's file operations give the same results through the redirect as on real files, and change none."""

import importlib
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch
from harness import in_fork
from hypothesis import strategies

from gradwhy.sandbox import redirect

NAMES = strategies.sampled_from(["log", "old", "old/a", "old/deep", "old/deep/b", "new", "new/a", "link", "link/a"])
OPERATIONS = {
    "write": lambda one, _: Path(one).write_text("new"),
    "append": lambda one, _: Path(one).open("a").write("more"),  # noqa: SIM115
    "create": lambda one, _: Path(one).open("x").close(),
    "touch": lambda one, _: Path(one).touch(),
    "truncate": lambda one, _: os.truncate(one, 1),
    "mkdir": lambda one, _: os.mkdir(one),
    "makedirs": lambda one, _: os.makedirs(one, exist_ok=True),
    "remove": lambda one, _: os.remove(one),
    "rmdir": lambda one, _: os.rmdir(one),
    "rmtree": lambda one, _: shutil.rmtree(one),
    "replace": lambda one, other: os.replace(one, other),
    "copy": lambda one, other: shutil.copy2(one, other),
}


def fill(folder):
    (folder / "old" / "deep").mkdir(parents=True)
    for name in ("log", "old/a", "old/deep/b"):
        (folder / name).write_text(name)
    (folder / "link").symlink_to("old")


def contents(folder):
    return {
        os.path.relpath(path, folder): path.read_bytes() if path.is_file() else path.is_symlink()
        for parent, folders, files in os.walk(folder)
        for path in (Path(parent, name) for name in [*folders, *files])
    }


def in_both(action):
    """What it returns and leaves on real files, and the same through the redirect."""
    results = []
    for is_redirected in (False, True):
        with tempfile.TemporaryDirectory() as root:
            fill(folder := Path(root, "project"))
            before = contents(folder)

            def child(folder=folder, is_redirected=is_redirected):
                os.chdir(folder)
                redirect.to(str(folder.with_name("scratch")) if is_redirected else None)
                return action(), contents(folder)

            results.append(in_fork(child))
            assert not is_redirected or contents(folder) == before
    return results


@hypothesis.settings(max_examples=30, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    strategies.lists(strategies.tuples(strategies.sampled_from(list(OPERATIONS)), NAMES, NAMES), max_size=12)
)
def test_any_sequence_of_operations(steps):
    def action():
        worked = []
        for name, *paths in steps:
            try:
                OPERATIONS[name](*paths)
            except OSError:
                worked.append(False)
            else:
                worked.append(True)
        return worked

    real, redirected = in_both(action)
    assert redirected == real


def save_and_resume():
    torch.save(torch.ones(2), "log.tmp")
    os.replace("log.tmp", "log")
    torch.jit.script(torch.nn.Linear(1, 1)).save("old/scripted.pt")
    os.remove("old/scripted.pt")
    return torch.load("log", mmap=True).tolist(), [path.name for path in sorted(Path("old").glob("**/*"))]


def use_a_database():
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs (loss)")
    database.close()
    size = os.path.getsize("runs.db")
    os.remove("runs.db")
    return size


def use_temporary_files():
    importlib.reload(tempfile)  # a trial imports it after the redirect is in place
    with tempfile.TemporaryDirectory(dir=".") as folder, tempfile.NamedTemporaryFile("w", dir=folder) as file:
        print("kept", file=file, flush=True)
        return shutil.copyfile(file.name, "old/a")


@pytest.mark.parametrize("action", [save_and_resume, use_a_database, use_temporary_files])
def test_what_training_scripts_do(action):
    (real, left), (redirected, seen) = in_both(action)
    assert (redirected, seen.keys()) == (real, left.keys())
