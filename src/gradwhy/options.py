"""What a recording is asked to do. The command line hands it to the processes that it starts."""

import json
import os
import re
from typing import NamedTuple

from gradwhy.errors import InputError

VARIABLE = "GRADWHY_RUN"
DEFAULT_BUDGET = "256MB"
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Options(NamedTuple):
    run: str = ""  # shared by the processes of one run
    folder: str | None = None  # for each process's own file
    save: str | None = None
    settings: dict[str, tuple[str, ...]] | None = None  # the configuration, to be stored with the run
    steps: int | None = None
    trace_from: int | None = None
    user_package: str | None = None
    explain: bool = False
    history: bool = False
    keep: tuple[str, ...] = ()
    every: int = 1
    budget: int = 256_000_000
    opening_ops: int = 4000  # the first trace goes on past its three steps until it has cost this many

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self._asdict())}


def from_environment() -> Options:
    return Options(**json.loads(os.environ[VARIABLE]))


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as "256MB" or "1.5 GiB"."""
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d\d?)?)\s*([kmgt]?)(i?)b?\s*", str(size), re.IGNORECASE)
    if match is None or float(match[1]) == 0:
        raise InputError(f"budget must be a size such as '256MB', or a number of bytes, not {size!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2].lower()])
