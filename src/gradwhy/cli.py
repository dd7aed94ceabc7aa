"""The `gradwhy` command."""

import argparse
import os
import sys
from typing import NoReturn

from gradwhy.commands import check, diff, fix, rule, run, show
from gradwhy.errors import InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version  # slow to import

        print(f"gradwhy {version('gradwhy')}")
        parser.exit()


def main(arguments: list[str] | None = None) -> int:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed; the script does not inherit this stand-in
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    parser = _Parser(prog="gradwhy", description="Is my network learning, and if not, which line stops it?")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", prog="gradwhy")
    for command in (run, check, fix, show, diff, rule):
        command.add_to(commands)
    try:
        options = parser.parse_args(arguments)
        status: int = options.command(options)
    except InputError as error:
        print(f"gradwhy: {error}", file=sys.stderr)
        return 2
    return status
