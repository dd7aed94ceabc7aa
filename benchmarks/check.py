"""How much longer `gradwhy check` takes than `gradwhy run --steps 200`, on each case whose name matches a pattern."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = Path(__file__).parents[1] / "tests" / "cases" / "experiments"


def seconds(case, *command):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(case, Path(scratch, "job"))
        began = time.perf_counter()
        result = subprocess.run(
            [sys.executable, "-m", "gradwhy", *command, "train.py"], cwd=folder, capture_output=True
        )
        if result.returncode not in (0, 1) or b"parameters learned" not in b" ".join(result.stderr.split()):
            sys.exit(f"{case.name} gave no report:\n{result.stderr.decode()}")
        return time.perf_counter() - began


def main(*patterns):
    times, ratios = [], []
    for case in sorted({case for pattern in patterns or ["*"] for case in CASES.glob(pattern)}):
        run, check = seconds(case, "run", "--steps", "200"), seconds(case, "check")
        times.append(check)
        ratios.append(check / run)
        print(f"{case.name:<44} run {run:5.1f} s   check {check:5.1f} s   {ratios[-1]:4.1f} times", flush=True)
    print(
        f"median of {len(ratios)}: {statistics.median(times):.1f} s, and {statistics.median(ratios):.1f} times", end=""
    )
    print(f" ({min(ratios):.1f}-{max(ratios):.1f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
