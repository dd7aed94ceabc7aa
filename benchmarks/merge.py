"""How long `gradwhy show FOLDER` takes for many ranks, on renumbered copies of a real two-rank run."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace
from overhead import WORKLOADS

from gradwhy import store


def main():
    gradwhy = [sys.executable, "-m", "gradwhy"]
    with tempfile.TemporaryDirectory() as scratch:
        real = Path(scratch, "real")
        subprocess.run(
            [*gradwhy, "run", "--save", f"{real}/", *WORKLOADS["ddp"][:-1], "40"], check=True, capture_output=True
        )
        originals = [(*next(iter(reader.processes.items())), reader) for reader in store.read_folder(real)]
        for ranks in (16, 64, 256):
            folder = Path(scratch, str(ranks))
            folder.mkdir()
            for rank in range(ranks):
                process, evidence, reader = originals[rank % 2]
                writer = store.Writer(folder / f"rank-{rank}{store.SUFFIX}", reader.run, rank, {})
                writer.write(store.encode(replace(evidence, rank=rank, ranks=ranks)), reader.buffer(process).figures())
                writer.close()
            start = time.perf_counter()
            report = subprocess.run([*gradwhy, "show", folder], check=True, capture_output=True, text=True).stdout
            print(f"{ranks} ranks: {time.perf_counter() - start:.2f} s  {report.strip()}")


if __name__ == "__main__":
    main()
