"""Run a program in a scratch copy of its folder, in a fork of this process, which has imported torch."""

import contextlib
import gc
import hashlib
import multiprocessing
import os
import random
import runpy
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import probes
import torch
import torch._dynamo  # every optimizer imports it
from graphs import Graphs
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradwhy.config import Config
from gradwhy.diagnose import diagnose
from gradwhy.diagnose.proof import Outcome
from gradwhy.launch.options import Options
from gradwhy.observe.recording.recorder import Recorder
from gradwhy.observe.torch import FRAMEWORK
from gradwhy.present import terminal

_SCRATCH = tempfile.TemporaryDirectory()
TIME_LIMIT = 300  # seconds for one run


@dataclass
class Program:
    folder: Path  # all of which is copied
    start: Path  # the working folder, below that
    command: list[str]
    steps: int | None


@dataclass
class Run:
    error: str
    weights: str = ""  # their digest
    alarms: tuple = ()  # each a code, a file and a line
    report: str = ""
    outcome: Outcome | None = None
    graphs: dict | None = None
    facts: dict | None = None
    files: tuple = ()  # the program's own that it imported
    libraries: tuple = ()


def copy_of(program, files):
    """Always in one place, so that the lines of two runs can be compared."""
    folder = Path(_SCRATCH.name, "copy").resolve()
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(program.folder, folder, ignore=_not_needed)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def run(program, files, watched):
    """`files` replaces some of the program's. A run that is not watched is probed, and its graphs are read."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    folder = copy_of(program, files)
    child = context.Process(target=lambda: sender.send(_run_here(program, folder, watched)))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(TIME_LIMIT) else Run("it ran too long")
    except EOFError:
        return Run("it died")
    finally:
        child.kill()
        child.join()


_not_needed = shutil.ignore_patterns(".git", ".venv*", "__pycache__")


def _run_here(program, folder, watched):
    gc.freeze()
    os.chdir(folder / program.start)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    sys.argv, script = list(program.command), Path(program.command[0]).resolve()
    sys.path.insert(0, str(script.parent))
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # for a program that sets none
        seed(0)
    weights, error = [], ""
    torch.nn.modules.module.register_module_parameter_registration_hook(lambda _, __, p: weights.append(p))
    recorder = Recorder(Options(steps=program.steps), on_limit=sys.exit)
    if watched:
        observer = FRAMEWORK.observe(recorder)
    else:
        facts, graphs = probes.install(), Graphs(weights)
        _stop_after(program.steps)
    with contextlib.suppress(SystemExit):
        try:
            variables = runpy.run_path(str(script), run_name="__main__")  # noqa: F841, keeps the models alive
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
    if not watched:
        own = {name: Path(file) for name, m in sys.modules.items() if (file := vars(m).get("__file__"))}
        own = {name: file for name, file in own.items() if file.is_relative_to(folder)}
        files = [str(file.relative_to(folder)) for file in (script, *own.values())]
        libraries = [name for name in sys.modules if name not in own and name.count(".") < 3]
        return Run(error, graphs=graphs.summary(), facts=facts, files=files, libraries=libraries)
    if recorder.evidence.ending == "running":
        observer.stop()
        recorder.evidence.ended_by = error.partition(":")[0]
        recorder.finish("raised" if error else "finished")
    report = diagnose([recorder.evidence], Config())
    alarms = [
        (f.code, os.path.relpath(f.site.file, folder) if f.site else "", f.site.line if f.site else 0)
        for f in report.findings
        if f.level != "note"
    ]
    outcome = Outcome([recorder.evidence], report)
    values = b"".join(p.detach().double().numpy().tobytes() for p in weights)
    return Run(error, hashlib.sha256(values).hexdigest(), alarms, terminal.render(report), outcome)


def _stop_after(steps):
    counter = iter(range(steps, 0, -1)) if steps else None
    if counter:
        register_optimizer_step_post_hook(lambda *_: None if next(counter, 0) else sys.exit())
