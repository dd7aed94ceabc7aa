"""Let Python run an edited copy of a source file in the file's place, under the file's name."""

import importlib.machinery
import importlib.util
import io
import linecache
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import wrapt

_copies: dict[str, str] = {}  # by the real path of the file


def use(copies: Mapping[str, str]) -> None:
    """For imports, `runpy`, and the script that Python was started with."""
    if copies:
        _copies.update(copies)
        wrapt.wrap_function_wrapper(importlib.machinery.SourceFileLoader, "get_code", _get_code)
        wrapt.wrap_function_wrapper(io, "open_code", _open_code)
        sys.addaudithook(_notice_script)


def read(path: str) -> bytes:
    """Tracebacks and reports then quote the copy too."""
    if (copy := _copies.get(os.path.realpath(path))) is None:
        return Path(path).read_bytes()
    data = Path(copy).read_bytes()
    linecache.cache[path] = len(data), None, io.StringIO(importlib.util.decode_source(data)).readlines(), path
    return data


def _get_code(original: Callable[..., Any], loader: Any, args: Any, kwargs: Any) -> Any:
    if os.path.realpath(loader.path) in _copies:
        return loader.source_to_code(read(loader.path), loader.path)
    return original(*args, **kwargs)


def _open_code(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    return io.BytesIO(read(args[0])) if args and os.path.realpath(args[0]) in _copies else original(*args, **kwargs)


def _notice_script(event: str, arguments: tuple[Any, ...]) -> None:
    """Python opens its script in C, and this is the only word that it gives of that."""
    if event == "cpython.run_file" and os.path.realpath(arguments[0]) in _copies:
        _run_and_exit(arguments[0])


def _run_and_exit(script: str) -> NoReturn:
    variables = vars(sys.modules["__main__"])
    variables["__file__"] = script
    exec(compile(read(script), script, "exec", dont_inherit=True), variables)
    sys.exit()
