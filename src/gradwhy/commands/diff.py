"""`gradwhy diff`: which weights changed between two checkpoints."""

import argparse
import sys
from pathlib import Path
from typing import Any

from gradwhy import outputs


def add_to(commands: Any) -> None:
    summary = "say which weights changed between two checkpoints, and by how much"
    parser = commands.add_parser("diff", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("old", type=Path, metavar="OLD", help="a torch, safetensors, npz or .params file, or a folder")
    parser.add_argument("new", type=Path, metavar="NEW", help="the later checkpoint, in any of those formats")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every tensor's numbers as JSON")
    parser.set_defaults(command=_diff)


def _diff(options: argparse.Namespace) -> int:
    from gradwhy.checkpoints.compare import compare  # numpy is slow to import, and other commands do without it
    from gradwhy.present import diff, diff_json, terminal

    if options.json is not None:
        outputs.check(options.json, outputs.is_our_json)
    with diff.progress_bar(sys.stderr) as progress:
        comparison = compare(options.old, options.new, progress)
    text = diff.render(comparison, colour=terminal.wants_colour(sys.stdout))
    encoding = sys.stdout.encoding or "utf-8"  # which may lack a character of some name
    sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
    if options.json is not None:
        outputs.write(options.json, diff_json.render(comparison))
    return 0
