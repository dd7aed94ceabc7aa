"""`gradwhy check SCRIPT`"""

import argparse
import sys
from typing import Any

from gradwhy.commands import documents, trials
from gradwhy.launch import supervisor


def add_to(commands: Any) -> None:
    summary = "run a script a few times with one thing changed, such as the rate, and report what that shows"
    trials.add_command(commands, "check", summary).set_defaults(command=_check)


def _check(given: argparse.Namespace) -> int:
    with trials.begin(given) as (check, _, command, signals):
        from gradwhy.commands.reporter import offer_fix, say, wrong_python
        from gradwhy.present import terminal

        first, report, status = check.run()
        trials.show("")
        report.notes += wrong_python(report)
        offer_fix(report, first, command)
        say(trials.failures(check.failures) + terminal.render(report, colour=terminal.wants_colour(sys.stderr)))
        documents.write(given, report, first)
    if signals or status < 0:
        return supervisor.die_by(signals[0] if signals else -status)
    return status or int(documents.has_failed(given, report))
