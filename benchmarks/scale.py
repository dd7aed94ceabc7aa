"""How the cost of `gradwhy run` grows with the size of the model and the length of the run, and what it starts at."""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turns import ENVIRONMENT, FOLDER, WATCHED, race

import gradwhy

# The script times its own import of torch, less what gradwhy does when that ends: torch alone varies by over 0.3 s.
BRIEF = """
import asyncio, importlib.metadata  # both torch and gradwhy import these
import importlib.machinery as machinery, os, sys, time
load = machinery.SourceFileLoader.exec_module
def timed(loader, module):
    start = time.perf_counter()
    load(loader, module)
    if module.__name__ == "torch":
        print(time.perf_counter() - start, flush=True)
machinery.SourceFileLoader.exec_module = timed
import torch
w = torch.ones(3, requires_grad=True)
for _ in range(3):
    w.square().sum().backward()
    w.data -= 0.1 * w.grad
    w.grad = None
os._exit(0)
"""


def workload(name, steps):
    return [FOLDER / "workloads.py", str(name), str(steps)]


def start_up(scratch):
    def seconds(prefix):
        start = time.perf_counter()
        result = subprocess.run([*prefix, script], env=ENVIRONMENT, capture_output=True, check=True)
        return time.perf_counter() - start - float(result.stdout)

    compileall.compile_dir(Path(gradwhy.__file__).parent, quiet=1)  # as pip does
    script = scratch / "brief.py"
    script.write_text(BRIEF)
    added = [seconds(WATCHED) - seconds([sys.executable]) for _ in range(15)]
    print(f"Start-up and the final report add {statistics.median(added):.2f} s ({min(added):.2f}-{max(added):.2f})")


def memory(_):
    costs = race({"bare": [sys.executable, *workload("wide", 20)], "watched": [*WATCHED, *workload("wide", 20)]})
    bare, watched = costs["bare"].megabytes, costs["watched"].megabytes
    print(f"Peak memory with 100 M weights: {bare:.0f} MB bare, {watched:.0f} MB watched ({watched / bare - 1:+.1%})")


def length(scratch):
    for steps in (10_000, 100_000):
        file = scratch / f"{steps}.gradwhy"
        cost = race({steps: [*WATCHED, "--save", file, *workload("mlp", steps)]})[steps]
        print(f"{steps:,} steps: peak memory {cost.megabytes:.0f} MB, run file {file.stat().st_size / 1000:.0f} kB")


def main():
    parts = {part.__name__: part for part in (start_up, memory, length)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
