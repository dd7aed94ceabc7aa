"""From recorded processes, in memory or in run files, to a report and a history."""

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

from gradwhy.config import Config
from gradwhy.diagnose import diagnose
from gradwhy.errors import InputError
from gradwhy.evidence import Evidence
from gradwhy.findings import Report
from gradwhy.launch import liveness
from gradwhy.present.history import History
from gradwhy.store import APPLICATION_ID, SUFFIX, Buffer, Reader, damaged
from gradwhy.store.buffer import HistoryBuffer
from gradwhy.store.database import header
from gradwhy.store.validation import validated

SAME_START_S = 600  # allows for loading and for clocks that differ


class Recording(NamedTuple):
    processes: list[tuple[Evidence, Buffer]]
    config: Config
    whole: bool = False  # all ranks, not only this process
    path: Path | None = None  # if the user named it, so that it may hold anything
    saved: "Recording | None" = None  # the same run in the user's file, which alone has the copies
    notes: tuple[str, ...] = ()  # for the report
    status: int | None = None  # the command's exit status, negative for a signal
    output: str = ""  # its stdout and stderr, if they were captured

    @property
    def evidence(self) -> list[Evidence]:
        return [evidence for evidence, _ in self.processes]

    @property
    def running(self) -> bool:
        return any(evidence.ending == "running" for evidence, _ in self.processes)

    def report(self) -> Report:
        report = self._diagnose(self.evidence, self.whole)
        report.notes += self.notes
        return report

    def history(self) -> History:
        """The weights of the first rank, or of the process that trained longest, and the loss of them all."""
        if self.saved:
            return self.saved.history()
        if not self.processes:
            return History([], HistoryBuffer(), [], thinned=False)
        evidence, buffer = min(self.processes, key=lambda each: (each[0].rank or 0, -each[0].time, -each[0].started))
        notes, stride = list(evidence.notes), evidence.copy_stride
        if stride:
            notes.append(f"to stay within the budget, copies were thinned to every {stride:,} steps and the last")
        own = self._diagnose([evidence], whole=False)
        return History(own.parameters, buffer, notes, bool(stride), self.report() if len(self.processes) > 1 else own)

    def _diagnose(self, processes: list[Evidence], whole: bool) -> Report:
        try:
            return diagnose(processes, self.config, whole)
        except Exception as error:  # the rules rely on fields agreeing with each other, in more ways than can be listed
            if self.path is None:
                raise
            cause = f"its evidence contradicts itself, or gradwhy has a bug ({type(error).__name__})"
            raise InputError(f"cannot diagnose {self.path}: {cause}") from error


def from_files(readers: list[Reader], path: Path | None = None) -> Recording:
    settings = readers[0].settings if readers else {}
    config = Config(settings.get("ignore", ()), settings.get("ignore_parameters", ()))
    processes = [(evidence, file.buffer(number)) for file in readers for number, evidence in file.processes.items()]
    return Recording(list(processes), config, whole=True, path=path)


def is_run(path: Path) -> bool:
    """A folder that holds anything else too is one of checkpoints."""
    if not path.is_dir():
        with contextlib.suppress(OSError):
            return path.is_file() and (
                path.suffix == SUFFIX or ((found := header(path)) is not None and found.application == APPLICATION_ID)
            )
        return False
    files = (file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
    return any(path.glob(f"**/*{SUFFIX}")) and all(SUFFIX in file.name for file in files)


def open_path(path: Path) -> Recording:
    """A run file, or a folder with the files of one job, at any depth."""
    if not path.is_dir():
        return from_files([_read(path)], path)
    # A worker that was killed as it began has left an empty file.
    found = [file for file in sorted(path.rglob(f"*{SUFFIX}")) if not file.is_file() or file.stat().st_size]
    files = {file: _read(file) for file in found}
    if not files:
        raise InputError(f"{path} holds no {SUFFIX} file")
    _refuse_mixture(files)
    return from_files(list(files.values()), path)


def _read(path: Path) -> Reader:
    reader = Reader(path)
    unmasked = reader.version == 1  # it holds source lines as they were
    try:
        reader.processes = {number: validated(evidence, unmasked) for number, evidence in reader.processes.items()}
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    for evidence in reader.processes.values():
        if evidence.ending == "running" and evidence.heartbeat and not liveness.is_alive(evidence.heartbeat):
            evidence.ending = "killed"
    return reader


def _refuse_mixture(files: dict[Path, Reader]) -> None:
    """Each machine's launcher has its own run id, so launchers are matched by the job and start of their first ranks.

    After a restart, a rank may be on another machine, with another port.
    """
    processes = [
        _Process(file, reader.run, number, evidence)
        for file, reader in files.items()
        for number, evidence in reader.processes.items()
    ]
    seen: dict[object, _Process] = {}
    for process in processes:
        rank = process.evidence.rank
        twin = seen.setdefault((rank, process.number), process)
        rival = process if rank is None or process.evidence.restarts else seen.setdefault(rank, process)
        if twin is not process or rival.run != process.run:
            cause = "one is a copy of the other" if rank is None else f"both are rank {rank}"
            raise _mixture(rival if twin is process else twin, process, cause)
    leaders: dict[str, _Process] = {}
    for process in sorted(processes, key=lambda p: (p.evidence.restarts, p.evidence.rank is None, p.evidence.started)):
        leaders.setdefault(process.run, process)
    for first, other in itertools.pairwise(leaders.values()):
        one, two = first.evidence, other.evidence
        if one.rank is None or two.rank is None:
            raise _mixture(first, other, "they are not ranks of one job")
        if two.restarts and two.started > one.started:
            continue
        if (one.job, one.ranks) != (two.job, two.ranks):
            raise _mixture(first, other, "their scripts, job ids or numbers of ranks differ")
        if (gap := abs(one.started - two.started)) > SAME_START_S:
            raise _mixture(first, other, f"they began {gap / 60:.0f} minutes apart")


class _Process(NamedTuple):
    file: Path
    run: str
    number: int
    evidence: Evidence


def _mixture(first: _Process, second: _Process, cause: str) -> InputError:
    return InputError(f"{first.file} and {second.file} are from different runs: {cause}")
