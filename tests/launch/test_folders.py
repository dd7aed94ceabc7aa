"""`--save FOLDER/` keeps every group of workers of a job, and replaces only an earlier run."""

import time

import pytest
from command import gradwhy as command
from command import write

from gradwhy import load, store
from gradwhy.launch.options import Options
from gradwhy.observe.recording.recorder import Recorder


def work(folder, run, began, rank, steps, job="job"):
    """As a worker of a launcher that began at that time."""
    recorder = Recorder(Options(run=run, began=began, save=str(folder)))
    evidence = recorder.evidence
    evidence.rank, evidence.ranks, evidence.job, evidence.started = rank, 2, job, time.time()
    evidence.steps = evidence.time = steps
    recorder.finish("finished")
    return recorder


def steps_in(folder):
    return {reader._path.stem: [e.steps for e in reader.processes.values()] for reader in store.read_folder(folder)}


def test_a_second_group_has_files_of_its_own_and_a_later_run_replaces_both(tmp_path):
    began = time.time()
    for steps in (5, 9):
        for rank in (0, 1):
            last = work(tmp_path, "first", began, rank, steps)
    last.resume()
    last.finish("finished")
    (tmp_path / "rank-0.3.gradwhy").touch()  # killed as it began
    assert steps_in(tmp_path) == {"rank-0": [5], "rank-1": [5], "rank-0.2": [9], "rank-1.2": [9]}
    assert load(tmp_path).report.steps == 9
    began = time.time()
    for rank in (0, 1):
        work(tmp_path, "second", began, rank, 3)
    assert steps_in(tmp_path) == {"rank-0": [3], "rank-1": [3]}
    assert load(tmp_path).report.steps == 3


@pytest.mark.parametrize("folders", [["shared", "shared"], ["a", "b"]])
def test_machines_that_swap_their_ranks_at_a_restart(tmp_path, monkeypatch, folders):
    began = time.time()
    for restart in (0, 1):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restart))
        for node, name in enumerate(folders):
            (tmp_path / name).mkdir(exist_ok=True)
            work(tmp_path / name, f"node{node}", began, node ^ restart, 5 + restart, job=f"port {restart}")
    assert len(list(tmp_path.rglob("*.gradwhy"))) == 4
    assert load(tmp_path).report.steps == 6


def test_a_command_for_each_worker_that_is_restarted(tmp_path, monkeypatch):
    work(tmp_path, "first", time.time(), 0, 5)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    work(tmp_path, "second", 0.0, 0, 9, job="another port")
    assert steps_in(tmp_path) == {"rank-0": [5], "rank-0.2": [9]}
    assert load(tmp_path).report.steps == 9


def test_two_runs_with_restarts_are_still_told_apart(tmp_path):
    for run in ("a", "b"):
        (tmp_path / run).mkdir()
        for rank in (0, 1, 0, 1):
            work(tmp_path / run, run, time.time(), rank, 5)
    with pytest.raises(ValueError, match="different runs: both are rank 0"):
        load(tmp_path)


@pytest.mark.slow
def test_torchrun_restarts_its_workers(tmp_path):
    script = """
        import os, torch.distributed as dist
        restart = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        rank, meeting = int(os.environ["RANK"]), f"file://{os.getcwd()}/store{restart}"
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
        for _ in range(20 + 10 * restart):
            step()
        dist.barrier()
        dist.destroy_process_group()
        assert restart
    """
    write(tmp_path, script)
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"
    command(tmp_path, "run", "--save", "runs/", *torchrun, "--master-port=0", "train.py")
    found = steps_in(tmp_path / "runs")
    assert (sorted(found), found["rank-0.2"]) == (["rank-0", "rank-0.2", "rank-1", "rank-1.2"], [30])
    assert "in 30 steps" in command(tmp_path, "show", "runs").stdout
