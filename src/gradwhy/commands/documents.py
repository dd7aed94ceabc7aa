"""The `--json` and `--html` files that `run` and `show` both write."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gradwhy import extras, outputs
from gradwhy.errors import InputError

if TYPE_CHECKING:
    from gradwhy.findings import Report
    from gradwhy.saved import Recording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write one offline page, with plots")


def check(options: argparse.Namespace, *others: Path | None) -> None:
    paths = [path.resolve() for path in (options.json, options.html, *others) if path is not None]
    if len(set(paths)) < len(paths):
        raise InputError("one file is named for two purposes")
    if options.json is not None:
        outputs.check(options.json, outputs.is_our_json)
    if options.html is not None:
        extras.require("matplotlib", "--html")
        outputs.check(options.html, outputs.is_our_html)


def write(options: argparse.Namespace, report: "Report", recording: "Recording") -> None:
    if options.json is not None:
        from gradwhy.present import json

        outputs.write(options.json, json.render(report))
    if options.html is not None:
        from gradwhy.present import html

        outputs.write(options.html, html.page(report, recording.history()))
