"""Full disks, read-only folders, and two runs in one folder."""

import os
import resource
import stat
import subprocess
import threading

import pytest
from command import report, write
from harness import in_fork
from in_process import Training
from jobs import ON_DEMAND, PATIENCE_S, RUN, SAVE, bits_after, slow, steps_in

import gradwhy


def test_a_full_temporary_folder_is_private_and_admitted(tmp_path, launch):
    write(tmp_path, ON_DEMAND)
    job = launch(*RUN, "train.py").await_script()
    job.train(20)
    (folder,) = job.own_folders()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    job.limit_files(0)
    job.train(80)
    assert job.end() == 0
    assert job.stdout == bits_after(100, tmp_path)
    document = report(tmp_path)
    assert (document["verdict"], document["complete"]) == ("learning", False)
    assert "observation is incomplete" in document["notes"][-1]
    assert "Traceback" not in job.stderr


@slow
def test_the_report_is_whole_if_the_disk_was_full_only_for_a_while(tmp_path, launch):
    write(tmp_path, ON_DEMAND)
    job = launch(*RUN, "train.py").await_script()
    job.limit_files(0)
    job.train(20)
    assert "cannot write" in job.await_message()
    job.limit_files(resource.RLIM_INFINITY)
    job.train(80)
    assert job.end() == 0
    assert [report(tmp_path)[key] for key in ("steps", "complete", "notes")] == [100, True, []]


@slow
@pytest.mark.parametrize("damage, save", [(["chmod", "500"], SAVE), (["rm", "-r"], [])])
def test_a_temporary_folder_that_is_locked_or_swept_away(tmp_path, launch, damage, save):
    write(tmp_path, ON_DEMAND)
    job = launch(*RUN, *save, "train.py", as_user=True).await_script()
    subprocess.run([*damage, *job.own_folders()], check=True)
    job.train(100)
    assert job.end() == 0
    assert job.stdout == bits_after(100, tmp_path)
    document = report(tmp_path)
    assert (document["steps"], document["complete"]) == ((100, True) if save else (0, False))
    assert "no backward pass was seen" not in job.stderr


def test_no_room_for_a_temporary_folder_is_one_line_before_the_script_starts(tmp_path, launch):
    write(tmp_path, "print('ran')", training=False)
    job = launch("run", "train.py", file_limit=0)
    assert (job.end(), job.stdout, job.stderr.count("\n")) == (2, "", 1)
    assert "TMPDIR" in job.stderr


@pytest.mark.parametrize(
    "output",
    [
        ["--json", "locked/report.json"],
        ["--save", "locked/earlier.gradwhy"],  # which can be written to, but not its journal
        pytest.param(["--save", "locked/new.gradwhy"], marks=slow),
        pytest.param(["--save", "locked/"], marks=slow),
    ],
)
def test_a_read_only_folder_is_one_line_before_the_script_starts(tmp_path, launch, output):
    write(tmp_path, "print('ran')", training=False)
    (tmp_path / "locked").mkdir()
    (tmp_path / "locked" / "earlier.gradwhy").touch()
    (tmp_path / "locked").chmod(0o500)
    job = launch("run", *output, "train.py", as_user=True)
    assert (job.end(), job.stdout, job.stderr.count("\n")) == (2, "", 1)
    assert "Permission denied" in job.stderr


@slow
def test_a_folder_that_turns_read_only_costs_the_files_and_not_the_report(tmp_path, launch):
    write(tmp_path, ON_DEMAND)
    expected = bits_after(100, tmp_path)
    job = launch(*RUN, *SAVE, "train.py", as_user=True).await_script()
    tmp_path.chmod(0o500)
    job.train(100)
    assert (job.end(), job.stdout) == (1, expected)
    for words in ["learned in 100 steps", "saving to", "cannot write report.json: Permission denied"]:
        assert words in " ".join(job.stderr.split())


def test_a_full_disk_leaves_no_half_of_a_json_report(tmp_path, launch):
    write(tmp_path, "", training=False)
    job = launch(*RUN, "train.py", file_limit=10)
    assert job.end() == 1
    assert "cannot write report.json: File too large" in job.stderr
    assert (tmp_path / "report.json").read_text() == ""


@pytest.mark.parametrize("room", [0, 5000])
def test_a_run_file_that_had_no_room_does_not_block_the_next_run(tmp_path, room):
    def child():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        with gradwhy.watch(save=tmp_path / "run") as run:
            Training().run(5)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return run.report.steps, run.report.notes

    steps, (note,) = in_fork(child)
    assert steps == 5
    assert "stopped at step" in note
    with gradwhy.watch(save=tmp_path / "run"):
        Training().run(3)
    assert steps_in(tmp_path / "run") == 3


@slow
@pytest.mark.parametrize("second_file", ["second.gradwhy", "run.gradwhy"])
def test_two_runs_in_one_folder_keep_apart(tmp_path, launch, second_file):
    write(tmp_path, ON_DEMAND)
    first = launch(*RUN, "--save", "run.gradwhy", "train.py")
    second = launch("run", "--json", "second.json", "--save", second_file, "train.py", temporary=first.temporary)
    for job in (first.await_script(), second.await_script(), first, second):
        job.train(20 if job is first else 35)
    first.stdout, first.stderr = first.process.communicate(timeout=PATIENCE_S)
    assert (first.process.returncode, second.end()) == (0, 0)
    assert (first.stdout, second.stdout) == (bits_after(40, tmp_path), bits_after(70, tmp_path))
    assert (report(tmp_path)["steps"], report(tmp_path, "second.json")["steps"]) == (40, 70)
    assert steps_in(tmp_path / second_file) == 70
    if second_file == "run.gradwhy":  # the later run has it
        assert "another run" in " ".join(report(tmp_path)["notes"])
        assert "as it was" not in " ".join(report(tmp_path)["notes"])
    else:
        assert steps_in(tmp_path / "run.gradwhy") == 40


def test_runs_that_start_together_do_not_refuse_each_other(tmp_path):
    refusals = []

    def keep_asking():
        for _ in range(30):
            try:
                gradwhy.watch(save=tmp_path / "run")
            except ValueError as error:
                refusals.append(error)

    threads = [threading.Thread(target=keep_asking) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (refusals, os.listdir(tmp_path)) == ([], [])
