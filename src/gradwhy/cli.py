"""The `gradwhy` command."""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from gradwhy import catalogue, config, launch, store
from gradwhy.diagnose import diagnose
from gradwhy.findings import Report
from gradwhy.options import Options
from gradwhy.present import json, terminal

STEPS_BEFORE_SURE = 10  # a symptom must last this long to be printed while training runs
RUN_USAGE = "gradwhy run [options] (SCRIPT | -m MODULE) [ARGS...]"


class UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(arguments: list[str] | None = None) -> int:
    try:
        options = _parser().parse_args(arguments)
        status: int = options.command(options)
    except (UsageError, config.ConfigError) as error:
        print(f"gradwhy: {error}", file=sys.stderr)
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gradwhy", description="Is my network learning, and if not, which line stops it?")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", prog="gradwhy")

    summary = "run a training script unchanged, and report what keeps it from learning"
    run = commands.add_parser("run", help=summary, description=summary, usage=RUN_USAGE, allow_abbrev=False)
    run.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    run.add_argument("--steps", type=_whole_number(1), metavar="N", help="end the script after N updates")
    run.add_argument("--trace-from", type=_whole_number(0), metavar="STEP", help="trace 20 steps from this one on")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script, then its own arguments")
    run.set_defaults(command=_run)

    summary = "say what a finding means, with a bad and a good example"
    rule = commands.add_parser("rule", help=summary, description=summary)
    rule.add_argument("code", nargs="?", metavar="CODE", help="leave it out to list all codes")
    rule.set_defaults(command=_rule)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version  # slow to import

        print(f"gradwhy {version('gradwhy')}")
        parser.exit()


def _whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and int(text) >= least):
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, not {text!r}")
        return int(text)

    return parse


def _rule(options: argparse.Namespace) -> int:
    if options.code is None:
        for link, codes in catalogue.LINKS.items():
            print(f"{link}:", *(f" {code:<23}{catalogue.summary(code)}" for code in codes), sep="\n")
    elif options.code in catalogue.CODES:
        print(catalogue.as_text(options.code))
    else:
        raise UsageError(catalogue.unknown_code(options.code))
    return 0


def _run(options: argparse.Namespace) -> int:
    arguments, home = _python_arguments(options)
    settings = config.load(home, Path())
    if options.json is not None:
        _check_output(options.json)
    folder = Path(tempfile.mkdtemp(prefix="gradwhy-"))
    session = _Session(folder, settings, options.json and options.json.absolute())
    package = options.module[0].partition(".")[0] if options.module else None
    child_options = Options(str(folder), options.steps, options.trace_from, package)
    status = launch.run(arguments, child_options, session.poll, session.finish)
    report = session.finish()
    if status < 0:
        return launch.die_by(-status)
    return status or int(report is None or any(finding.level == "error" for finding in report.findings))


def _python_arguments(options: argparse.Namespace) -> tuple[list[str], Path]:
    """What follows `python`, and the folder in which to look for configuration."""
    if options.module:
        top = options.module[0].partition(".")[0]
        if not top or not (
            importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)
        ):
            raise UsageError(f"no module named {options.module[0]!r}")
        return ["-m", *options.module, *options.script], Path()
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise UsageError(f"no script to run; usage: {RUN_USAGE}")
    script = Path(words[0])
    if not os.path.exists(script):
        hint = "; leave out `python`" if words[0].startswith("python") else ""
        raise UsageError(f"cannot open {words[0]!r}: no such file{hint}")
    if script.suffix == ".ipynb":
        raise UsageError(f"{words[0]!r} is a notebook; `gradwhy run` takes a Python script")
    if script.is_file():
        config.check_comments(script)
    return ["--", *words] if words[0].startswith("-") else words, script.parent


def _check_output(path: Path) -> None:
    """Find out now, not after days of training, and without touching what is there."""
    try:
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if path.is_file() and path.stat().st_size and not json.is_report(path):
            raise UsageError(f"will not overwrite {path}: it is not a gradwhy report")
        if not path.exists():
            path.touch()
            path.unlink()
        elif path.is_file():
            path.open("a").close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


class _Session:
    """Reads what the training processes write, while they run and when they have ended."""

    def __init__(self, folder: Path, settings: config.Config, json_path: Path | None) -> None:
        self._folder = folder
        self._settings = settings
        self._json_path = json_path
        self._printed: set[tuple[str, int]] = set()

    def poll(self) -> None:
        processes = store.read_folder(self._folder)
        if not any(evidence.ending == "running" for evidence in processes):
            return
        report = diagnose(processes, self._settings)
        for finding in report.findings:
            key = (finding.code, finding.site.line if finding.site else 0)
            lasted = (report.steps or report.backwards) - finding.since >= STEPS_BEFORE_SURE
            if finding.level == "error" and finding.sure and lasted and key not in self._printed:
                self._printed.add(key)
                _say(terminal.render_early(report, finding, colour=terminal.wants_colour(sys.stderr)))

    def finish(self) -> Report | None:
        """Returns None if the report could not be made or written."""
        try:
            report = diagnose(store.read_folder(self._folder), self._settings)
            gone = {code for code, _ in self._printed} - {finding.code for finding in report.findings}
            report.notes += [
                f"the {code} that was printed earlier cleared up later in the run" for code in sorted(gone)
            ]
            _say(terminal.render(report, colour=terminal.wants_colour(sys.stderr)))
            if self._json_path is not None:
                self._json_path.write_text(json.render(report), encoding="utf-8")
        except Exception as error:
            _say(f"gradwhy: could not finish the report: {error!r}\n")
            return None
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        return report


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not cost the JSON
        sys.stderr.write(text)
        sys.stderr.flush()
