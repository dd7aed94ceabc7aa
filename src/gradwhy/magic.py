"""`%%gradwhy [NAME] [--keep GLOB] [--every N] [--budget SIZE] [--save FILE]`: watch one notebook cell."""

import argparse
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from gradwhy.errors import InputError
from gradwhy.options import DEFAULT_BUDGET
from gradwhy.watching import watch


class CellFailedError(Exception):
    """Stops "Run all". The cell's own traceback has been shown already."""

    def _render_traceback_(self) -> list[str]:
        return []


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _parse(line: str) -> dict[str, Any]:
    parser = _Parser(add_help=False)
    parser.add_argument("name", nargs="?")
    parser.add_argument("--keep", action="append")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--budget", default=DEFAULT_BUDGET)
    parser.add_argument("--save")
    options = parser.parse_args(shlex.split(line))
    if options.name is not None and not options.name.isidentifier():
        raise InputError(f"{options.name!r} cannot be the name of a variable")
    return vars(options)


def register(shell: Any) -> None:
    def gradwhy(line: str, cell: str) -> None:
        try:
            options = _parse(line)
            name = options.pop("name")
            run = watch(**options)
        except ValueError as error:
            raise UsageError(f"%%gradwhy: {error}") from None
        if name is not None:
            shell.user_ns[name] = run
        with run:
            result = shell.run_cell(f"# %%gradwhy\n{cell}")  # the comment keeps the line numbers
            if not result.success:
                run._stop(raised=True)
        display(run.report)
        if not result.success:
            raise CellFailedError

    gradwhy.__doc__ = __doc__
    shell.register_magic_function(gradwhy, "cell")
