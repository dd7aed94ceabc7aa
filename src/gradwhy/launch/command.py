"""Check a command and its options, so that bad input is refused before the script starts."""

import importlib.machinery
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from gradwhy import config, outputs
from gradwhy.errors import OTHER_PYTHON, InputError, MissingExtraError
from gradwhy.launch.options import Options, restarts
from gradwhy.text import cells

USAGE = "gradwhy run [options] (SCRIPT | -m MODULE) [ARGS...]"
_NOTEBOOK_RUNNER = "from gradwhy.notebook import main; main()"


def check(command: list[str], cwd: Path, env: Mapping[str, str], usage: str = USAGE) -> tuple[list[str], config.Config]:
    """Returns what is to follow `python`, and the configuration that applies to it."""
    if command[:1] == ["-m"] and command[1:]:
        folders = [str(cwd.absolute() / entry) for entry in ("", *env.get("PYTHONPATH", "").split(os.pathsep))]
        if not _module_exists(command[1], folders):
            raise InputError(f"no module named {command[1]!r} in {sys.executable}; {OTHER_PYTHON}")
        return command, config.load(cwd)
    words = command[1:] if command[:1] == ["--"] else command
    if not words:
        raise InputError(f"no script to run; usage: {usage}")
    script = cwd / words[0]
    if not os.path.exists(script):
        hint = "; leave out `python`" if words[0].startswith("python") else ""
        raise InputError(f"cannot open {words[0]!r}: no such file{hint}")
    if script.suffix == cells.SUFFIX:
        return _for_notebook(script, words), config.load(script.parent, cwd)
    if script.is_dir() and not (script / "__main__.py").exists():
        raise InputError(f"{words[0]!r} is a folder with no __main__.py")
    if script.is_file():
        config.check_comments(script)
    return ["--", *words] if words[0].startswith("-") else words, config.load(script.parent, cwd)


def _for_notebook(notebook: Path, words: list[str]) -> list[str]:
    if words[1:]:
        raise InputError(f"a notebook takes no arguments; put gradwhy's own options before {words[0]!r}")
    if not all(map(importlib.util.find_spec, ("IPython", "nbformat"))):
        raise MissingExtraError("running a notebook needs two of Jupyter's libraries: `pip install ipython nbformat`")
    from gradwhy.launch import notebooks

    notebooks.code_cells(notebook)
    return ["-c", _NOTEBOOK_RUNNER, words[0]]


def prepare(command: list[str], options: Options, cwd: Path, settings: config.Config) -> Options:
    """The options of one new run. Its folder is only named: it is made once a signal can no longer leave it behind."""
    if options.save:
        from gradwhy import store  # numpy is slow to import

        if options.save.endswith(("/", os.sep)):
            outputs.check_folder(cwd / options.save)
        store.check_target(cwd / options.save)
    elif options.keep:
        raise InputError("--keep needs --save, which is where the copies go")
    try:
        folder = os.path.join(tempfile.gettempdir(), f"gradwhy-{os.urandom(8).hex()}")
    except OSError:
        raise InputError("cannot write a temporary file anywhere; set TMPDIR to a folder with room") from None
    return options._replace(
        run=os.urandom(16).hex(),
        folder=folder,
        save=options.save and os.path.abspath(cwd / options.save),
        began=0.0 if restarts() else time.time(),
        settings=settings._asdict(),
        user_package=command[1].partition(".")[0] if command[0] == "-m" else None,
        script=command[{"-c": 2, "-m": 1, "--": 1}.get(command[0], 0)],
        history=options.history or bool(options.save),
    )


def _module_exists(name: str, folders: list[str]) -> bool:
    """Imports nothing, as that would run the user's package. What cannot be told that way is left to Python."""
    top, *rest = name.split(".")
    if not top or not all(rest):
        return False
    spec = importlib.machinery.PathFinder.find_spec(top, folders) or importlib.util.find_spec(top)
    for part in rest:
        if spec is None or not spec.submodule_search_locations:
            break
        spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec is not None
