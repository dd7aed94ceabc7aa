"""`gradwhy show RUN`"""

import argparse
import contextlib
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from gradwhy.commands import documents

if TYPE_CHECKING:
    from gradwhy.findings import Report
    from gradwhy.runs.reading import Recording

INTERVAL_S = 1.0
PROGRESS_S = 60.0  # between two lines in a log
_OWN_SCREEN, _USUAL_SCREEN, _CLEAR = "\x1b[?1049h", "\x1b[?1049l", "\x1b[H\x1b[J"


def add_to(commands: Any) -> None:
    summary = "print the report of a saved run, finished or not"
    parser = commands.add_parser("show", help=summary, description=summary)
    parser.add_argument("run", type=Path, metavar="RUN", help="a file or folder written by --save or save=")
    parser.add_argument("--follow", action="store_true", help="keep the report up to date until the run ends")
    documents.add_arguments(parser)
    parser.set_defaults(command=_show)


def _show(given: argparse.Namespace) -> int:
    from gradwhy.present import terminal

    documents.fill_in(given, Path())
    stream = sys.stderr if documents.uses_stdout(given) else sys.stdout
    stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    documents.check(given, given.run)
    if given.follow:
        with contextlib.suppress(KeyboardInterrupt):  # it ends the following, and not the run
            _wait_for(given.run)
            _follow(given, stream)
    recording, report = _read(given.run)
    stream.write(terminal.render(report, colour=terminal.wants_colour(stream)))
    documents.write(given, report, recording)
    return int(documents.has_failed(given, report))


def _read(path: Path) -> tuple["Recording", "Report"]:
    from gradwhy.runs import reading

    recording = reading.open_path(path)
    report, going = recording.report(), [each for each in recording.evidence if each.ending == "running"]
    if any(each.heartbeat for each in going):
        report.notes.append("this run is still going")
    elif any(each.ranks < 2 for each in going):
        report.notes.append("this run is still going, or was killed")
    return recording, report


def _wait_for(path: Path) -> None:
    """A job that has only just been started has not saved anything yet."""
    from gradwhy import store

    def is_there() -> bool:
        files = path.rglob(f"*{store.SUFFIX}") if path.is_dir() else [path] * path.exists()
        return any(file.stat().st_size and (not (reader := store.try_read(file)) or reader.processes) for file in files)

    if not is_there():
        print(f"gradwhy: waiting for {path}", file=sys.stderr, flush=True)
        while not is_there():
            time.sleep(INTERVAL_S)
        time.sleep(INTERVAL_S)  # for its first rows


def _follow(given: argparse.Namespace, stream: TextIO) -> None:
    """A terminal shows the whole report. A log gets each lasting alarm once, and a line now and then."""
    from gradwhy.commands import live
    from gradwhy.present import phrases, terminal

    alarms, page, printed, due = live.Alarms(), live.Page(given.html, delay=0), set[live.Key](), 0.0
    is_screen = stream.isatty()
    try:
        stream.write(_OWN_SCREEN * is_screen)
        while (found := _read(given.run))[0].running:
            recording, report = found
            if is_screen:
                text, room = (
                    terminal.render(report, colour=terminal.wants_colour(stream)),
                    shutil.get_terminal_size().lines - 1,
                )
                last, lines = terminal.render_proof(report).count("\n"), text.splitlines(keepends=True)
                stream.write(_CLEAR + "".join(lines[:-last][: max(room - last, 0)] + lines[-last:]))
            for finding in () if is_screen else alarms.lasting(report):
                stream.write("" if live.key(finding) in printed else terminal.render_early(report, finding))
                printed.add(live.key(finding))
            if not is_screen and time.monotonic() >= due:
                due = time.monotonic() + PROGRESS_S
                stream.write(f"gradwhy: still going; {phrases.outcome(report)}\n")
            stream.flush()
            page.refresh(report, recording)
            time.sleep(INTERVAL_S)
    finally:
        stream.write(_USUAL_SCREEN * is_screen)
