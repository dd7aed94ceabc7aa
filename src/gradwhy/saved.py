"""From recorded processes, in memory or in run files, to a report and a history."""

from typing import NamedTuple

from gradwhy.config import Config
from gradwhy.diagnose import diagnose
from gradwhy.evidence import Evidence
from gradwhy.findings import Report
from gradwhy.history import History
from gradwhy.store import Reader
from gradwhy.tape import Source, Tape


class Recording(NamedTuple):
    processes: list[tuple[Evidence, Source]]
    config: Config

    def report(self) -> Report:
        return diagnose([evidence for evidence, _ in self.processes], self.config)

    def history(self) -> History:
        """Of the first rank, or of the process that trained longest."""
        if not self.processes:
            return History([], Tape(1, 0), [], thinned=False)
        evidence, tape = min(self.processes, key=lambda process: (process[0].rank or 0, -process[0].time))
        notes, stride = list(evidence.notes), evidence.copy_stride
        if stride:
            notes.append(f"to stay within the budget, copies were thinned to every {stride:,} steps and the last")
        return History(diagnose([evidence], self.config).parameters, tape, notes, thinned=bool(stride))


def from_files(readers: list[Reader], config: Config | None = None) -> Recording:
    settings = readers[0].settings if readers else {}
    stored = Config(settings.get("ignore", ()), settings.get("ignore_parameters", ()))
    processes = [(evidence, reader.tape(number)) for reader in readers for number, evidence in reader.processes.items()]
    return Recording(list(processes), config or stored)
