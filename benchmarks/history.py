"""What keeping a history costs: time against cloning by hand, and peak memory once the budget is reached."""

import sys

from turns import FOLDER, race, spread


def workload(name, steps, how):
    return [sys.executable, FOLDER / "workloads.py", name, str(steps), how]


def main():
    rounds = [race({how: workload("transformer", 500, how) for how in ("clone", "keep")}) for _ in range(3)]
    ratios = [costs["keep"].seconds / costs["clone"].seconds for costs in rounds]
    print(f"Keeping one layer at every step, over cloning it by hand: {spread(ratios)}", flush=True)

    short, long = (cost.megabytes for cost in race({n: workload("mlp", n, "keep") for n in (10_000, 100_000)}).values())
    print(f"Peak memory: {short:.0f} MB at 10,000 steps, {long:.0f} MB at 100,000 ({long / short:.3f})")


if __name__ == "__main__":
    main()
