"""What `gradwhy run` costs: watched time over bare time, with bare over bare to show the noise."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
WORKLOADS = {  # each command ends in its number of steps
    "transformer": [FOLDER / "workloads.py", "transformer", "500"],
    "mlp": [FOLDER / "workloads.py", "mlp", "10000"],
    "ddp": [*TORCHRUN, FOLDER / "workloads.py", "transformer", "500"],
    "lora": [FOLDER / "lora.py", "60"],  # needs Transformers and PEFT
}


class Cost(NamedTuple):
    seconds: float  # of the training alone, traced steps included
    peak_megabytes: float
    command_seconds: float


def measure(arguments, watched=False):
    command = [sys.executable, *(["-m", "gradwhy", "run"] if watched else []), *arguments]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    start = time.perf_counter()
    result = subprocess.run(command, env=environment, capture_output=True, check=True)
    if watched and b"gradwhy: learning" not in result.stderr:
        sys.exit(result.stderr.decode())
    return Cost(*map(float, result.stdout.split()[:2]), time.perf_counter() - start)


def spread(ratios):
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["transformer", "mlp", "ddp"], help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("| Workload | Bare step | Training | Whole command | Bare over bare |\n|---|---|---|---|---|")
    for name in options.names:
        arguments, steps = WORKLOADS[name], int(WORKLOADS[name][-1])
        bare, training, whole, noise = [measure(arguments)], [], [], []
        for _ in range(options.rounds):  # each watched run is compared with the bare runs on either side of it
            watched = measure(arguments, watched=True)
            bare.append(measure(arguments))
            training.append(2 * watched.seconds / (bare[-2].seconds + bare[-1].seconds))
            whole.append(2 * watched.command_seconds / (bare[-2].command_seconds + bare[-1].command_seconds))
            noise.append(bare[-1].seconds / bare[-2].seconds)
        step = 1000 * statistics.median(run.seconds for run in bare) / steps
        figures = f"{step:.1f} ms | {spread(training)} | {spread(whole)} | {spread(noise)}"
        print(f"| {name}, {steps:,} steps | {figures} |", flush=True)


if __name__ == "__main__":
    main()
