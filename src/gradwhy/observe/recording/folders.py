"""Which file a process writes under `--save FOLDER/`. It replaces an earlier run's, and never one of its own job."""

import itertools
import os
from pathlib import Path

from gradwhy import outputs, store
from gradwhy.evidence import Evidence
from gradwhy.launch.options import Options, restarts


def own_file(folder: Path, options: Options, process: int, evidence: Evidence) -> Path:
    """`rank-0.gradwhy`, and `rank-0.2.gradwhy` for the rank 0 of a second group of workers."""
    stem = f"process-{os.getpid()}" if evidence.rank is None else f"rank-{evidence.rank}"
    paths = (folder / f"{stem}{f'.{number}' if number > 1 else ''}{store.SUFFIX}" for number in itertools.count(1))
    path, earlier = next(paths), 0
    while (reader := store.try_read(path)) and _belongs_to_job(reader, options) and process not in reader.processes:
        earlier += reader.run == options.run or path.stat().st_mtime <= evidence.started  # or it runs beside us
        path = next(paths)
    evidence.restarts = max(restarts(), earlier)
    outputs.check(path, store.is_run_file)
    if reader and not _belongs_to_job(reader, options):
        # The later groups of the run that is replaced go with it.
        while (later := store.try_read(stale := next(paths))) and later.run == reader.run:
            stale.unlink(missing_ok=True)
    return path


def _belongs_to_job(reader: store.Reader, options: Options) -> bool:
    """Another machine's file does too, if it was begun while our command was running."""
    return reader.run == options.run or any(other.started > options.began for other in reader.processes.values())
