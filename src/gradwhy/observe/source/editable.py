"""Tell a library that is installed with `pip install -e` from the user's own project, which often is as well."""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Project(NamedTuple):
    folder: Path
    record: Path  # what the installer wrote about it


def is_library(file: str, packages: tuple[str, ...]) -> bool:
    """Whether the file lies in an editable project other than the one that is being run, as a script or package."""
    path = Path(os.path.realpath(file))
    holders = [project for project in _projects() if path.is_relative_to(project.folder)]
    return bool(holders) and not _is_run(max(holders, key=lambda project: len(project.folder.parts)), packages)


@functools.cache
def _is_run(project: Project, packages: tuple[str, ...]) -> bool:
    """The script or the working folder is in it, or in the same repository; or the script is a command of its."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    files = [script, *(getattr(sys.modules.get(package), "__file__", None) for package in packages)]
    places = [Path(os.path.realpath(file)) for file in files if file]
    with contextlib.suppress(OSError):
        places.append(Path.cwd())
    with contextlib.suppress(OSError, ValueError):
        commands = (project.record / "entry_points.txt").read_text(encoding="utf-8").partition("[console_scripts]")[2]
        if script and Path(script).name in re.findall(r"(?m)^(\S+) *=", commands.partition("\n[")[0]):
            return True
    home = _repository(project.folder) or project.folder
    return any(
        place.is_relative_to(project.folder) or _repository(place) == home
        for place in places
        if not {"site-packages", "dist-packages"} & {*place.parts}
    )


def _repository(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if os.path.exists(folder / ".git")), None)


@functools.cache
def _projects() -> list[Project]:
    """Not by `importlib.metadata`, which runs other people's finders and takes longer to import than this takes."""
    return [project for entry in sys.path if str(entry).endswith("-packages") for project in _installed_in(Path(entry))]


def _installed_in(folder: Path) -> Iterator[Project]:
    for record in folder.glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            origin = json.loads(record.read_bytes())
            if origin["dir_info"]["editable"]:
                path = re.sub(r"^/(?=\w:)", "", unquote(urlsplit(origin["url"]).path))  # Windows has /C:/
                yield Project(Path(os.path.realpath(path)), record.parent)
    for link in folder.glob("*.egg-link"):  # from `setup.py develop`
        with contextlib.suppress(OSError, ValueError):
            sources, *up = link.read_text(encoding="utf-8").splitlines()
            record = Path(sources, f"{link.stem.replace('-', '_')}.egg-info")
            yield Project(Path(os.path.realpath(os.path.join(sources, *up))), record)
