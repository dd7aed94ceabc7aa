"""`gradwhy fix`, through the real command."""

import json
import os
import signal
import subprocess
import time

import pytest
import syscalls
from command import GRADWHY, gradwhy, report, start

slow = pytest.mark.slow
MODEL = """\
import torch


class Net(torch.nn.Module):
\tdef __init__(self):
\t\tsuper().__init__()
\t\tself.body, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)

\tdef forward(self, x):
\t\t"größe"; return self.head(self.body(x).tanh().detach())  # é
"""
TRAIN = """\
import torch
from model import Net

x = torch.randn(64, 4)
net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(40):
    loss = torch.nn.functional.mse_loss(net(x), x[:, :1])
    loss.backward()
    optimizer.zero_grad()
    optimizer.step()
torch.save(net.state_dict(), "net.pt")
"""
MENDED_MODEL = MODEL.replace(".detach()", "")
MENDED_TRAIN = TRAIN.replace("loss.backward()\n    optimizer.zero_grad()", "optimizer.zero_grad()\n    loss.backward()")


def saved(model, train):
    """As on Windows."""
    return {"model.py": model.replace("\n", "\r\n").encode("utf-8-sig"), "train.py": train.encode()}


def prepare(folder, model=MODEL, train=TRAIN):
    for name, data in saved(model, train).items():
        (folder / name).write_bytes(data)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_prints_a_diff_that_git_takes_and_the_proof(tmp_path):
    prepare(tmp_path)
    result = subprocess.run([*GRADWHY, "fix", "train.py"], cwd=tmp_path, capture_output=True)
    assert (result.returncode, files(tmp_path)) == (0, saved(MODEL, TRAIN))
    subprocess.run(["git", "apply"], cwd=tmp_path, input=result.stdout, check=True, capture_output=True)
    assert files(tmp_path) == saved(MENDED_MODEL, MENDED_TRAIN)
    proof = result.stderr.decode()
    assert all(part in proof for part in ("= was stuck: net.", "= learns now: net.", "= before: loss", "= after: loss"))


@slow
@pytest.mark.parametrize(
    ("command", "preexec_fn"),
    [(["train.py"], syscalls.without(syscalls.UNSHARE)), (["-m", "train"], None)],
    ids=["without an overlay", "a module"],
)
def test_apply_writes_the_sources_and_nothing_else(tmp_path, command, preexec_fn):
    prepare(tmp_path)
    result = gradwhy(tmp_path, "fix", "--apply", "--json", "-", *command, preexec_fn=preexec_fn)
    assert (result.returncode, files(tmp_path)) == (0, saved(MENDED_MODEL, MENDED_TRAIN)), result.stderr
    document = json.loads(result.stdout)
    assert (document["verdict"], document["patch"]["applied"], document["unmended"]) == ("problems", True, [])
    assert {each["code"] for each in document["findings"]} == {"graph-cut", "grad-cleared"}


@slow
def test_under_torchrun(tmp_path):
    prepare(tmp_path, MENDED_MODEL)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = gradwhy(tmp_path, "fix", "--apply", "--steps", "15", *launcher, "train.py")
    assert (result.returncode, files(tmp_path)) == (0, saved(MENDED_MODEL, MENDED_TRAIN)), result.stderr


@slow
def test_healthy_code_gets_no_patch_and_a_crash_is_not_called_mended(tmp_path):
    prepare(tmp_path, MENDED_MODEL, MENDED_TRAIN)
    result = gradwhy(tmp_path, "fix", "--apply", "--json", "report.json", "train.py")
    assert (result.returncode, result.stdout, report(tmp_path)["patch"]) == (0, "", None)
    prepare(tmp_path, train="raise SystemExit('no data')")
    result = gradwhy(tmp_path, "fix", "train.py")
    assert (result.returncode, result.stdout) == (1, "") and "| no data" in result.stderr


@slow
def test_a_fault_that_comes_late_is_waited_for_and_run_offers_the_edit(tmp_path):
    train = MENDED_TRAIN.replace("range(40)", "range(700)").replace(
        "net(x),", "net(x) if step < 400 else net(x).round(),"
    )
    prepare(tmp_path, MENDED_MODEL, train.replace("x[:, :1])", "x[:, :1] + torch.randn(64, 1))"))
    assert "= next: `gradwhy fix --steps 700` has an edit to try" in gradwhy(tmp_path, "run", "train.py").stderr
    result = gradwhy(tmp_path, "fix", "--html", "page.html", "train.py")
    assert result.returncode == 0 and "(soft.round() - soft).detach()" in result.stdout, result.stderr
    assert '<span class="added">+    soft = net(x)' in (tmp_path / "page.html").read_text()


@slow
@pytest.mark.parametrize("act", ["edit", "interrupt"])
def test_nothing_is_written_after_the_file_was_edited_or_the_user_has_interrupted(tmp_path, act):
    prepare(
        tmp_path,
        MENDED_MODEL,
        f"{TRAIN}import os, time\nos.kill({os.getpid()}, {signal.SIGUSR1.value})\ntime.sleep(1)\n",
    )
    ended = []
    old = signal.signal(signal.SIGUSR1, lambda *_: ended.append(True))
    command = start(tmp_path, "fix", "--apply", "train.py")
    while len(ended) < 2 and command.poll() is None:  # the trial of the edit
        time.sleep(0.01)
    if act == "edit":
        (tmp_path / "train.py").write_text("# saved again\n" + (tmp_path / "train.py").read_text())
    else:
        command.send_signal(signal.SIGINT)
    before = files(tmp_path)
    errors = " ".join(command.communicate()[1].split())
    signal.signal(signal.SIGUSR1, old)
    assert (command.returncode, files(tmp_path)) == (1 if act == "edit" else -signal.SIGINT, before)
    assert ("has changed since it was diagnosed" if act == "edit" else "was interrupted") in errors
