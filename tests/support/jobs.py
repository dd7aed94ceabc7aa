"""A real `gradwhy run` that a test can steer, and the scripts that the tests of faults share."""

import os
import resource
import subprocess

import pytest
import waiting
from command import ENVIRONMENT, GRADWHY, take_interrupts, write
from harness import run_file

import gradwhy

slow = pytest.mark.slow
PATIENCE_S = 120
OUR_FOLDER = os.path.dirname(gradwhy.__file__)
RUN = ["run", "--json", "report.json"]
SAVE = ["--save", "run.gradwhy", "--keep", "bias"]
BITS = "print('bits', [p.tolist() for p in net.parameters()], torch.rand(1).item(), flush=True)\n"
SIGN_LINE = 7  # of the fault in `command.TRAINING`

# Trains for as many steps as each line of its input says.
ON_DEMAND = f"""
import os, sys
print(os.getpid(), flush=True)
for line in sys.stdin:
    for _ in range(int(line)):
        step()
    print("done", flush=True)
{BITS}"""


def wait_until(condition):
    waiting.wait_until(condition, PATIENCE_S)


def steps_in(path):
    try:
        return gradwhy.load(path).report.steps
    except ValueError:  # not there yet
        return 0


def bits_after(steps, folder):
    write(folder, f"for _ in range({steps}): step()\n{BITS}", name="bare.py")
    return run_file(folder / "bare.py", watched=False).stdout


def faults_in(document):
    return [(finding["code"], finding["site"]["line"]) for finding in document["findings"]]


class Job:
    """One `gradwhy run`, in a process group and with a temporary folder of its own."""

    def __init__(self, folder, temporary, arguments, file_limit=None, as_user=False):
        def prepare():
            os.umask(0)
            take_interrupts()
            if file_limit is not None:
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, resource.RLIM_INFINITY))

        # Root stays root, to be able to read its own Python, but permissions now bind it too.
        prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if as_user and not os.geteuid() else []
        self.temporary = temporary
        self.process = subprocess.Popen(
            [*prefix, *GRADWHY, *arguments],
            cwd=folder,
            env={**ENVIRONMENT, "TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"},
            text=True,
            start_new_session=True,
            preexec_fn=prepare,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        )

    def await_script(self):
        self.trainer = int(self.process.stdout.readline())
        return self

    def train(self, steps):
        print(steps, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"

    def limit_files(self, size):
        resource.prlimit(self.trainer, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def await_message(self):
        return self.process.stderr.readline()

    def own_folders(self):
        return list(self.temporary.glob("gradwhy*"))

    def end(self, typed=None):
        """Returns when every process of the job has let go of the pipes."""
        self.stdout, self.stderr = self.process.communicate(typed, timeout=PATIENCE_S)
        assert not self.own_folders()
        return self.process.returncode
