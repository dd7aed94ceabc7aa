"""What keeping a history costs: time against cloning by hand, and peak memory once the budget is reached."""

import argparse
import statistics

from overhead import FOLDER, measure, spread


def workload(name, steps, history):
    return measure([FOLDER / "workloads.py", name, str(steps), history])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    by_hand, ratios = [workload("transformer", 500, "clone").seconds], []
    for _ in range(rounds):
        kept = workload("transformer", 500, "keep").seconds
        by_hand.append(workload("transformer", 500, "clone").seconds)
        ratios.append(kept / statistics.mean(by_hand[-2:]))
    print(f"Keeping one layer at every step, over cloning it by hand: {spread(ratios)}")

    short, long = (workload("mlp", steps, "keep").peak_megabytes for steps in (10_000, 100_000))
    print(f"Peak memory: {short:.0f} MB at 10,000 steps, {long:.0f} MB at 100,000 ({long / short:.3f})")


if __name__ == "__main__":
    main()
