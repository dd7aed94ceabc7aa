"""`%%gradwhy [NAME] [--keep GLOB] [--every N] [--budget SIZE] [--save FILE]`: watch one notebook cell."""

import argparse
import ast
import functools
import shlex
from types import CodeType
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from gradwhy.api.watch import watch
from gradwhy.errors import InputError
from gradwhy.observe.hooks import tracebacks


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _parse(line: str) -> dict[str, Any]:
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)  # the defaults are those of `watch`
    parser.add_argument("name", nargs="?", default=None)
    parser.add_argument("--keep", action="append")
    parser.add_argument("--every", type=int)
    parser.add_argument("--budget")
    parser.add_argument("--save")
    options = parser.parse_args(shlex.split(line))
    if options.name is not None and not options.name.isidentifier():
        raise InputError(f"{options.name!r} cannot be the name of a variable")
    return vars(options)


def _compile(shell: Any, cell: str) -> list[CodeType]:
    """As the shell would, under this cell's own number. Its `run_cell` would take the next, and show errors itself."""
    running = shell.displayhook.exec_result
    number = running.execution_count if running is not None else shell.execution_count
    raw = f"# %%gradwhy\n{cell}"  # the comment keeps the line numbers
    source = shell.transform_cell(raw)
    file = shell.compile.cache(source, number, raw_code=raw)
    body = shell.transform_ast(shell.compile.ast_parse(source, filename=file)).body
    ends_in_value = bool(body) and isinstance(body[-1], ast.Expr) and not source.rstrip().endswith(";")
    shown = {"all": len(body), "none": 0, "last": 1}.get(shell.ast_node_interactivity, int(ends_in_value))
    quiet = max(len(body) - shown, 0)
    blocks = [shell.compile(ast.Module(body[:quiet], []), file, "exec")]
    return blocks + [shell.compile(ast.Interactive([node]), file, "single") for node in body[quiet:]]


def _show_from_the_cell_on(shell: Any, error: BaseException) -> None:
    """The frames that lead to a magic would come first, one of them with the whole cell as a string."""
    tracebacks.drop_our_frames(error)
    if not hasattr(error, "_render_traceback_"):
        lines = shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__, tb_offset=0)
        vars(error)["_render_traceback_"] = functools.partial(list, lines)  # unlike a lambda, it can be pickled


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
        blocks = _compile(shell, cell)
        run.start()
        try:
            for block in blocks:
                exec(block, shell.user_global_ns, shell.user_ns)
        except BaseException as error:
            run._stop(error)
            _show_from_the_cell_on(shell, error)
            raise
        finally:
            run.stop()
            display(run.report)

    gradwhy.__doc__ = __doc__
    shell.register_magic_function(gradwhy, "cell")
