"""One whole check: the first run, and then the trials that the experiments ask for, for as long as there is time."""

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import psutil

from gradwhy.config import Config
from gradwhy.diagnose import experiments
from gradwhy.diagnose.experiments.study import FEWEST_STEPS, Study, TrialRun, has_diverged
from gradwhy.evidence import Evidence
from gradwhy.evidence.trials import Change
from gradwhy.findings import Report
from gradwhy.runs.reading import Recording
from gradwhy.trials.pool import Pool, Running

POLL_S = 0.01
LOOK_S = 0.5  # between looks at what the running trials have recorded
FIRST_RUN_SHARE = 1 / 6  # of the time limit; the trials are then as short as it was
MAX_JOBS = 4  # that the experiments can keep busy
REFUSED = "here the kernel refuses a write by native code or a child process, which may have ended the script"

Sources = Mapping[str, bytes]  # by their real paths, the files that a trial runs in edited form


class Limits(NamedTuple):
    steps: int
    seconds: float
    jobs: int | None


def default_jobs() -> int:
    return min(cores(), MAX_JOBS)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Check:
    """`show` is told what is being done, and `interrupted` is asked whether to stop."""

    def __init__(self, pool: Pool, limits: Limits, show: Callable[[str], None], interrupted: Callable[[], bool]):
        self._pool, self._limits, self._show, self._interrupted = pool, limits, show, interrupted
        self._began = self._looked = time.monotonic()
        self._memory = 1
        self.failures: list[tuple[str, str]] = []  # the name of the first trial that failed, and the end of its output

    @property
    def halt(self) -> str:
        if self._interrupted():
            return "the check was interrupted"
        return "the time limit was reached" if time.monotonic() - self._began > self._limits.seconds else ""

    def _pause(self) -> bool:
        """Returns whether it is time for a look."""
        time.sleep(POLL_S)
        if is_due := time.monotonic() - self._looked > LOOK_S:
            self._looked = time.monotonic()
        return is_due

    def run(self) -> tuple[Recording, Report, int]:
        """As `first_run`, with what the experiments add to the report."""
        first, report, status = self.first_run()
        return first, self.conclude(first.evidence, report, first.config, {}), status

    def first_run(self) -> tuple[Recording, Report, int]:
        """With its status, if a failure was the script's own."""
        trial = self.plain_run("first run", {}, self._limits.steps, FIRST_RUN_SHARE * self._limits.seconds)
        first = trial.collect()
        report, status = first.report(), first.status or 0
        if status:
            self.failures.append(("the script", first.output))
            if trial.folder.redirected.exists():
                report.notes.append(REFUSED)
                status *= not report.steps
        return first, report, status

    def conclude(self, first: list[Evidence], report: Report, config: Config, sources: Sources) -> Report:
        """The report of a first run, with what the experiments add."""
        study = Study(first, report)
        self._try_all(study, config, sources)
        return experiments.conclude(study, config, self.halt)

    def plain_run(self, name: str, sources: Sources, steps: int, seconds: float = math.inf) -> Running:
        """With nothing changed but the sources. It is stopped after that long, once it has enough steps to judge by."""
        trial, began = self._pool.start(Change(), steps, sources), time.monotonic()
        while not trial.is_done:
            if self.halt:
                trial.stop()
            if self._pause():
                done = _steps(trial.so_far().evidence)
                self._show(f"{name}, step {done:,}" if done else f"{name}, starting")
                self._memory = max(self._memory, self._pool.memory())
                if done >= FEWEST_STEPS and time.monotonic() - began > seconds:
                    trial.stop()
        return trial

    def _jobs(self, study: Study) -> int:
        """Ranks would meet another trial's on their port."""
        on_device = any(each.trial and each.trial.on_device for each in study.first)
        if any(each.ranks > 1 for each in study.first) or (on_device and not self._limits.jobs):
            return 1
        return self._limits.jobs or max(min(default_jobs(), psutil.virtual_memory().available // self._memory), 1)

    def _try_all(self, study: Study, config: Config, sources: Sources) -> None:
        running: dict[Change, Running] = {}
        jobs, wanted = self._jobs(study), experiments.wanted(study, config)
        while running or (wanted and not self.halt):
            for change in (change for change in wanted if change not in running):
                if len(running) < jobs and not self.halt:
                    running[change] = self._pool.start(change, study.steps_for(change), sources)
            looks = self._pause()
            for trial in running.values():
                trial.had_company |= len(running) > 1
            for change, trial in list(running.items()):
                if trial.is_done:
                    jobs = jobs if self._finish(study, running.pop(change), change in wanted) else 1
                    wanted = experiments.wanted(study, config)
                elif self.halt or change not in wanted or (looks and has_diverged(trial.so_far().evidence)):
                    trial.stop()
            if looks and running:
                names = ", ".join(experiments.name_of(change, study) for change in running)
                self._show(f"{len(study.done)} trials done; now trying {names}")

    def _finish(self, study: Study, trial: Running, is_wanted: bool) -> bool:
        """False if it is to be run again alone, as it may have lacked the port or the memory that another had."""
        recording = trial.collect()
        processes, run = recording.evidence, recording.report().run
        if recording.status and trial.had_company and _steps(processes) < 2 and not has_diverged(processes):
            return False
        is_early = _steps(processes) < FEWEST_STEPS and trial.change.kind != "probe" and not has_diverged(processes)
        failure = (run.exception or run.signal or "an error") if recording.status else ""
        is_expected = trial.change.factor > 1  # a rate that is too high ends many a script
        if failure and is_wanted and not (self.failures or is_expected or has_diverged(processes)):
            self.failures.append((f"the trial with {experiments.name_of(trial.change, study)}", recording.output))
        if not (trial.was_stopped and (is_early or not is_wanted)):
            study.done[trial.change] = TrialRun(processes, failure)
        return True


def _steps(processes: list[Evidence]) -> int:
    return max((evidence.steps for evidence in processes), default=0)
