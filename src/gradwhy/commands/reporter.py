"""What `gradwhy run` prints: lasting alarms while training runs, and the report when it has ended."""

import argparse
import importlib.util
import os
import sys

from gradwhy.commands import arguments, documents, live
from gradwhy.errors import OTHER_PYTHON, InputError
from gradwhy.findings import Report
from gradwhy.launch.options import Options
from gradwhy.launch.supervisor import Exit
from gradwhy.observe import PACKAGES
from gradwhy.present import terminal
from gradwhy.runs import record
from gradwhy.runs.reading import Recording


class Reporter:
    def __init__(self, given: argparse.Namespace, options: Options) -> None:
        self._given = given
        self._options = options
        self._alarms, self._page = live.Alarms(), live.Page(given.html)
        self._printed: set[live.Key] = set()
        self._doom = ""
        self.passed = False  # the report has been written, and holds nothing that is to fail the command

    @property
    def has_interrupted(self) -> bool:
        return bool(self._doom)

    def poll(self) -> bool:
        """Returns whether to interrupt the script now."""
        recording = record.so_far(self._options)
        if not recording.running:
            return False
        report = recording.report()
        lasting = self._alarms.lasting(report)
        for finding in (finding for finding in lasting if live.key(finding) not in self._printed):
            self._printed.add(live.key(finding))
            text = terminal.render_early(report, finding, colour=terminal.wants_colour(sys.stderr))
            say(text, over_bar=any(each.heartbeat and each.heartbeat.shows_bar for each in recording.evidence))
        errors = [finding.code for finding in lasting if finding.level == "error"]
        if errors and self._given.stop_on == "error" and not self._doom:
            self._doom = f"--stop-on interrupted the script at step {report.steps:,}, for its {errors[0]}"
            return True
        self._page.refresh(report, recording)
        return False

    def report(self, end: Exit) -> None:
        try:
            recording = record.collect(self._options, end)
            report = recording.report()
            report.notes += [*wrong_python(report), *filter(None, [self._doom])]
            gone = sorted({code for code, *_ in self._printed} - {finding.code for finding in report.findings})
            report.notes += [f"the {code} that was printed earlier cleared up later in the run" for code in gone]
            if (save := self._given.save) and not recording.saved:
                trained = any(evidence.steps or evidence.time > 1 for evidence, _ in recording.processes)
                untouched = f"nothing was saved, and {save} is as it was"
                report.notes.append(f"{save} does not hold this run" if trained else untouched)
            offer_fix(report, recording, arguments.script(self._given))
            say(terminal.render(report, colour=terminal.wants_colour(sys.stderr)))
            documents.write(self._given, report, recording)
            self.passed = not documents.has_failed(self._given, report)
        except Exception as error:
            say(f"gradwhy: {error if isinstance(error, InputError) else f'could not finish the report: {error!r}'}\n")


def offer_fix(report: Report, recording: Recording, command: list[str]) -> None:
    """Only an alarm makes this read any source."""
    if report.verdict == "problems":
        from gradwhy.diagnose import mending

        mending.mark_editable(report, recording.evidence, command)


def wrong_python(report: Report) -> list[str]:
    """As when pipx or `uv tool` has put gradwhy in an environment of its own."""
    if report.steps or report.backwards:
        return []
    ran = f"the script ran with the Python that gradwhy is installed in, {sys.executable}"
    if report.run.ending == "raised" and not any(map(importlib.util.find_spec, PACKAGES)):
        return [f"{ran}, which has neither {' nor '.join(PACKAGES)}; {OTHER_PYTHON}"]
    return [f"{ran}; {OTHER_PYTHON}"] if report.run.exception == "ModuleNotFoundError" else []


def say(text: str, over_bar: bool | None = None) -> None:
    """`over_bar` is given while the script runs. A progress bar is wiped, and draws itself again below the text."""
    try:
        if over_bar and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            text = f"\r\x1b[J{text}"
        elif over_bar is not None or sys.stderr.isatty():  # the script may have left the cursor in the middle of a line
            text = f"\n{text}"
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:  # a closed terminal must cost neither the JSON nor, when Python flushes at exit, the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
