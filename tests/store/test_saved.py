"""Run files: written as training goes, read anywhere, and never lost or trusted."""

import random
import resource
import signal
import sqlite3
import tracemalloc
from pathlib import Path

import pytest
import torch
from command import gradwhy as command
from command import python, report, start, write
from harness import in_fork
from paths import OLD_RUN_FILES

import gradwhy
from gradwhy import store

VERSION_1 = OLD_RUN_FILES / "version1.gradwhy"


def train(steps, width=4):
    net = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Linear(width, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        net(torch.ones(width)).square().sum().backward()
        optimizer.step()


def test_a_version_1_file_opens_whole_with_no_framework(tmp_path):
    """`gradwhy run --save F --keep hash_layer.bias --every 10 examples/hashing.py` made it. Never make it again."""
    program = f"""
import sys
sys.modules["torch"] = None
import gradwhy
run = gradwhy.load({str(VERSION_1)!r})
track = run.history["hash_layer.bias"]
print(run.report.steps, run.report.findings[0].code, run.report.findings[0].site.line, len(run.history))
print(track.steps.tolist(), track.values.shape, f"{{track.values[-1, 0]:.6f}}", track.figures["gradient_norm"].max())
"""
    assert python(tmp_path, "-c", program).stdout == "40 zero-gradient 19 4\n[0, 10, 20, 30, 40] (5, 12) 0.063688 0.0\n"
    shown = command(tmp_path, "show", VERSION_1, "--json", "report.json")
    assert (shown.returncode, report(tmp_path)["verdict"]) == (1, "problems")
    assert "torch.sign(codes)" in shown.stdout


def test_it_opens_while_it_is_written_and_after_a_kill(tmp_path):
    write(tmp_path, "for n in range(10**9):\n    step()\n    n == 600 and print('ready', flush=True)")
    process = start(tmp_path, "run", "--save", "run.gradwhy", "--keep", "*", "train.py")
    assert process.stdout.readline() == "ready\n"
    assert "still going" in command(tmp_path, "show", "run.gradwhy").stdout
    earlier = gradwhy.load(tmp_path / "run.gradwhy").history["weight"].values
    process.send_signal(signal.SIGKILL)
    process.communicate(timeout=60)
    track = gradwhy.load(tmp_path / "run.gradwhy").history["weight"]
    assert track.steps.tolist() == list(range(len(track.steps)))
    assert len(earlier) > 16
    assert (track.values[: len(earlier)] == earlier).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.gradwhy", "train.py"]


def test_an_earlier_run_survives_one_that_fails_to_start(tmp_path):
    path = tmp_path / "run.gradwhy"
    path.write_bytes(VERSION_1.read_bytes())
    write(tmp_path, "net(torch.ones(9))")
    result = command(tmp_path, "run", "--save", "run.gradwhy", "train.py")
    assert "run.gradwhy is as it was" in result.stderr
    with pytest.raises(RuntimeError), gradwhy.watch(save=path):
        torch.ones(1).backward()
    assert path.read_bytes() == VERSION_1.read_bytes()
    earlier = gradwhy.load(path)
    with gradwhy.watch(save=path):
        train(3)
    assert gradwhy.load(path).report.steps == 3
    with pytest.raises(ValueError, match="replaced by another run"):
        _ = earlier.history["hash_layer.bias"].values


def test_a_damaged_earlier_run_does_not_cost_the_new_one(tmp_path):
    (tmp_path / "run").write_bytes(VERSION_1.read_bytes()[:-5000])
    with gradwhy.watch(save=tmp_path / "run"):
        train(3)
    assert gradwhy.load(tmp_path / "run").report.steps == 3


def test_reading_one_parameter_loads_no_other(tmp_path):
    with gradwhy.watch(keep="*", save=tmp_path / "run"):
        train(30, width=500)
    tracemalloc.start()
    values = gradwhy.load(tmp_path / "run").history["1.bias"].values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values.shape == (31, 1)
    assert peak < 1_000_000 < (tmp_path / "run").stat().st_size / 30


def test_a_copy_larger_than_a_part_or_the_budget_is_saved_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 100)
    with gradwhy.watch(keep="0.weight") as memory, gradwhy.watch(keep="0.weight", save=tmp_path / "run", budget=50):
        train(3, width=9)
    assert (gradwhy.load(tmp_path / "run").history["0.weight"].values == memory.history["0.weight"].values).all()


def test_a_full_disk_ends_the_recording_and_not_the_training(tmp_path):
    def child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        with gradwhy.watch(keep="*", save=tmp_path / "run", budget="100kB") as run:
            train(200, width=50)
        return run.report.steps, {p.status for p in run.report.parameters}, run.history.notes

    steps, statuses, notes = in_fork(child)
    assert (steps, statuses) == (200, {"learning"})
    assert "stopped at step" in notes[0]
    assert 2 < len(gradwhy.load(tmp_path / "run").history["0.weight"].values) < 200


def newer(path):
    path.write_bytes(VERSION_1.read_bytes())
    sqlite3.connect(path).execute("PRAGMA user_version = 3").connection.close()


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda path: None, "No such file"),
        (Path.touch, "empty"),
        (lambda path: torch.save({}, path), "not a gradwhy run file"),
        (lambda path: sqlite3.connect(path).execute("CREATE TABLE t (a)").connection.close(), "not a gradwhy run file"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-5000]), "truncated"),
        (newer, "newer gradwhy"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, make, cause):
    make(tmp_path / "run")
    result = command(tmp_path, "show", "run")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_a_damaged_file_is_read_or_refused(tmp_path):
    generator, original, refused = random.Random(0), VERSION_1.read_bytes(), 0
    written = [index for index, byte in enumerate(original) if byte]
    for _ in range(300):
        damaged = bytearray(original)
        for index in generator.sample(written, 3):
            damaged[index] = generator.randrange(256)
        (tmp_path / "run").write_bytes(damaged)
        try:
            run = gradwhy.load(tmp_path / "run")
            str(run.report)
            [(track.figures, track.kept and track.values) for track in run.history.values()]
        except gradwhy.errors.InputError:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (["--keep", "*"], "needs --save"),
        (["--save", ""], "--save needs"),
        (["--save", "train.py"], "will not overwrite"),
        (["--html", "train.py"], "will not overwrite"),
        (["--save", "same", "--json", "same"], "two purposes"),
    ],
)
def test_bad_outputs(tmp_path, arguments, complaint):
    write(tmp_path, "print('ran')", training=False)
    result = command(tmp_path, "run", *arguments, "train.py")
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
