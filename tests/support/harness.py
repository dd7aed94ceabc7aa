"""Run a training script in a fork of the test process, which has the framework imported already."""

import atexit
import contextlib
import functools
import gc
import importlib.util
import io
import os
import pickle
import re
import runpy
import shutil
import socket
import sys
import tempfile
import textwrap
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path

from answers import Outcome, answer

from gradwhy import catalogue
from gradwhy.config import Config
from gradwhy.diagnose import diagnose
from gradwhy.launch.options import Options
from gradwhy.observe.recording.recorder import Recorder

JOB_FOLDER = "case-copy"
PRELUDE = "import copy\nimport numpy as np\n"
if importlib.util.find_spec("torch"):
    import torch
    import torch._dynamo  # every optimizer imports it

    from gradwhy.observe.torch import FRAMEWORK

    torch.set_num_threads(1)  # a fork cannot use its parent's thread pool
    PRELUDE += "import torch\nimport torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0)\n"
else:
    from gradwhy.observe.gluon import FRAMEWORK

    PRELUDE += (
        "import mxnet as mx\nfrom mxnet import autograd, gluon, nd\nfrom mxnet.gluon import nn\nmx.random.seed(0)\n"
    )

JOINING = """import datetime, os
import torch.distributed as dist
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", {!r}, datetime.timedelta(seconds=120), ranks, rank)
"""


def start_fork(action):
    """Returns what waits for its result."""
    channel = tempfile.TemporaryFile()  # noqa: SIM115, closed by the wait
    pid = os.fork()
    if not pid:
        try:
            pickle.dump(action(), channel)
            channel.flush()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def wait():
        with channel:
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            assert status >= 0, f"the fork died of signal {-status}"
            channel.seek(0)
            return pickle.load(channel)

    return wait


def in_fork(action):
    return start_fork(action)()


def _keep_no_bytecode_in(folder):
    """A test may edit a file within the second. A library that only forks import is still compiled just once."""
    store = SourceFileLoader.set_data

    def set_data(loader, path, *args, **kwargs):
        if not Path(path).resolve().is_relative_to(folder.resolve()):
            store(loader, path, *args, **kwargs)

    SourceFileLoader.set_data = set_data


def run_here(script, *, watched=True, sabotage=None, **options):
    """Only for a fork: it leaves this process changed."""
    _keep_no_bytecode_in(script.parent)
    gc.freeze()  # or each full collection walks the framework's objects, and copies their pages
    os.chdir(script.parent)
    sys.path.insert(0, str(script.parent))
    sys.argv = [str(script)]
    atexit._clear()
    recorder = Recorder(Options(**options), on_limit=sys.exit)
    observer = FRAMEWORK.observe(recorder) if watched else None
    if sabotage:
        sabotage(observer)
    error = None
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()):
        try:
            variables = runpy.run_path(str(script), run_name="__main__")  # noqa: F841, keeps the models alive
        except SystemExit:
            pass
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
        atexit._run_exitfuncs()
    if not watched:
        return Outcome(stdout.getvalue(), error, None, None)
    if recorder.evidence.ending == "running":
        observer.stop()
        recorder.evidence.ended_by = (error or "").partition(":")[0]
        recorder.finish("raised" if error else "finished")
    return Outcome(stdout.getvalue(), error, recorder.evidence, diagnose([recorder.evidence], Config()))


def run_file(script, **options):
    return in_fork(lambda: run_here(script, **options))


@contextlib.contextmanager
def folder_with(source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(PRELUDE + textwrap.dedent(source))
        yield Path(folder)


@contextlib.contextmanager
def copy_of(case, fixed=False):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(case, Path(scratch, JOB_FOLDER), copy_function=shutil.copyfile))
        if fixed:
            apply_fixes(case, folder)
        yield folder


def run_source(source, **options):
    with folder_with(source) as folder:
        return run_file(folder / "train.py", **options)


def run_job(script, ranks, **options):
    """The ranks of one job on loopback, each in a fork, with the variables that torchrun would set."""

    def run(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(reserved.getsockname()[1]))
        _keep_process_groups()
        return run_file(script, **options)

    with socket.socket() as reserved:  # rank 0 may listen on the port, and no other test is given it meanwhile
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        waits = [start_fork(functools.partial(run, rank)) for rank in range(ranks)]
        outcomes = [wait() for wait in waits]
    stdout, error = "".join(o.stdout for o in outcomes), next((o.error for o in outcomes if o.error), None)
    evidence = [outcome.evidence for outcome in outcomes]
    return Outcome(stdout, error, evidence, evidence[0] and diagnose(evidence, Config()))


def _keep_process_groups():
    """If a DDP model is the last to let go of one, torch joins its threads while it holds the GIL, and can hang."""
    destroy, kept = torch.distributed.destroy_process_group, []

    def destroy_and_keep(group=None):
        kept.append(group or torch.distributed.group.WORLD)
        destroy(group)

    torch.distributed.destroy_process_group = destroy_and_keep


def run_ranks(source, ranks=2, **options):
    """They know `rank`, and have joined their process group."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(PRELUDE + JOINING.format(Path(folder, "store").as_uri()) + textwrap.dedent(source))
        return run_job(script, ranks, **options)


def run_case(case, *, fixed=False, **options):
    with copy_of(case, fixed) as folder:
        if ranks := answer(case).get("ranks"):
            return run_job(folder / "train.py", ranks, **options)
        return run_file(folder / "train.py", **options)


def examples(code):
    return re.findall(r"```python\n(.*?)```", catalogue.page(code), re.DOTALL)


def apply_fixes(case, folder):
    for fix in answer(case)["fix"]:
        path = folder / fix.get("file", "train.py")
        path.write_text(path.read_text().replace(fix["old"], fix["new"]))
