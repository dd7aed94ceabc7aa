"""Run a training script in a fork of the test process, which has the framework imported already."""

import atexit
import contextlib
import importlib.util
import io
import os
import pickle
import runpy
import shutil
import sys
import tempfile
import textwrap
import tomllib
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

from gradwhy.config import Config
from gradwhy.diagnose import diagnose
from gradwhy.evidence import Evidence
from gradwhy.findings import Report
from gradwhy.observe.recorder import Recorder
from gradwhy.options import Options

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


@dataclass
class Outcome:
    stdout: str
    error: str | None
    evidence: Evidence | None
    report: Report | None

    @property
    def alarms(self):
        return [finding for finding in self.report.findings if finding.level != "note"]

    @property
    def statuses(self):
        return {parameter.name: parameter.status for parameter in self.report.parameters}


def in_fork(action):
    with tempfile.TemporaryFile() as channel:
        pid = os.fork()
        if not pid:
            try:
                pickle.dump(action(), channel)
                channel.flush()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status >= 0, f"the fork died of signal {-status}"
        channel.seek(0)
        return pickle.load(channel)


def run_file(script, *, watched=True, sabotage=None, **options):
    def child():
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
            recorder.finish("raised" if error else "finished")
        return Outcome(stdout.getvalue(), error, recorder.evidence, diagnose([recorder.evidence], Config()))

    return in_fork(child)


def run_source(source, **options):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(PRELUDE + textwrap.dedent(source))
        return run_file(script, **options)


def run_case(case, *, fixed=False, **options):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(case, Path(scratch, "job"), copy_function=shutil.copyfile))
        if fixed:
            apply_fixes(case, folder)
        return run_file(folder / "train.py", **options)


def apply_fixes(case, folder):
    for fix in answer(case)["fix"]:
        path = folder / fix.get("file", "train.py")
        path.write_text(path.read_text().replace(fix["old"], fix["new"]))


def one_in(count, cases):
    """The rest are left to `test-exhaustive`, for which CI has no time."""
    rest = [pytest.mark.slow, pytest.mark.exhaustive]
    return [pytest.param(case, marks=rest if n % count else []) for n, case in enumerate(cases)]


def check_answer(case, outcome):
    expected = answer(case)
    if expected.get("healthy"):
        check_healthy(outcome, expected.get("idle", ()))
    else:
        check_faulty(outcome, expected["codes"], expected["at"], expected["stuck"], expected.get("idle", ()))


def answer(case):
    return tomllib.loads((case / "case.toml").read_text())


def describe(findings):
    return [f"{f.level} {f.code} at {f.site and f.site.source.strip()!r}: {f.message}" for f in findings]


def check_healthy(outcome, idle=()):
    assert outcome.report.complete, outcome.report.notes
    assert outcome.error is None, outcome.error
    alarms = _not_idle(outcome.alarms, idle)
    assert not alarms, describe(alarms)
    assert outcome.alarms or outcome.report.verdict == "learning", outcome.report.notes


def _not_idle(alarms, idle):
    def is_idle(finding):
        return finding.level == "warning" and all(name.endswith(tuple(idle)) for name in finding.parameters or [""])

    return [finding for finding in alarms if not is_idle(finding)]


def check_faulty(outcome, codes, at, stuck=(), idle=()):
    """The right cause at the right line, and no second finding."""
    assert outcome.report.complete, outcome.report.notes
    alarms = _not_idle(outcome.alarms, idle)
    assert len(alarms) == 1, describe(outcome.report.findings)
    (finding,) = alarms
    assert finding.code in codes, describe([finding])
    assert finding.site and any(snippet in finding.site.source for snippet in at), describe([finding])
    not_learning = [name for name, status in outcome.statuses.items() if status != "learning"]
    missed = [end for end in stuck if not any(name.endswith(end) for name in not_learning)]
    assert not missed, f"not listed as stuck: {missed}"
