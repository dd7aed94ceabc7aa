"""What `gradwhy run` costs, beside other checkers: each one's time over bare time, with its spread over the rounds."""

import argparse
import statistics
import sys

from turns import FOLDER, WATCHED, race, spread

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
WORKLOADS = {  # each command ends in its number of steps
    "transformer": [FOLDER / "workloads.py", "transformer", "500"],
    "mlp": [FOLDER / "workloads.py", "mlp", "10000"],
    "scaled": [FOLDER / "workloads.py", "scaled", "5000"],
    "gan": [FOLDER / "workloads.py", "gan", "4000"],
    "buffer": [FOLDER / "workloads.py", "buffer", "500"],
    "unrolled": [FOLDER / "workloads.py", "unrolled", "6"],
    "500": [FOLDER / "workloads.py", "500", "5"],  # tensors
    "5000": [FOLDER / "workloads.py", "5000", "5"],
    "5000-longer": [FOLDER / "workloads.py", "5000", "100"],
    "ddp": [*TORCHRUN, FOLDER / "workloads.py", "transformer", "500"],
    "lora": [FOLDER / "lora.py", "100"],
    "gluon-eager": [FOLDER / "gluon.py", "eager", "2000"],
    "gluon-hybridized": [FOLDER / "gluon.py", "hybridized", "2000"],
}
RIVALS = ["torcheck", "torchlens", "detect_anomaly", "tensorboard"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without", nargs="+", choices=["again", *RIVALS], default=[], help="leave these out")
    options = parser.parse_args()
    for name in options.names:
        arguments, steps = WORKLOADS[name], int(WORKLOADS[name][-1])
        bare = [sys.executable, *arguments]
        commands = {"bare": bare, "again": bare, "gradwhy": [*WATCHED, *arguments]}
        if name in ("transformer", "mlp"):
            commands |= {rival: [*bare, rival] for rival in RIVALS}
        commands = {contender: command for contender, command in commands.items() if contender not in options.without}
        rounds = [race(commands) for _ in range(options.rounds)]
        print(
            f"{name}: {steps:,} steps of {1000 * statistics.median(r['bare'].seconds for r in rounds) / steps:.1f} ms"
        )
        for contender in list(commands)[1:]:
            ratios = spread([r[contender].seconds / r["bare"].seconds for r in rounds])
            added = statistics.median(r[contender].seconds - r["bare"].seconds for r in rounds)
            print(f"  {contender:15} {ratios}, {added:+.2f} s", flush=True)


if __name__ == "__main__":
    main()
