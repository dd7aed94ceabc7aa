"""Kills and interrupts, at any moment."""

import inspect
import os
import random
import signal
import sys
import time

import pytest
from command import call, report, write
from harness import in_fork
from in_process import Training, traces_in_torch
from jobs import OUR_FOLDER, PATIENCE_S, RUN, SAVE, slow, steps_in, wait_until

import gradwhy

SENDERS = {
    "script": lambda job, number: os.kill(job.trainer, number),
    "gradwhy": lambda job, number: os.kill(job.process.pid, number),
    "group": lambda job, number: os.killpg(job.process.pid, number),
}
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
ENDLESS = """
import os, time
print(os.getpid(), flush=True)
with open("progress", "wb", buffering=0) as progress:
    while True:
        step()
        progress.write(b".")
        time.sleep(0.001)
"""


@pytest.mark.parametrize(
    "number, target",
    [
        (signal.SIGKILL, "group"),
        *(pytest.param(number, "script", marks=slow) for number in SIGNALS),
        *(pytest.param(number, "gradwhy", marks=slow) for number in (signal.SIGKILL, signal.SIGTERM)),
        pytest.param(signal.SIGINT, "group", marks=slow),  # Ctrl-C
    ],
)
def test_a_signal_in_mid_training_loses_only_the_last_moments(tmp_path, launch, number, target):
    write(tmp_path, ENDLESS)
    job = launch(*RUN, *SAVE, "train.py").await_script()
    chance = random.Random(f"{number} {target}")
    wanted = chance.randrange(100, 400)  # past the steps that are written at once
    (folder,) = job.own_folders()
    wait_until(lambda: min(steps_in(folder), steps_in(tmp_path / "run.gradwhy")) >= wanted)
    time.sleep(chance.random() * 0.3)  # picks the moment; nothing depends on its length
    SENDERS[target](job, number)
    assert job.end() == -number
    made = (tmp_path / "progress").stat().st_size
    saved, document = gradwhy.load(tmp_path / "run.gradwhy"), report(tmp_path)
    least = made - 1 if number == signal.SIGINT else wanted  # Python runs its exit handlers after Ctrl-C
    assert (document["verdict"], document["complete"], saved.report.verdict) == ("learning", True, "learning")
    assert least <= document["steps"] <= made + 1
    assert least <= saved.report.steps <= made + 1
    kept = saved.history["bias"].steps.tolist()
    assert kept[: least - 1] == list(range(least - 1))
    assert job.stderr.count("gradwhy: learning") == 1
    assert sorted(os.listdir(tmp_path)) == ["progress", "report.json", "run.gradwhy", "train.py"]


@pytest.mark.parametrize(
    "number, target", [(signal.SIGKILL, "gradwhy"), (signal.SIGTERM, "gradwhy"), (signal.SIGINT, "group")]
)
def test_a_signal_while_gradwhy_starts_leaves_no_script_and_no_folder(tmp_path, launch, number, target):
    write(tmp_path, "import signal\nsignal.pause()", training=False)
    job = launch(*RUN, "train.py")
    deadline = time.monotonic() + PATIENCE_S
    while not job.own_folders():  # without a pause, to come before the script does
        assert time.monotonic() < deadline
    SENDERS[target](job, number)
    assert job.end() in (-number, 1)  # Python exits with 1 if it is interrupted while it starts
    assert "launch.py" not in job.stderr


@slow
@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_while_the_report_is_written_does_not_lose_it(tmp_path, launch, number):
    write(tmp_path, "", training=False)
    os.mkfifo(tmp_path / "report.json")  # holds gradwhy up until it is read
    job = launch(*RUN, "train.py")
    assert job.await_message()
    os.kill(job.process.pid, number)
    if number == signal.SIGKILL:
        job.process.wait()
    reader = call(["cat", "report.json"], tmp_path)
    assert '"no-training-seen"' in reader.stdout
    assert job.end() == (-number if number == signal.SIGKILL else 0)


@slow
@pytest.mark.parametrize(
    "ending, status",
    [("1 / 0", 1), ("os._exit(3)", 3), ("os.execlp('true', 'true')", 0)],
)
def test_every_ending_gets_a_report_and_leaves_no_folder(tmp_path, launch, ending, status):
    write(tmp_path, f"import os\nfor _ in range(20): step()\n{ending}")
    assert launch(*RUN, "train.py").end() == status
    assert report(tmp_path)["verdict"] == "learning"


def can_raise(code):
    """Python drops an exception in a weak reference's callback, and in a generator that is being closed."""
    return not code.co_flags & inspect.CO_GENERATOR and code.co_name not in ("forget", "_died")


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=slow) for seed in range(2, 10))])
def test_an_interrupt_inside_our_code_reaches_the_script_and_watching_goes_on(seed):
    """Ctrl-C in a notebook, or a signal handler that raises, can strike in any of our functions."""
    kind, calls = [KeyboardInterrupt, TimeoutError][seed % 2], iter(range(random.Random(seed).randrange(1500)))

    def strike(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(OUR_FOLDER) and can_raise(frame.f_code):
            if next(calls, None) is None:
                raise kind

    def child():
        with gradwhy.watch(keep="*") as run:
            training = Training()
            training.run(seed % 4)
            with pytest.raises(kind):
                sys.setprofile(strike)
                training.run(100)
            training.run(20)
        return run.report.verdict, run.report.complete, run.report.steps >= 20, traces_in_torch()

    assert in_fork(child) == ("learning", True, True, [])
