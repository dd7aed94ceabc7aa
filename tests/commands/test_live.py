"""A long job, while it runs."""

import functools
import os
import pty
import signal
import subprocess
import time

import psutil
import pytest
from command import ENVIRONMENT, gradwhy, report, start, write
from waiting import wait_until

from gradwhy.evidence.setup import Heartbeat
from gradwhy.launch import liveness

slow = pytest.mark.slow
# It goes on until it finds a file named `end`.
SCRIPT = """\
import itertools, os, time, torch
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, {end}, 60)
try:
    for step in {steps}:
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        ({output} - x[:, :1]).square().mean().backward()
        optimizer.step()
        scheduler.step()
        time.sleep(0.01)
        if os.path.exists("end"):
            break
finally:
    open(f"ended{{os.environ.get('RANK', '')}}", "w").write(str(step))
"""


def job(folder, end=1, steps="range(6000)", output="net(x)"):
    write(folder, SCRIPT.format(end=end, steps=steps, output=output), training=False)


def read_until(stream, mark):
    seen = ""
    while mark not in seen and (line := stream.readline()):
        seen += line
    assert mark in seen
    return seen


wait_for = functools.partial(wait_until, seconds=120)


@slow
def test_an_alarm_is_printed_once_and_followed_and_the_page_is_kept_up_to_date(tmp_path):
    job(tmp_path, end=0)
    follower = start(tmp_path, "show", "--follow", "run.gradwhy")
    read_until(follower.stderr, "waiting for run.gradwhy")
    command = start(tmp_path, "run", "--save", "run.gradwhy", "--html", "page.html", "train.py")
    assert "while training goes on" in read_until(command.stderr, "[zero-learning-rate]")
    assert "still going" in read_until(follower.stdout, "[zero-learning-rate]")
    wait_for(lambda: (tmp_path / "page.html").exists() and "zero-learning-rate" in (tmp_path / "page.html").read_text())
    assert 'http-equiv="refresh"' in (tmp_path / "page.html").read_text()
    assert gradwhy(tmp_path, "show", "run.gradwhy").stdout.endswith("this run is still going\n")
    (tmp_path / "end").touch()
    for process, stream in ((command, command.stderr), (follower, follower.stdout)):
        rest = stream.read()
        assert process.wait() == 1 and "error[zero-learning-rate]" in rest and "while training goes on" not in rest
    assert 'http-equiv="refresh"' not in (tmp_path / "page.html").read_text()
    assert not list(tmp_path.glob(".*"))


@slow
def test_show_knows_a_job_that_was_killed_with_its_supervisor(tmp_path):
    job(tmp_path)
    command = start(tmp_path, "run", "--save", "run.gradwhy", "train.py", env={**ENVIRONMENT, "TMPDIR": str(tmp_path)})
    wait_for(lambda: "still going" in gradwhy(tmp_path, "show", "run.gradwhy").stdout)
    everyone = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in everyone:
            process.send_signal(number)
    command.wait()
    result = gradwhy(tmp_path, "show", "--follow", "run.gradwhy", "--json", "report.json")
    assert "the run was killed" in result.stdout and report(tmp_path)["run"]["ending"] == "killed"


def test_a_process_elsewhere_is_judged_by_its_silence_and_one_here_by_its_start():
    here = liveness.beat(None)
    beats = [
        here,
        Heartbeat(here.machine, here.process, 1.0),
        *(Heartbeat("other", 1, time.time() - s) for s in (30, 300)),
    ]
    assert list(map(liveness.is_alive, beats)) == [True, False, True, False]


@slow
def test_a_progress_bar_is_wiped_and_goes_on_below_the_alarm(tmp_path):
    job(tmp_path, steps="__import__('tqdm').trange(6000, ncols=60, nrows=20)", output="net(x).sign()")
    screen, terminal = pty.openpty()
    environment = {**ENVIRONMENT, "TERM": "xterm", "NO_COLOR": "1"}
    command, shown = start(tmp_path, "run", "train.py", stderr=terminal, env=environment), b""
    while b"/6000" not in shown.partition(b"gradwhy rule")[2]:
        shown += os.read(screen, 4096)
    (tmp_path / "end").touch()
    before, _, after = shown.partition(b"\r\x1b[Jgradwhy: at step")
    assert b"/6000" in before and b"\n" not in before and b"/6000" not in after.partition(b"gradwhy rule")[0]
    while b"parameters learned" not in b" ".join(shown.split()):
        shown += os.read(screen, 4096)
    assert command.wait() == 1


@slow
@pytest.mark.parametrize("ranks", [0, 2])
def test_stop_on_error_interrupts_every_rank(tmp_path, ranks):
    job(tmp_path, output="(net(x) if step < 30 else net(x) / 0)")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = start(tmp_path, "run", "--stop-on", "error", "--json", "report.json", *launcher * bool(ranks), "train.py")
    errors = " ".join(command.communicate()[1].split())
    assert command.returncode == 1 and "--stop-on interrupted the script at step" in errors
    assert [int(path.read_text()) < 5999 for path in tmp_path.glob("ended*")] == [True] * max(ranks, 1)
    assert (report(tmp_path)["findings"][0]["code"], report(tmp_path)["run"]["exception"]) == (
        "non-finite",
        "KeyboardInterrupt",
    )


@slow
def test_stop_on_error_also_ends_a_job_that_ignores_ctrl_c(tmp_path):
    job(tmp_path, output="net(x).sign()")
    ignore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_IGN), "stdin": subprocess.DEVNULL}
    result = gradwhy(tmp_path, "run", "--stop-on", "error", "train.py", **ignore)
    assert result.returncode == 1 and "killed by SIGTERM" in result.stderr
