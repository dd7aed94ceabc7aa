"""Run a command, and collect what its processes recorded."""

import json
import os
import platform
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from gradwhy import outputs, store
from gradwhy.config import Config
from gradwhy.errors import InputError
from gradwhy.evidence import Evidence
from gradwhy.evidence.setup import Setup
from gradwhy.launch.command import check, prepare
from gradwhy.launch.options import Options
from gradwhy.launch.supervisor import Exit
from gradwhy.runs import ending
from gradwhy.runs.reading import Recording, from_files
from gradwhy.store.buffer import HistoryBuffer
from gradwhy.text import masking, words


def record(
    command: list[str],
    options: Options = Options(),  # noqa: B008
    *,
    cwd: Path = Path(),
    env: Mapping[str, str] = os.environ,
    capture: bool = False,
) -> Recording:
    """Run what would follow `python`, such as `["train.py", "--lr", "1"]`, with no input, and print nothing.

    Nothing in this process is changed, so any number of threads may call it at once.
    """
    command, settings = check(command, cwd, env)
    options = prepare(command, options, cwd, settings)
    # -P, or a file of the user's could take the place of a module that the supervisor imports.
    line = [sys.executable, "-P", "-m", "gradwhy.launch.quiet", json.dumps(options), *command]
    with tempfile.TemporaryFile() if capture else open(os.devnull, "w+b") as output:
        child = subprocess.Popen(line, cwd=cwd, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output)
        try:
            assert child.stdout is not None
            answer = json.loads(child.stdout.readline() or '"the supervisor could not start the command"')
            if isinstance(answer, str):
                raise InputError(answer)
            recording = collect(options, Exit(*answer))
            # The temporary files are about to be removed.
            recording.processes[:] = [(e, HistoryBuffer(figures=file.figures())) for e, file in recording.processes]
        except BaseException:
            child.kill()  # its cleanup process ends the script
            raise
        finally:
            child.communicate(b"\n")
        output.seek(0)
        return recording._replace(output=output.read().decode(errors="replace"))


def so_far(options: Options) -> Recording:
    """What the processes have written until now. The file of one that failed to start has no configuration."""
    return from_files(store.read_folder(options.folder_path))._replace(config=Config(**options.settings))


def collect(options: Options, end: Exit) -> Recording:
    """When the command has ended. How it did is added to the evidence, in the saved files too."""
    files = _saved_files(options)
    saved = from_files(list(files.values())) if files else None
    recording, gap = so_far(options), _gap(options.folder_path)
    if gap and saved and saved.processes and not saved.running:
        processes = saved.processes
    else:
        processes = recording.processes or [(Evidence(), HistoryBuffer())]
        processes[0][0].failures += [gap] if gap else []
    evidence, notes = [evidence for evidence, _ in processes], []
    if not any(each.setup and each.setup.versions for each in evidence):  # no backward was reached
        evidence[0].setup = Setup(
            masking.text(options.script), options.began or time.time(), {"python": platform.python_version()}
        )
    run = ending.decide(evidence, end.status, end.pid, options.folder_path)
    for path, reader in files.items():
        try:
            ending.save(path, reader, run)
        except (OSError, sqlite3.Error, InputError) as error:
            notes.append(f"could not add to {path} how the run ended: {error}")
    ending.add(evidence, run)
    if end.survivors:
        notes.append(f"--steps was not allowed to end process {words.first_few(end.survivors, 8)}")
    return recording._replace(processes=processes, saved=saved, notes=tuple(notes), status=end.status)


def _gap(folder: Path) -> str | None:
    """Why the temporary files may end before the run did."""
    if not os.access(folder, os.W_OK):
        return f"its temporary folder in {folder.parent} was removed or made read-only"
    if any(folder.glob(f"*{outputs.BEHIND_SUFFIX}")):
        return f"it could not write the last steps to {folder.parent}"
    return None


def _saved_files(options: Options) -> dict[Path, store.Reader]:
    """If training never began, the file still holds the run before; and a later run may have taken it over."""
    if options.save is None:
        return {}
    target = Path(options.save)
    paths = sorted(target.glob(f"*{store.SUFFIX}")) if target.is_dir() else [target]
    return {path: reader for path in paths if (reader := store.try_read(path)) and reader.run == options.run}
