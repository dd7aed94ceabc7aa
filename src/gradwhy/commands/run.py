"""`gradwhy run SCRIPT`"""

import argparse
import dataclasses
import functools
import importlib.machinery
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradwhy import config, launch, outputs
from gradwhy.commands import documents
from gradwhy.errors import InputError
from gradwhy.options import Options

if TYPE_CHECKING:
    from gradwhy.commands.reporter import Reporter

USAGE = "gradwhy run [options] (SCRIPT | -m MODULE) [ARGS...]"


def add_to(commands: Any) -> None:
    summary = "run a training script unchanged, and report what keeps it from learning"
    parser = commands.add_parser("run", help=summary, description=summary, usage=USAGE, allow_abbrev=False)
    documents.add_arguments(parser)
    add = parser.add_argument
    add("--save", metavar="PATH", help="keep the run for `gradwhy show`; in FOLDER/, a file for each rank")
    add("--keep", action="append", default=[], metavar="GLOB", help="save exact copies of these parameters too")
    add("--every", type=_whole_number(1), default=1, metavar="N", help="updates between those copies (default 1)")
    add("--explain", action="store_true", help="split the first gradient by loss term and by use")
    add("--eager", action="store_true", help="switch torch.compile off, to find a line inside compiled code")
    add("--steps", type=_whole_number(1), metavar="N", help="end the script after N updates")
    add("--trace-from", type=_whole_number(0), metavar="STEP", help="trace 20 steps from this one on")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script, then its own arguments")
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    arguments, home = _python_arguments(options)
    settings = config.load(home, Path())
    documents.check(options, Path(options.save) if options.save else None)
    if options.save and (options.save.endswith(("/", os.sep)) or os.path.isdir(options.save)):
        outputs.check_folder(Path(options.save))
    elif options.save:
        from gradwhy import store

        outputs.check(Path(options.save), store.is_run_file, journal=True)
    elif options.keep:
        raise InputError("--keep needs --save, which is where the copies go")
    child = Options(
        run=os.urandom(16).hex(),
        folder=_temporary_folder(),
        save=options.save and os.path.abspath(options.save),
        settings=dataclasses.asdict(settings),
        steps=options.steps,
        trace_from=options.trace_from,
        user_package=options.module[0].partition(".")[0] if options.module else None,
        explain=options.explain,
        history=bool(options.save or options.html),
        keep=tuple(options.keep),
        every=options.every,
    )
    if options.eager:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    session = _Session(options, child, settings)
    status = launch.run(arguments, child, session)
    if status < 0:
        return launch.die_by(-status)
    return status or int(not session.reporter.passed)


def _temporary_folder() -> str:
    """Only its name. It is made once a signal can no longer leave it behind."""
    try:
        return os.path.join(tempfile.gettempdir(), f"gradwhy-{os.urandom(8).hex()}")
    except OSError:
        raise InputError("cannot write a temporary file anywhere; set TMPDIR to a folder with room") from None


class _Session:
    def __init__(self, options: argparse.Namespace, child: Options, settings: config.Config) -> None:
        self._arguments = options, child, settings
        self._folder = Path(child.folder or "")

    @functools.cached_property
    def reporter(self) -> "Reporter":
        from gradwhy.commands.reporter import Reporter  # while the script starts, so that nobody waits for it

        return Reporter(*self._arguments)

    def open(self) -> None:
        try:
            self._folder.mkdir(0o700)
        except OSError as error:
            raise InputError(f"cannot write in {self._folder.parent}: {error.strerror}; set TMPDIR") from None

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def poll(self) -> None:
        self.reporter.poll()

    def report(self, failed: bool) -> None:
        self.reporter.report(failed)


def _whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and int(text) >= least):
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, not {text!r}")
        return int(text)

    return parse


def _python_arguments(options: argparse.Namespace) -> tuple[list[str], Path]:
    """What follows `python`, and the folder in which to look for configuration."""
    if options.module:
        if not _module_exists(options.module[0]):
            raise InputError(f"no module named {options.module[0]!r}")
        return ["-m", *options.module, *options.script], Path()
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise InputError(f"no script to run; usage: {USAGE}")
    script = Path(words[0])
    if not os.path.exists(script):
        hint = "; leave out `python`" if words[0].startswith("python") else ""
        raise InputError(f"cannot open {words[0]!r}: no such file{hint}")
    if script.suffix == ".ipynb":
        raise InputError(f"{words[0]!r} is a notebook; `gradwhy run` takes a Python script")
    if script.is_dir() and not (script / "__main__.py").exists():
        raise InputError(f"{words[0]!r} is a folder with no __main__.py")
    if script.is_file():
        config.check_comments(script)
    return ["--", *words] if words[0].startswith("-") else words, script.parent


def _module_exists(name: str) -> bool:
    """Imports nothing, as that would run the user's package. What cannot be told that way is left to Python."""
    top, *rest = name.split(".")
    if not top or not all(rest):
        return False
    spec = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)
    for part in rest:
        if spec is None or not spec.submodule_search_locations:
            break
        spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec is not None
