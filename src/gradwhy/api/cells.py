"""One run that goes on from cell to cell."""

from typing import Any

import wrapt
from IPython.display import display

from gradwhy.api import magic
from gradwhy.api.watch import Run, Watch, watch
from gradwhy.errors import InputError
from gradwhy.observe import PACKAGES
from gradwhy.observe.process import attach


class _Cells:
    def __init__(self) -> None:
        self.run: Watch | None = None
        self.is_on = True
        self._time = 0

    def begin(self, _: object) -> None:
        """When a framework is imported, since gradwhy imports none itself."""
        if self.is_on and self.run is None:
            self.run = watch().start()

    def before(self, info: Any) -> None:
        if self.run is not None:
            self.run.stop() if info.raw_cell.lstrip().startswith("%%gradwhy") else self.run.start()

    def after(self, result: Any) -> None:
        """A cell that only builds things leaves the run going, so that nothing that it has seen is lost."""
        if self.run is not None and self.run._time > self._time:
            self.run._stop(result.error_in_exec)
            self._time = self.run._time
            display(self.run.report)


_cells: dict[int, _Cells] = {}  # by shell


def load_ipython_extension(shell: Any) -> None:
    magic.register(shell)
    if not attach.attached:  # or `gradwhy run` is running this notebook, and will report
        cells = _cells[id(shell)] = _Cells()
        shell.events.register("pre_run_cell", cells.before)
        shell.events.register("post_run_cell", cells.after)
        for module in PACKAGES:
            wrapt.register_post_import_hook(cells.begin, module)


def unload_ipython_extension(shell: Any) -> None:
    if (cells := _cells.pop(id(shell), None)) is not None:
        cells.is_on = False
        shell.events.unregister("pre_run_cell", cells.before)
        shell.events.unregister("post_run_cell", cells.after)
        if cells.run is not None:
            cells.run.stop()


def current_run() -> Run:
    """With its `report` and its `history`."""
    if (run := next((cells.run for cells in _cells.values() if cells.run), None)) is None:
        raise InputError("nothing is being watched: run `%load_ext gradwhy.auto`, and import torch")
    return run
