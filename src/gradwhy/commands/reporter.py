"""Reads what the training processes write, while they run and when they have ended."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from gradwhy import config, outputs, saved, store
from gradwhy.commands import documents
from gradwhy.diagnose import verdict
from gradwhy.errors import InputError
from gradwhy.evidence import Evidence
from gradwhy.options import Options
from gradwhy.present import terminal
from gradwhy.tape import Tape

STEPS_BEFORE_SURE = 10  # a symptom must last this long to be printed while training runs


class Reporter:
    def __init__(self, options: argparse.Namespace, child: Options, settings: config.Config) -> None:
        self._options = options
        self._child = child
        self._settings = settings
        self._folder = Path(child.folder or "")
        self._printed: set[tuple[str, int]] = set()
        self.passed = False  # the report has been written, and holds no error

    def _recording(self) -> saved.Recording:
        return saved.from_files(store.read_folder(self._folder), self._settings)

    def poll(self) -> None:
        recording = self._recording()
        if not any(evidence.ending == "running" for evidence, _ in recording.processes):
            return
        report = recording.report()
        for finding in report.findings:
            key = (finding.code, finding.site.line if finding.site else 0)
            lasted = (report.steps or report.backwards) - finding.since >= STEPS_BEFORE_SURE
            if finding.level == "error" and finding.sure and lasted and key not in self._printed:
                self._printed.add(key)
                _say(terminal.render_early(report, finding, colour=terminal.wants_colour(sys.stderr)))

    def report(self, failed: bool) -> None:
        try:
            kept = self._saved_run()
            recording = self._recording()
            if gap := self._gap():
                recording = kept if kept and _has_ended(kept) else _admitting(gap, recording)
            report = recording.report()
            if failed and not recording.processes:
                report.notes = [verdict.FAILED_FIRST]
            gone = sorted({code for code, _ in self._printed} - {finding.code for finding in report.findings})
            report.notes += [f"the {code} that was printed earlier cleared up later in the run" for code in gone]
            if self._child.save and not kept and not any(e.steps or e.time > 1 for e, _ in recording.processes):
                report.notes.append(f"nothing was saved, and {self._options.save} is as it was")
            elif self._child.save and not kept:
                report.notes.append(f"{self._options.save} does not hold this run")
            _say(terminal.render(report, colour=terminal.wants_colour(sys.stderr)))
            documents.write(self._options, report, kept or recording)  # only the saved file has the copies
            self.passed = not report.has_error
        except Exception as error:
            _say(f"gradwhy: {error if isinstance(error, InputError) else f'could not finish the report: {error!r}'}\n")

    def _gap(self) -> str | None:
        """Why the temporary files may end before the run did."""
        if not os.access(self._folder, os.W_OK):
            return f"its temporary folder in {self._folder.parent} was removed or made read-only"
        if any(self._folder.glob(f"*{outputs.BEHIND_SUFFIX}")):
            return f"it could not write the last steps to {self._folder.parent}"
        return None

    def _saved_run(self) -> saved.Recording | None:
        """If training never began, the file still holds the run before; and a later run may have taken it over."""
        if self._child.save is None:
            return None
        path = Path(self._child.save)
        with contextlib.suppress(InputError):
            readers = store.read_folder(path) if path.is_dir() else [store.Reader(path)]
            if ours := [reader for reader in readers if reader.run == self._child.run]:
                return saved.from_files(ours, self._settings)
        return None


def _has_ended(recording: saved.Recording) -> bool:
    return bool(recording.processes) and all(evidence.ending != "running" for evidence, _ in recording.processes)


def _admitting(failure: str, recording: saved.Recording) -> saved.Recording:
    processes = recording.processes or [(Evidence(), Tape(1, 0))]
    processes[0][0].failures.append(failure)
    return recording._replace(processes=processes)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not cost the JSON
        # On a terminal, a progress bar may have left the cursor in the middle of a line.
        sys.stderr.write(f"\n{text}" if sys.stderr.isatty() else text)
        sys.stderr.flush()
