"""The folder of one trial, through which the command and the trial's keeper talk."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from gradwhy.launch.options import STOP_FILE
from gradwhy.sandbox.copies import UPPER


class Folder(NamedTuple):
    path: Path

    @property
    def results(self) -> Path:
        """Where the observers write."""
        return self.path / "results"

    @property
    def upper(self) -> Path:
        """What the script has written, under the paths that it used."""
        return self.path / UPPER

    @property
    def work(self) -> Path:
        return self.path / "work"

    @property
    def output(self) -> Path:
        return self.path / "output"

    @property
    def stop(self) -> Path:
        return self.results / STOP_FILE

    @property
    def redirected(self) -> Path:
        """It is there if the kernel gave no overlay."""
        return self.results / "redirected"

    @property
    def done(self) -> Path:
        return self.path / "done"


def remove(path: Path) -> None:
    """An overlay, or a script, may have left folders that cannot be entered."""
    for parent, names, _ in os.walk(path):
        for child in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not child.is_symlink():
                    child.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)
