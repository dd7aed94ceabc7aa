"""Forked and spawned processes."""

import os
import re

import pytest
from command import report, write
from harness import run_file
from in_process import alarms_of
from jobs import BITS, RUN, SAVE, SIGN_LINE, bits_after, faults_in, slow

import gradwhy

LOADING = """
if __name__ == "__main__":
    data = torch.utils.data.TensorDataset(torch.randn(480, 4))
    for (x,) in torch.utils.data.DataLoader(data, 16, shuffle=True, num_workers=1, multiprocessing_context={!r}):
        step()
    {}"""
WORKER = f"""
def work():
    for number in range(60):
        step(fault=number >= 20)
    {BITS}
if __name__ == "__main__":
    import multiprocessing, sys
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    worker.start()
    worker.join()
"""


@slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_change_nothing_and_make_no_file(tmp_path, launch, method):
    write(tmp_path, LOADING.format(method, BITS))
    write(tmp_path, LOADING.format("fork", BITS), name="bare.py")
    job = launch(*RUN, "--save", "runs/", "train.py")
    assert (job.end(), job.stdout) == (0, run_file(tmp_path / "bare.py", watched=False).stdout)
    assert re.fullmatch(r"gradwhy: learning; loss \S+ -> \S+; 2 of 2 parameters learned in 30 steps\n", job.stderr)
    assert len(os.listdir(tmp_path / "runs")) == 1


@slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_trains_is_watched(tmp_path, launch, method):
    write(tmp_path, WORKER)
    job = launch(*RUN, *SAVE, "train.py", method)
    assert (job.end(), job.stdout) == (1, bits_after(20, tmp_path))
    assert faults_in(report(tmp_path)) == [("zero-gradient", SIGN_LINE)]
    assert alarms_of(gradwhy.load(tmp_path / "run.gradwhy")) == ["zero-gradient"]


@slow
def test_a_fork_that_does_not_train_adds_nothing_to_the_report(tmp_path, launch):
    source = """
        import os, sys
        for number in range(60):
            step(fault=number < 15)
            if number == 14 and not os.fork():
                sys.exit()
        os.wait()
    """
    write(tmp_path, source)
    job = launch(*RUN, "--save", "runs/", "train.py")
    assert (job.end(), report(tmp_path)["findings"]) == (0, [])
    assert len(os.listdir(tmp_path / "runs")) == 1
