"""What `gradwhy run` costs: watched time over bare time, with bare over bare to show the noise."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

WORKLOADS = {"transformer": 500, "mlp": 10_000}
SCRIPT = Path(__file__).with_name("workloads.py")


def seconds(name, watched):
    """Of the training alone, traced steps included, and of the whole command."""
    command = [sys.executable, *(["-m", "gradwhy", "run"] if watched else []), SCRIPT, name, str(WORKLOADS[name])]
    start = time.perf_counter()
    result = subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, check=True)
    if watched and not result.stderr.startswith(b"gradwhy: learning"):
        sys.exit(result.stderr.decode())
    return float(result.stdout), time.perf_counter() - start


def spread(ratios):
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| Workload | Bare step | Training | Whole command | Bare over bare |\n|---|---|---|---|---|")
    for name, steps in WORKLOADS.items():
        bare, training, whole, noise = [seconds(name, False)], [], [], []
        for _ in range(rounds):  # each watched run is compared with the bare runs on either side of it
            watched = seconds(name, True)
            bare.append(seconds(name, False))
            training.append(2 * watched[0] / (bare[-2][0] + bare[-1][0]))
            whole.append(2 * watched[1] / (bare[-2][1] + bare[-1][1]))
            noise.append(bare[-1][0] / bare[-2][0])
        step = 1000 * statistics.median(run[0] for run in bare) / steps
        print(f"| {name}, {steps:,} steps | {step:.1f} ms | {spread(training)} | {spread(whole)} | {spread(noise)} |")


if __name__ == "__main__":
    main()
