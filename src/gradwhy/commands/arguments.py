"""The arguments that the commands which run a script have in common."""

import argparse
from collections.abc import Callable
from pathlib import Path


def add_script(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script, then its own arguments")


def script(given: argparse.Namespace) -> list[str]:
    """What would follow `python`."""
    return ["-m", *given.module, *given.script] if given.module else list(given.script)


def folders(given: argparse.Namespace) -> list[Path]:
    """Where to look for a `pyproject.toml`."""
    words = [word for word in given.script if word != "--"]
    return [Path()] if given.module or not words else [Path(words[0]).parent, Path()]


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and int(text) >= least):
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, not {text!r}")
        return int(text)

    return parse
