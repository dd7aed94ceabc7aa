"""How a run ended, of which only the supervisor knows all: a process that is killed cannot say so."""

import contextlib
import signal
from pathlib import Path

import msgspec

from gradwhy import store
from gradwhy.diagnose.ending import run_ending
from gradwhy.evidence import Evidence, RunEnding
from gradwhy.launch.options import CRASH_SUFFIX

_WINDOWS_CRASH = 0xC0000000  # from here up, an exit status is what a signal is elsewhere
_WINDOWS_CTRL_BREAK = 0xC000013A


def decide(processes: list[Evidence], status: int, script: int, folder: Path) -> RunEnding:
    recorded = run_ending([evidence for evidence in processes if evidence.ending != "running"])
    if status == 0:  # a worker that it dismissed, as a Pool does, is no crash
        return recorded if recorded.ending != "running" else RunEnding("finished")
    crash = recorded if recorded.ending == "raised" else _crash_outside_training(folder, script)
    if name := _signal_name(status):
        # After a KeyboardInterrupt, Python ends as if it had been killed.
        interrupted = name in ("SIGINT", "SIGBREAK") and crash is not None and crash.exception == "KeyboardInterrupt"
        return crash if crash and interrupted else RunEnding("killed", signal=name)
    return crash or RunEnding("raised", exception="SystemExit")


def add(processes: list[Evidence], ending: RunEnding) -> bool:
    """Write it into their evidence, and say whether that changed any."""
    if run_ending(processes) == ending and all(evidence.ending != "running" for evidence in processes):
        return False
    at_limit = any(evidence.ending == "stopped" for evidence in processes)
    for evidence in processes:
        evidence.run = ending
        if evidence.ending == "running":
            evidence.ending, evidence.ended_by = ("stopped", "") if at_limit else ("killed", ending.signal)
    return True


def save(path: Path, reader: store.Reader, ending: RunEnding) -> None:
    """In a saved file, so that `gradwhy show` says the same."""
    if add(list(reader.processes.values()), ending):
        for process, evidence in reader.processes.items():
            figures = reader.buffer(process).figures()
            with contextlib.closing(store.Writer(path, reader.run, process, reader.settings)) as writer:
                writer.write(store.encode(evidence), figures)


def _signal_name(status: int) -> str:
    if status >= _WINDOWS_CRASH:
        return "SIGBREAK" if status == _WINDOWS_CTRL_BREAK else f"0x{status:X}"
    names = {number.value: number.name for number in signal.Signals}
    return names.get(-status, f"signal {-status}") if status < 0 else ""


def _crash_outside_training(folder: Path, script: int) -> RunEnding | None:
    """A launcher's own exception says less than that of the rank that died in the user's code."""
    crashes = {}
    for path in sorted(folder.glob(f"*{CRASH_SUFFIX}"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
        try:
            crashes[path.stem] = msgspec.msgpack.decode(path.read_bytes(), type=RunEnding)
        except msgspec.DecodeError:
            continue  # it was killed as it wrote
    return next((crash for crash in crashes.values() if crash.site), crashes.get(str(script)))
