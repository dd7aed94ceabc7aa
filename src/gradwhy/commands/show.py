"""`gradwhy show RUN`"""

import argparse
import sys
from pathlib import Path
from typing import Any

from gradwhy.commands import documents


def add_to(commands: Any) -> None:
    summary = "print the report of a saved run, finished or not"
    parser = commands.add_parser("show", help=summary, description=summary)
    parser.add_argument("run", type=Path, metavar="RUN", help="a file or folder written by --save or save=")
    documents.add_arguments(parser)
    parser.set_defaults(command=_show)


def _show(options: argparse.Namespace) -> int:
    from gradwhy import saved
    from gradwhy.present import terminal

    recording = saved.open_path(options.run)
    documents.check(options, options.run)
    report = recording.report()
    if any(evidence.ending == "running" and evidence.ranks < 2 for evidence, _ in recording.processes):
        report.notes.append("this run is still going, or was killed")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    print(terminal.render(report, colour=terminal.wants_colour(sys.stdout)), end="")
    documents.write(options, report, recording)
    return int(report.has_error)
