"""What a recording is asked to do. The command line hands it to the processes that it starts."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gradwhy.errors import InputError

VARIABLE = "GRADWHY_RUN"
CRASH_SUFFIX = ".crash"  # of a file in the run's folder that names a process's exception
STOP_FILE = "stop"  # in the run's folder; a trial then ends after its step
DEFAULT_BUDGET = "256MB"


class Options(NamedTuple):
    run: str = ""  # shared by the processes of one run
    folder: str | None = None  # for each process's own file
    save: str | None = None
    began: float = 0.0  # when the command was given; 0 if it is itself a restart of a job that began earlier
    settings: Mapping[str, tuple[str, ...]] = {}  # the configuration, to be stored with the run
    steps: int | None = None
    trace_from: int | None = None
    user_package: str | None = None
    script: str = ""  # or the notebook or the module, as the command names it
    explain: bool = False
    eager: bool = False
    history: bool = False
    keep: tuple[str, ...] = ()
    every: int = 1
    budget: int = 256_000_000
    opening_ops: int = 4000  # the first trace goes on past its three steps until it has cost this many
    trial: Mapping[str, Any] | None = None  # what a trial of `gradwhy check` is to change
    edited: Mapping[str, str] = {}  # by the real path of a source file, a copy that a trial runs in its place
    redirect: str | None = None  # the folder to which Python's own writes go, where the kernel cannot send them
    is_server: bool = False  # trials are forked from this process

    @property
    def folder_path(self) -> Path:
        return Path(self.folder or "")


def from_environment() -> Options:
    return Options(**json.loads(os.environ[VARIABLE]))


def with_boot_folder(search_path: str | None) -> str:
    """A PYTHONPATH under which Python starts with an observer."""
    boot = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_boot")
    others = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join([boot, *(entry for entry in others if entry != boot)])


def restarts() -> int:
    """How often torchrun has restarted its workers, if this process is one of them."""
    count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as "256MB" or "1.5 GiB"."""
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d\d?)?)\s*([kmgt]?)(i?)b?\s*", str(size), re.IGNORECASE)
    if match is None or float(match[1]) == 0:
        raise InputError(f"budget must be a size such as '256MB', or a number of bytes, not {size!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ["", "k", "m", "g", "t"].index(match[2].lower()))
