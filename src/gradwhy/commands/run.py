"""`gradwhy run SCRIPT`"""

import argparse
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradwhy import config
from gradwhy.commands import arguments, documents
from gradwhy.commands.arguments import whole_number
from gradwhy.errors import InputError
from gradwhy.launch import supervisor
from gradwhy.launch.command import USAGE, check, prepare
from gradwhy.launch.options import Options

if TYPE_CHECKING:
    from gradwhy.commands.reporter import Reporter


def add_to(commands: Any) -> None:
    summary = "run a training script unchanged, and report what keeps it from learning"
    parser = commands.add_parser("run", help=summary, description=summary, usage=USAGE, allow_abbrev=False)
    documents.add_arguments(parser)
    add = parser.add_argument
    add("--save", metavar="PATH", help="keep the run for `gradwhy show`; in FOLDER/, a file for each rank")
    add("--keep", action="append", default=[], metavar="GLOB", help="save exact copies of these parameters too")
    add("--every", type=whole_number(1), default=1, metavar="N", help="updates between those copies (default 1)")
    add("--explain", action="store_true", help="split the first gradient by loss term and by use")
    add("--eager", action="store_true", help="switch torch.compile off, to find a line inside compiled code")
    add("--steps", type=whole_number(1), metavar="N", help="end the script and all its processes after N updates")
    add(
        "--stop-on",
        choices=config.CHOICES["stop-on"],
        help="interrupt the script, as Ctrl-C would, once an error lasts",
    )
    add("--trace-from", type=whole_number(0), metavar="STEP", help="trace 20 steps from this one on")
    arguments.add_script(parser)
    parser.set_defaults(command=_run)


def _run(given: argparse.Namespace) -> int:
    command, settings = check(arguments.script(given), Path(), os.environ)
    if given.save == documents.STDOUT:
        raise InputError("--save needs a file: a run cannot be written to stdout")
    if given.save == "":
        raise InputError("--save needs the name of a file or a folder")
    documents.fill_in(given, *arguments.folders(given))
    documents.check(given, Path(given.save) if given.save else None)
    asked = {name: getattr(given, name) for name in ("save", "every", "explain", "eager", "steps", "trace_from")}
    options = prepare(command, Options(**asked, keep=tuple(given.keep), history=bool(given.html)), Path(), settings)

    @functools.cache
    def reporter() -> "Reporter":
        from gradwhy.commands.reporter import Reporter  # while the script starts, so that nobody waits for it

        return Reporter(given, options)

    status = supervisor.run(command, options, lambda end: reporter().report(end), lambda: reporter().poll())
    if reporter().has_interrupted:
        return 1
    if status < 0:
        return supervisor.die_by(-status)
    return status or int(not reporter().passed)
