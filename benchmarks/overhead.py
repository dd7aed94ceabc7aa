"""What `gradwhy run` costs: watched time over bare time, with bare over bare to show the noise."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

WORKLOADS = {"transformer": 500, "mlp": 10_000}
SCRIPT = Path(__file__).with_name("workloads.py")


class Cost(NamedTuple):
    seconds: float  # of the training alone, traced steps included
    peak_megabytes: float
    command_seconds: float


def workload(name, steps, *arguments, watched=False):
    command = [sys.executable, *(["-m", "gradwhy", "run"] if watched else []), SCRIPT, name, str(steps), *arguments]
    start = time.perf_counter()
    result = subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, check=True)
    if watched and not result.stderr.startswith(b"gradwhy: learning"):
        sys.exit(result.stderr.decode())
    return Cost(*map(float, result.stdout.split()), time.perf_counter() - start)


def spread(ratios):
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| Workload | Bare step | Training | Whole command | Bare over bare |\n|---|---|---|---|---|")
    for name, steps in WORKLOADS.items():
        bare, training, whole, noise = [workload(name, steps)], [], [], []
        for _ in range(rounds):  # each watched run is compared with the bare runs on either side of it
            watched = workload(name, steps, watched=True)
            bare.append(workload(name, steps))
            training.append(2 * watched.seconds / (bare[-2].seconds + bare[-1].seconds))
            whole.append(2 * watched.command_seconds / (bare[-2].command_seconds + bare[-1].command_seconds))
            noise.append(bare[-1].seconds / bare[-2].seconds)
        step = 1000 * statistics.median(run.seconds for run in bare) / steps
        print(f"| {name}, {steps:,} steps | {step:.1f} ms | {spread(training)} | {spread(whole)} | {spread(noise)} |")


if __name__ == "__main__":
    main()
