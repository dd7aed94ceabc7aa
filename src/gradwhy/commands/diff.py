"""`gradwhy diff`: what differs between two saved runs, or which weights changed between two checkpoints."""

import argparse
import sys
from pathlib import Path
from typing import Any

from gradwhy.commands import documents
from gradwhy.errors import InputError


def add_to(commands: Any) -> None:
    summary = "say what differs between two saved runs, or which weights changed between two checkpoints"
    parser = commands.add_parser("diff", help=summary, description=summary, allow_abbrev=False)
    kinds = "a torch, safetensors, npz or .params file, or a folder"
    parser.add_argument("old", type=Path, metavar="OLD", help=f"the run that worked, or a checkpoint: {kinds}")
    parser.add_argument("new", type=Path, metavar="NEW", help="the run that does not, or the later checkpoint")
    parser.add_argument("--json", metavar="FILE", help="also write it all as JSON; - is stdout")
    parser.add_argument("--html", metavar="FILE", help="for two runs, also write a page with both curves; - is stdout")
    parser.set_defaults(command=_diff)


def _diff(given: argparse.Namespace) -> int:
    from gradwhy.present import terminal  # numpy is slow to import, and other commands do without it
    from gradwhy.runs import reading

    are_runs = [reading.is_run(path) for path in (given.old, given.new)]
    if any(are_runs) and not all(are_runs) and given.old.exists() and given.new.exists():
        run, other = (given.old, given.new)[:: 1 if are_runs[0] else -1]
        raise InputError(f"{run} is a saved run and {other} is not; give two runs, or two checkpoints")
    if given.html is not None and not any(are_runs):
        raise InputError("--html is for two saved runs")
    documents.check(given, needs_plots=False)
    stream = sys.stderr if documents.uses_stdout(given) else sys.stdout
    text, written = (_runs if any(are_runs) else _checkpoints)(given, terminal.wants_colour(stream))
    encoding = stream.encoding or "utf-8"  # which may lack a character of some name
    stream.write(text.encode(encoding, "replace").decode(encoding))
    for target, document in written.items():
        documents.write_to(target, document)
    return 0


def _runs(given: argparse.Namespace, colour: bool) -> tuple[str, dict[str, str]]:
    from gradwhy.diagnose.comparison import compare
    from gradwhy.present import html, run_diff
    from gradwhy.runs import reading

    recordings = [reading.open_path(path) for path in (given.old, given.new)]
    found = compare((str(given.old), str(given.new)), *((each.evidence, each.report()) for each in recordings))
    renderers = {given.json: run_diff.as_json, given.html: html.comparison}
    return run_diff.render(found, colour=colour), {
        target: render(found) for target, render in renderers.items() if target
    }


def _checkpoints(given: argparse.Namespace, colour: bool) -> tuple[str, dict[str, str]]:
    from gradwhy.checkpoints.compare import compare
    from gradwhy.present import diff, diff_json

    with diff.progress_bar(sys.stderr) as progress:
        found = compare(given.old, given.new, progress)
    return diff.render(found, colour=colour), {given.json: diff_json.render(found)} if given.json else {}
