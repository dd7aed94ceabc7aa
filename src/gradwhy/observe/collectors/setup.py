"""Which script runs, since when, with which libraries and on which devices."""

import contextlib
import glob
import os
import platform
import sys
import time

from gradwhy.evidence.setup import Setup
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.text import cells, masking

MAX_VERSIONS = 100
MAX_DEVICES = 16


class SetupCollector(LoopPart, Collector):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._record = self._evidence.setup = Setup(began=time.time())

    def before_backward(self, backward: Backward) -> None:
        record = self._record
        if not record.versions:
            record.script = masking.text(_script(self._loop.recorder.options.script))
            record.versions = _versions()
        for root in backward.roots if self._tracker.sampling and len(record.devices) < MAX_DEVICES else ():
            if (device := str(getattr(root, "context", None) or root.device)) not in record.devices:
                record.devices.append(device)


def _script(named: str) -> str:
    """What the command has named may be only a launcher. `sys.argv` may have been filled with anything."""
    if named.endswith(cells.SUFFIX):
        return named
    main = vars(sys.modules.get("__main__", sys))
    file = str(main.get("__file__") or "")
    with contextlib.suppress(OSError):  # the working folder may be gone
        return file.removeprefix(os.path.join(os.getcwd(), ""))
    return file


def _versions() -> dict[str, str]:
    """From the names of pip's folders, since asking a module for its version may import more of it."""
    found = {"python": platform.python_version()}
    for folder in (str(entry) for entry in sys.path if str(entry).endswith("-packages")):
        for name in sorted(glob.glob("*.dist-info", root_dir=folder)):
            package, _, version = name.removesuffix(".dist-info").partition("-")
            if package.lower() in sys.modules and len(found) < MAX_VERSIONS:
                found.setdefault(package.lower(), version)
    for framework in filter(sys.modules.get, ("torch", "mxnet")):
        found[framework] = str(sys.modules[framework].__version__)  # with its build, such as +cu130
    return found
