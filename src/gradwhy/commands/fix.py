"""`gradwhy fix SCRIPT`"""

import argparse
import re
import sys
import time
from typing import Any

from gradwhy.commands import documents, trials
from gradwhy.errors import InputError
from gradwhy.launch import supervisor

FAIL_ON = "warning"
_CONTROLS = re.compile(rb"[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]")


def add_to(commands: Any) -> None:
    summary = "print a patch for what keeps a script from learning, proved by a rerun"
    parser = trials.add_command(commands, "fix", summary, FAIL_ON)
    parser.add_argument("--apply", action="store_true", help="also write the patch to your source files")
    parser.set_defaults(command=_fix)


def _fix(given: argparse.Namespace) -> int:
    began = time.time()
    with trials.begin(given) as (check, limits, command, signals):
        from gradwhy.commands.reporter import say, wrong_python
        from gradwhy.editing import patch
        from gradwhy.present import terminal
        from gradwhy.trials.fix import Fix

        report, first, project, last, is_done = Fix(check, limits, command, may_run_on=given.steps is None).mend()
        trials.show("")
        report.notes += wrong_python(report)
        if report.patch and given.apply and not signals:
            try:
                patch.write(project, began)
                report.patch.applied = True
            except InputError as error:
                report.notes.append(str(error))
                last = report
        elif report.patch and (root := patch.root(project)) != root.cwd().resolve():
            report.notes.append(f"the patch applies in {root}")
        is_explained = bool(report.findings) and report.verdict == "problems"
        colour, failures = terminal.wants_colour(sys.stderr), "" if is_explained else trials.failures(check.failures)
        say(failures + terminal.render_findings(report, colour=colour))
        if not documents.uses_stdout(given):
            diff = patch.diff(project)
            documents.print_bytes(_CONTROLS.sub(b"?", diff.replace(b"\r\n", b"\n")) if sys.stdout.isatty() else diff)
            say("\n" * bool(diff and sys.stdout.isatty()))
        say(terminal.render_proof(report, colour=colour))
        documents.write(given, report, first)
    given.fail_on = given.fail_on or FAIL_ON
    has_failed = documents.has_failed(given, last) or (given.fail_on == "warning" and not is_done)
    return supervisor.die_by(signals[0]) if signals else int(has_failed)
