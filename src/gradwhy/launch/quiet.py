"""A supervisor in a process of its own, for a caller whose signal handlers and child processes must be left alone.

It answers with one line on stdout, and keeps the run's folder until the caller has written to stdin or closed it.
The script's output goes to stderr.
"""

import json
import os
import sys

from gradwhy.errors import InputError
from gradwhy.launch import supervisor
from gradwhy.launch.options import Options


def main(options: Options, command: list[str]) -> None:
    caller, from_caller, to_caller = os.getppid(), os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(end: supervisor.Exit | str) -> None:
        os.write(to_caller, f"{json.dumps(end)}\n".encode())
        os.read(from_caller, 1)

    def end_with_caller() -> bool:
        if os.getppid() != caller:
            os._exit(1)  # the cleanup process ends the script
        return False

    try:
        supervisor.run(command, options, answer, end_with_caller)
    except InputError as error:
        answer(str(error))


if __name__ == "__main__":
    main(Options(*json.loads(sys.argv[1])), sys.argv[2:])
