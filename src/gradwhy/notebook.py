"""Run a notebook's cells in order in this process, as a kernel would, and never write to it."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from IPython.core import inputtransformer2
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gradwhy.launch.notebooks import code_cells
from gradwhy.launch.options import from_environment
from gradwhy.sandbox import edited
from gradwhy.text import cells

# These would run the cell from a string of their own, in which no line can be found.
_WRAPPING_MAGIC = re.compile(r"\A(\s*)(%%(?:time|gradwhy)\b)")


class _Compiler(CachingCompiler):
    """It names a cell by its place in the file."""

    current = ""

    def get_code_name(self, *_: object) -> str:
        name, self.current = self.current, ""
        return name or str(super().get_code_name(*_))  # type: ignore[arg-type]

    def format_code_name(self, name: str) -> Any:
        return tuple(name.rsplit(" ", 1)) if cells.split(name)[1] else None


class _Shell(InteractiveShell):
    def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
        """There is nowhere to show a plot."""
        return None, "agg"

    def _showtraceback(self, _: object, __: object, lines: list[str]) -> None:
        print(self.InteractiveTB.stb2text(lines), file=sys.stderr)


def main() -> None:
    path = Path(sys.argv.pop(1)).absolute()
    found = code_cells(path, lambda _: edited.read(str(path)))
    os.chdir(path.parent)
    os.environ["MPLBACKEND"] = "agg"
    settings = Config({"HistoryManager": {"enabled": False}})
    folder = from_environment().folder  # or IPython would make one in the user's home
    options = {"ast_node_interactivity": "none", "colors": "nocolor", "xmode": "Plain"}
    shell: Any = _Shell.instance(config=settings, ipython_dir=folder, compiler_class=_Compiler, **options)
    cleaners = shell.input_transformer_manager.cleanup_transforms
    cleaners.remove(inputtransformer2.leading_empty_lines)  # lines keep their numbers
    for number, source in found.items():
        source = _WRAPPING_MAGIC.sub(r"\1# \2", source)
        shell.compile.current = cells.name(str(path), number)
        result = shell.run_cell(source.lstrip() if source.lstrip().startswith("%%") else source)
        error = result.error_before_exec or result.error_in_exec
        if isinstance(error, SystemExit):
            sys.exit(error.code)
        if error is not None:
            sys.last_value = error
            sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
