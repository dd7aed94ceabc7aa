"""From recorded processes, in memory or in run files, to a report and a history."""

from pathlib import Path
from typing import NamedTuple

from gradwhy.config import Config
from gradwhy.diagnose import diagnose
from gradwhy.errors import InputError
from gradwhy.evidence import Evidence
from gradwhy.findings import Report
from gradwhy.history import History
from gradwhy.store import SUFFIX, Reader, damaged
from gradwhy.tape import Source, Tape
from gradwhy.vetting import vetted

SAME_START_S = 600  # allows for loading and for clocks that differ


class Recording(NamedTuple):
    processes: list[tuple[Evidence, Source]]
    config: Config
    whole: bool = False  # all ranks, not only this process
    path: Path | None = None  # if the user named it, so that it may hold anything

    def report(self) -> Report:
        return self._diagnose([evidence for evidence, _ in self.processes], self.whole)

    def history(self) -> History:
        """Of the first rank, or of the process that trained longest."""
        if not self.processes:
            return History([], Tape(1, 0), [], thinned=False)
        evidence, tape = min(self.processes, key=lambda process: (process[0].rank or 0, -process[0].time))
        notes, stride = list(evidence.notes), evidence.copy_stride
        if stride:
            notes.append(f"to stay within the budget, copies were thinned to every {stride:,} steps and the last")
        return History(self._diagnose([evidence], whole=False).parameters, tape, notes, thinned=bool(stride))

    def _diagnose(self, processes: list[Evidence], whole: bool) -> Report:
        try:
            return diagnose(processes, self.config, whole)
        except Exception as error:  # the rules rely on fields agreeing with each other, in more ways than can be listed
            if self.path is None:
                raise
            cause = f"its evidence contradicts itself, or gradwhy has a bug ({type(error).__name__})"
            raise InputError(f"cannot diagnose {self.path}: {cause}") from error


def from_files(readers: list[Reader], config: Config | None = None) -> Recording:
    settings = readers[0].settings if readers else {}
    stored = Config(settings.get("ignore", ()), settings.get("ignore_parameters", ()))
    processes = [(evidence, reader.tape(number)) for reader in readers for number, evidence in reader.processes.items()]
    return Recording(list(processes), config or stored, whole=True)


def open_path(path: Path) -> Recording:
    """A run file, or a folder with the files of one job, at any depth."""
    if not path.is_dir():
        return from_files([_read(path)])._replace(path=path)
    files = {file: _read(file) for file in sorted(path.rglob(f"*{SUFFIX}"))}
    if not files:
        raise InputError(f"{path} holds no {SUFFIX} file")
    _refuse_mixture(files)
    return from_files(list(files.values()))._replace(path=path)


def _read(path: Path) -> Reader:
    reader = Reader(path)
    try:
        reader.processes = {number: vetted(evidence) for number, evidence in reader.processes.items()}
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    return reader


def _refuse_mixture(files: dict[Path, Reader]) -> None:
    """Each machine's launcher has its own run id, so ranks are matched by their job and their start."""
    processes = [(file, reader.run, e) for file, reader in files.items() for e in reader.processes.values()]
    seen: dict[int, Path] = {}
    for file, run, evidence in processes:
        first_file, first_run, first = processes[0]
        cause = None
        if evidence.rank is not None and seen.setdefault(evidence.rank, file) != file:
            first_file, cause = seen[evidence.rank], f"both are rank {evidence.rank}"
        elif run == first_run:
            continue
        elif evidence.rank is None or first.rank is None:
            cause = "they are not ranks of one job"
        elif (evidence.job, evidence.ranks) != (first.job, first.ranks):
            cause = "their scripts, job ids or numbers of ranks differ"
        elif abs(evidence.started - first.started) > SAME_START_S:
            cause = f"they began {abs(evidence.started - first.started) / 60:.0f} minutes apart"
        if cause is not None:
            raise InputError(f"{first_file} and {file} are from different runs: {cause}")
