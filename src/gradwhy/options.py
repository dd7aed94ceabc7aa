"""What the command line tells the processes that it starts."""

import json
import os
from typing import NamedTuple

VARIABLE = "GRADWHY_RUN"


class Options(NamedTuple):
    folder: str | None = None  # for each process's run file
    steps: int | None = None
    trace_from: int | None = None
    user_package: str | None = None
    opening_ops: int = 4000  # the first trace goes on past its three steps until it has seen this many

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self._asdict())}


def from_environment() -> Options:
    return Options(**json.loads(os.environ[VARIABLE]))
