"""The report options that commands share: which files to write, and what is to count as a failure."""

import argparse
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gradwhy import config, errors, outputs
from gradwhy.errors import InputError

if TYPE_CHECKING:
    from gradwhy.findings import Report
    from gradwhy.runs.reading import Recording

STDOUT = "-"
KINDS = {
    "json": "the report as JSON",
    "html": "one offline page, with plots",
    "markdown": "the report as Markdown, to post or to hand over",
    "sarif": "the findings as SARIF, for a pull request",
}


def add_arguments(parser: argparse.ArgumentParser, fail_on: str = "error") -> None:
    """`fail_on` is only for the help: the option stays unset, so that `fill_in` can tell."""
    for kind, what in KINDS.items():
        parser.add_argument(f"--{kind}", metavar="FILE", help=f"also write {what}; - is stdout")
    meaning = (
        f"what gives exit status 1: an error; also a warning or no training at all; or nothing (default {fail_on})"
    )
    parser.add_argument("--fail-on", choices=config.CHOICES["fail-on"], help=meaning)


def fill_in(given: argparse.Namespace, *folders: Path) -> None:
    """The options that were not given take their values from `[tool.gradwhy]`."""
    has_stdout = uses_stdout(given)
    for key, value in config.defaults(*folders).items():
        if getattr(given, name := key.replace("-", "_"), "") is None and not (has_stdout and value == STDOUT):
            setattr(given, name, value)


def _targets(given: argparse.Namespace) -> dict[str, str]:
    return {kind: target for kind in KINDS if (target := getattr(given, kind, None)) is not None}


def uses_stdout(given: argparse.Namespace) -> bool:
    return STDOUT in _targets(given).values()


def check(given: argparse.Namespace, *others: Path | None, needs_plots: bool = True) -> None:
    targets = _targets(given)
    paths = [each if each == STDOUT else Path(each).resolve() for each in targets.values()]
    paths += [each.resolve() for each in others if each]
    if len(set(paths)) < len(paths):
        raise InputError("one file is named for two purposes")
    if "html" in targets and needs_plots:
        errors.require("matplotlib", "--html")
    for kind, target in targets.items():
        if target != STDOUT:
            outputs.check(Path(target), outputs.IS_OURS[kind])


def has_failed(given: argparse.Namespace, report: "Report") -> bool:
    return {"warning": report.verdict != "learning", "never": False}.get(given.fail_on, report.has_error)


def write(given: argparse.Namespace, report: "Report", recording: "Recording") -> None:
    for kind, target in _targets(given).items():
        renderer = importlib.import_module(f"gradwhy.present.{kind}")
        write_to(target, renderer.page(report, recording.history()) if kind == "html" else renderer.render(report))


def write_to(target: str, text: str) -> None:
    if target == STDOUT:
        print_bytes(text.encode(errors="replace"))
    else:
        outputs.write(Path(target), text)


def print_bytes(data: bytes) -> None:
    try:
        # A file of its own, so that nothing is left in a buffer if the reader has gone.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
            stdout.write(data)
    except OSError as error:
        raise InputError(f"cannot write to stdout: {error.strerror}") from None
