"""Run training scripts in turns of a few steps each, so that a machine's changing speed falls on all of them alike."""

import gc
import os
import random
import resource
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TURNS = 100
FOLDER = Path(__file__).parent
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
WATCHED = [sys.executable, "-m", "gradwhy", "run"]


class Turns:
    """The script's side. It is billed for the wall time of its turns, and for what its other threads do in them."""

    def __init__(self, steps, threads=True):
        """`threads` is False where the other threads do the training itself."""
        self._threads = threads
        folder = os.environ.get("TURNS") if os.environ.get("RANK", "0") == "0" else None
        self._pipes = folder and (os.open(f"{folder}/go", os.O_RDONLY), os.open(f"{folder}/done", os.O_WRONLY))
        self._length, self._steps, self._seconds = max(steps // TURNS, 1), 0, 0.0
        gc.collect()  # or chance decides which script pays for walking all of torch's objects, which takes 0.2 s
        self._wait()

    def _wait(self):
        if self._pipes:
            os.write(self._pipes[1], b".")
            os.read(self._pipes[0], 1)
        self._start = self._loop()

    def _loop(self):
        return time.perf_counter() + self._threads * (time.process_time() - time.thread_time())

    def step(self):
        self._steps += 1
        if self._steps % self._length == 0:
            self._seconds += self._loop() - self._start
            self._wait()

    def finish(self, *more):
        """Prints seconds and peak megabytes."""
        seconds = self._seconds + self._loop() - self._start
        if os.environ.get("RANK", "0") == "0":
            print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, *more)


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def race(commands):
    """Costs by name, for commands by name."""
    with tempfile.TemporaryDirectory() as scratch:
        processes, pipes = {}, {}
        for index, (name, command) in enumerate(commands.items()):
            folder = Path(scratch, str(index))
            folder.mkdir()
            os.mkfifo(folder / "go")
            os.mkfifo(folder / "done")
            with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
                environment = {**ENVIRONMENT, "TURNS": str(folder)}
                processes[name] = folder, subprocess.Popen(command, env=environment, stdout=out, stderr=err)
            pipes[name] = os.open(folder / "go", os.O_RDWR), os.open(folder / "done", os.O_RDONLY | os.O_NONBLOCK)
        running = [name for name in commands if _is_waiting(pipes[name][1], processes[name][1])]
        while running:
            for name in random.sample(running, len(running)):
                os.write(pipes[name][0], b".")
                if not _is_waiting(pipes[name][1], processes[name][1]):
                    running.remove(name)
        for pair in pipes.values():
            for pipe in pair:
                os.close(pipe)
        return {name: _cost(commands[name], *processes[name]) for name in commands}


def _is_waiting(pipe, process):
    while process.poll() is None:
        if select.select([pipe], [], [], 0.5)[0]:
            if os.read(pipe, 1):
                return True
            time.sleep(0.05)  # it has ended, or not opened its end yet
    return False


def _cost(command, folder, process):
    errors = (folder / "err").read_text()
    if process.returncode or (command[: len(WATCHED)] == WATCHED and "gradwhy: learning" not in errors):
        sys.exit(errors)
    return Cost(*map(float, (folder / "out").read_text().splitlines()[-1].split()[:2]))


def spread(ratios):
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})"
