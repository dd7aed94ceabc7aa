"""`gradwhy check`, through the real command."""

import json
import os
import pty
import signal
import subprocess
import time

import psutil
import pytest
import syscalls
from command import gradwhy, report, start, write

slow = pytest.mark.slow
# It sets no seed, and its rate is a thousand times too low.
SCRIPT = """\
import os, shutil, subprocess, sys, time
import numpy as np
import torch
net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=1e-4)
rng = np.random.default_rng()
def train(steps=120, after=lambda step: None):
    for step in range(steps):
        x = torch.from_numpy(rng.normal(size=(32, 4))).float() + 0.01 * np.random.rand()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(x), x[:, :1]).backward()
        optimizer.step()
        after(step)
"""
# It fails if it finds what an earlier trial has left, or does not find what it has written itself.
WRITES = """
assert open("log.txt").read() == "old" and os.listdir("runs") == ["first"] and not os.path.exists(sys.argv[1] + "/new")
shutil.rmtree("runs")
os.makedirs("runs/second")
with open("log.txt", "a") as log:
    log.write(" and new")
torch.save(net.state_dict(), "best.pt")
torch.save(net.state_dict(), sys.argv[1] + "/new")
net.load_state_dict(torch.load("best.pt"))
assert open("log.txt").read() == "old and new" and os.listdir("runs") == ["second"]
print("output of the script")
"""
BY_A_CHILD = """
status = subprocess.run(f"echo shell >> log.txt; rm {sys.argv[1]}/kept", shell=True).returncode
"""


def prepare(tmp_path, source):
    folder, outside = tmp_path / "project", tmp_path / "outside"
    for path in (folder / "runs" / "first", outside, tmp_path / "temporary"):
        path.mkdir(parents=True)
    for path in (folder / "log.txt", folder / "best.pt", outside / "kept"):
        path.write_text("old")
    write(folder, SCRIPT + source, training=False)
    return folder, outside


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def check(tmp_path, source, *options, **how):
    """Its result and its JSON. Nothing may be left behind."""
    folder, outside = prepare(tmp_path, source)
    before, environment = files(tmp_path), {"TMPDIR": str(tmp_path / "temporary")}
    result = gradwhy(folder, "check", "--json", "-", *options, "train.py", str(outside), env=environment, **how)
    assert files(tmp_path) == before
    return result, json.loads(result.stdout or "null")


def rows(document):
    return {each["name"]: each for each in document["experiments"]}


def processes_in(folder):
    found = psutil.process_iter(["cwd", "status"])
    return [each for each in found if each.info["cwd"] == str(folder) and each.info["status"] != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("preexec_fn", [None, pytest.param(syscalls.without_the_right_to_mount, marks=slow)])
def test_trials_leave_nothing_behind_and_start_alike(tmp_path, preexec_fn):
    source = (
        WRITES + BY_A_CHILD + "assert status == 0\nsubprocess.Popen(['sleep', '100'], start_new_session=True)\ntrain()"
    )
    result, document = check(tmp_path, source, preexec_fn=preexec_fn)
    assert result.returncode == 1 and result.stderr.startswith("error[rate-too-low]"), result.stderr
    assert "output of the script" not in result.stderr
    assert document["findings"][0]["site"]["line"] == 5
    trials = rows(document)["rate"]["trials"]
    assert trials[0]["name"] == "your script" and "a rate of 0.01" in [trial["name"] for trial in trials]
    assert len({trial["loss"]["start"] for trial in trials}) == 1
    assert not processes_in(tmp_path / "project")


@slow
def test_without_an_overlay_python_is_redirected_and_a_child_is_refused(tmp_path):
    source = WRITES + BY_A_CHILD + "assert status != 0\ntrain()"
    result, document = check(tmp_path, source, preexec_fn=syscalls.without(syscalls.UNSHARE))
    assert [finding["code"] for finding in document["findings"]] == ["rate-too-low"], result.stderr


@slow
def test_a_script_that_a_refusal_ends_is_judged_on_what_it_ran(tmp_path):
    source = "train()\nsubprocess.run('echo done > log.txt', shell=True, check=True)"
    result, document = check(tmp_path, source, preexec_fn=syscalls.without(syscalls.UNSHARE))
    rate = rows(document)["rate"]  # a crash leaves it open how long the script would have trained
    assert rate["outcome"] == "not-tried" and "at 0.1 the same run ends at 0.01" in rate["detail"]
    assert "Permission denied" in result.stderr
    assert any("the kernel refuses a write" in note for note in document["notes"])


def test_where_nothing_is_enforced_it_asks_first(tmp_path):
    result, _ = check(tmp_path, "train()", preexec_fn=syscalls.without(syscalls.LANDLOCK), stdin=subprocess.DEVNULL)
    assert result.returncode == 2 and "cannot keep a trial from writing" in result.stderr and "--yes" in result.stderr


@slow
@pytest.mark.parametrize("answer", ["y", "", None])
def test_the_answer_decides(tmp_path, answer):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    bare = syscalls.without(syscalls.LANDLOCK, syscalls.UNSHARE)
    result, document = check(
        tmp_path, WRITES + "train(5)", *["--yes"] * (answer is None), preexec_fn=bare, stdin=terminal
    )
    assert ("Go on? [y/N]" in result.stderr) == (answer is not None)
    assert (result.returncode, document and document["steps"]) == ((2, None) if answer == "" else (0, 5))


@slow
def test_an_error_in_the_first_run_ends_the_check(tmp_path):
    result, document = check(tmp_path, "net.register_forward_hook(lambda *call: call[2].sign())\ntrain()")
    assert (result.returncode, document["experiments"]) == (1, [])
    assert [finding["code"] for finding in document["findings"]] == ["zero-gradient"]


@slow
def test_a_script_that_crashes_has_its_output_shown_and_its_status_kept(tmp_path):
    result, document = check(tmp_path, "print('no data in \\x1b[2J')\nsys.exit(7)")
    assert (result.returncode, document["verdict"]) == (7, "no-training-seen")
    assert "the script failed, after this output:\n  | no data in ?[2J" in result.stderr


@slow
def test_trials_that_cannot_run_side_by_side_run_alone(tmp_path):
    source = (
        f"import socket\nport = socket.socket(socket.AF_UNIX)\nport.bind('\\0{tmp_path.name}{os.getpid()}')\ntrain()"
    )
    result, document = check(tmp_path, source, "--jobs", "2")
    assert (rows(document)["input"]["outcome"], rows(document)["rate"]["outcome"]) == ("held", "found"), result.stderr


@slow
def test_the_time_limit_shortens_the_trials_and_ends_the_check(tmp_path):
    _, document = check(tmp_path, "train(10_000, lambda step: time.sleep(0.2))", "--time-limit", "14", "--jobs", "1")
    assert 0 < document["steps"] < 70
    assert "the time limit was reached, so this is what is known so far" in document["notes"]


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(tmp_path, number):
    source = f"""
def stall(step):
    if step == 30 and is_trial:
        child = subprocess.Popen(["sleep", "100"], start_new_session=True)
        os.kill({os.getpid()}, {signal.SIGUSR1.value})
        child.wait()
is_trial = "factor" in os.environ["GRADWHY_RUN"]
train(after=stall)"""
    folder, _ = prepare(tmp_path, source)
    stalled, environment = [], {**os.environ, "TMPDIR": str(tmp_path / "temporary")}
    old = signal.signal(signal.SIGUSR1, lambda *_: stalled.append(True))
    command = start(folder, "check", "--json", str(tmp_path / "report.json"), "train.py", env=environment)
    while not stalled and command.poll() is None:
        time.sleep(0.05)
    os.killpg(command.pid, number)
    _, errors = command.communicate()
    psutil.wait_procs(processes_in(folder), timeout=0 if number == signal.SIGINT else 20)
    signal.signal(signal.SIGUSR1, old)
    assert (command.returncode, processes_in(folder), os.listdir(tmp_path / "temporary")) == (-number, [], [])
    if number == signal.SIGINT:
        assert "the check was interrupted" in errors
        assert rows(report(tmp_path))["rate"]["outcome"] == "not-tried"


@slow
def test_under_torchrun(tmp_path):
    source = """
torch.distributed.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(net)
open(f"rank{torch.distributed.get_rank()}.log", "w").close()
for group in optimizer.param_groups:
    group["lr"] = 0.01
train(100_000)"""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result, document = check(tmp_path, source, "--steps", "20", *launcher)
    assert {rows(document)[name]["outcome"] for name in ("input", "samples")} == {"held"}, result.stderr
    assert len(rows(document)["rate"]["trials"]) > 2


@slow
def test_progress_is_shown_on_a_terminal_and_the_page_has_the_trials(tmp_path):
    folder, _ = prepare(tmp_path, "train(after=lambda step: time.sleep(0.005))")
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    command, shown = start(folder, "check", "--html", "page.html", "train.py", stderr=terminal, env=environment), b""
    while b"parameters learned" not in b" ".join(shown.split()):
        shown += os.read(screen, 4096)
    assert command.wait() == 1
    assert b"gradwhy: first run" in shown and b"now trying" in shown
    page = (folder / "page.html").read_text()
    assert 'id="trials-rate"' in page and "<b>a rate of 0.01" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage: gradwhy check"),
        (["--time-limit", "nan", "train.py"], "expected a number of seconds above 0"),
        (["--jobs", "0", "train.py"], "expected a whole number of at least 1"),
        (["--json", "train.py", "train.py"], "train.py"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, arguments, message):
    write(tmp_path, "")
    result = gradwhy(tmp_path, "check", *arguments)
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1
