"""What `gradwhy check` and `gradwhy fix` share: their options, the question about the sandbox, and the trials."""

import argparse
import contextlib
import math
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gradwhy.commands import arguments, documents
from gradwhy.errors import InputError
from gradwhy.launch.command import check, prepare
from gradwhy.launch.options import Options
from gradwhy.sandbox import landlock
from gradwhy.text import words

if TYPE_CHECKING:
    from gradwhy.trials.check import Check, Limits

STEPS = SECONDS = 300
SHOWN_LINES = 20  # of a failed trial's output
NOT_ENFORCED = (
    "this system cannot keep a trial from writing to your files. What Python, torch.save and safetensors write goes to "
    "a scratch folder, but other native code and child processes would write for real, once in each trial"
)


class Trials(NamedTuple):
    check: "Check"
    limits: "Limits"
    command: list[str]
    signals: list[int]  # that have been received


def add_command(commands: Any, name: str, summary: str, fail_on: str = "error") -> argparse.ArgumentParser:
    usage = f"gradwhy {name} [options] (SCRIPT | -m MODULE) [ARGS...]"
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, usage=usage, allow_abbrev=False
    )
    documents.add_arguments(parser, fail_on)
    add, number = parser.add_argument, arguments.whole_number(1)
    add("--steps", type=number, metavar="N", help=f"updates in each trial (default {STEPS})")
    add("--time-limit", type=_seconds, metavar="S", help=f"seconds for all trials together (default {SECONDS})")
    add("--jobs", type=number, metavar="N", help="trials at a time (default: up to 4 on CPUs, and 1 on a GPU)")
    add("--yes", action="store_true", help="go on where the system cannot keep trials from writing to your files")
    arguments.add_script(parser)
    parser.set_defaults(name=name, usage=usage)
    return parser


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")


@contextlib.contextmanager
def begin(given: argparse.Namespace) -> Iterator[Trials]:
    command, settings = check(arguments.script(given), Path(), os.environ, given.usage)
    documents.fill_in(given, *arguments.folders(given))
    documents.check(given)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError(
            f"each trial starts its own ranks: use `gradwhy {given.name} -m torch.distributed.run ... train.py`"
        )
    if not (landlock.version() or given.yes):
        _ask()
    options = prepare(command, Options(history=bool(given.html)), Path(), settings)

    from gradwhy.trials.check import Check, Limits, cores, default_jobs  # these take a while to import
    from gradwhy.trials.pool import Pool

    signals: list[int] = []
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is not signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, _: signals.append(number))
    limits = Limits(given.steps or STEPS, given.time_limit or SECONDS, given.jobs)
    with Pool(command, options, threads=max(cores() // (given.jobs or default_jobs()), 1)) as pool:
        yield Trials(Check(pool, limits, show, lambda: bool(signals)), limits, command, signals)


def failures(found: list[tuple[str, str]]) -> str:
    """Each is the name of a trial, and the end of its output."""
    parts = []
    for name, output in found:
        lines = [f"  | {words.printable(line)}\n" for line in output.splitlines()[-SHOWN_LINES:]]
        parts += [f"gradwhy: {name} failed{', after this output:' if lines else ''}\n", *lines, "\n"]
    return "".join(parts)


def _ask() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{NOT_ENFORCED}; pass --yes to go on")
    print(f"gradwhy: {NOT_ENFORCED}.\nGo on? [y/N] ", end="", file=sys.stderr, flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise InputError("nothing was run")


def show(text: str) -> None:
    """On one line of a terminal, which the next text replaces."""
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        line = f"gradwhy: {words.printable(text)}" if text else ""
        with contextlib.suppress(OSError):
            print(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True)
