"""Run the real command, and plain Python to compare it with."""

import json
import os
import signal
import subprocess
import sys
import textwrap

GRADWHY = [sys.executable, "-m", "gradwhy"]
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

# No torch optimizer, because building one imports the compiler, which doubles a test's time.
TRAINING = """\
import torch
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
x = torch.randn(16, 4)
def step(fault=False):
    out = net(x)
    loss = ((out.sign() if fault else out) - 3).square().mean()
    net.zero_grad()
    loss.backward()
    with torch.no_grad():
        for p in net.parameters():
            p -= 1e-4 * p.grad
"""


def write(folder, source, name="train.py", training=True):
    (folder / name).write_text((TRAINING if training else "") + textwrap.dedent(source))


def call(command, folder, env=None, **options):
    environment = {**ENVIRONMENT, **(env or {})}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300, **options)


def gradwhy(folder, *arguments, **options):
    return call([*GRADWHY, *arguments], folder, **options)


def python(folder, *arguments, **options):
    return call([sys.executable, *arguments], folder, **options)


def take_interrupts():
    """A shell starts a background job with Ctrl-C ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start(folder, *arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
    return subprocess.Popen(
        [*GRADWHY, *arguments],
        cwd=folder,
        text=True,
        start_new_session=True,
        preexec_fn=take_interrupts,
        **{"env": ENVIRONMENT, **pipes, **options},
    )


def report(folder, name="report.json"):
    return json.loads((folder / name).read_text())
