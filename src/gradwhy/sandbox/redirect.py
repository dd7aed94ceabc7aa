"""Send Python's own file operations, and those of the usual savers, through `Copies`."""

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import wrapt

from gradwhy.sandbox.copies import Copies

Handler = Callable[..., Any]  # is given the copies, the original function and its arguments

_CHANGES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NO_PATHS = (":memory:", "file:")  # to SQLite
_copies: Copies | None = None


class _Thread(threading.local):
    busy = False  # so that our own calls reach the real files


_thread = _Thread()


def to(folder: str | None) -> None:
    """From now on, changes go below this folder. None lets them through again."""
    global _copies
    _copies = Copies(Path(folder)) if folder else None
    if folder:
        sys.dont_write_bytecode = True  # the import system does not go through these functions
        _install()


@contextlib.contextmanager
def _unpatched() -> Iterator[None]:
    _thread.busy = True
    try:
        yield
    finally:
        _thread.busy = False


def _patch(owner: Any, name: str, handler: Handler) -> None:
    def redirected(original: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _copies is None or _thread.busy:
            return original(*args, **kwargs)
        return handler(_copies, original, *args, **kwargs)

    with contextlib.suppress(AttributeError):  # not every system and version has it
        wrapt.wrap_function_wrapper(owner, name, redirected)


def _located(copies: Copies, value: object, follow: bool = True, folder: int | None = None) -> Path | None:
    if not isinstance(value, str | bytes | os.PathLike) or os.fsdecode(value).startswith(_NO_PATHS):
        return None
    base = "" if folder is None else os.readlink(f"/proc/self/fd/{folder}")
    return copies.locate(os.path.join(base, os.fsdecode(value)), follow)


def _is_detour(given: Any, path: Path) -> bool:
    """Whether it leads to this file through a link that only the trial has."""
    return os.path.realpath(os.fsdecode(given)) != str(path)


def _mapping(index: int, keyword: str, use: Callable[..., str] | str, follow: bool = True) -> Handler:
    """For a function with one path, which it is to "read", "change" or "replace"."""

    def handler(copies: Copies, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = args[index] if len(args) > index else kwargs.get(keyword)
        with _unpatched():
            follows = follow and kwargs.get("follow_symlinks", True)
            path = _located(copies, given, follows, kwargs.get("dir_fd"))
            how = use if isinstance(use, str) else use(*args[1:], **kwargs)
            place = path and (copies.read(path) if how == "read" else copies.write(path, keep=how == "change"))
            is_as_given = place == path and not (path and follows and _is_detour(given, path))
        if is_as_given:
            return original(*args, **kwargs)
        if len(args) > index:
            return original(*args[:index], str(place), *args[index + 1 :], **kwargs)
        return original(*args, **{**kwargs, keyword: str(place)})

    return handler


def _use_by_mode(mode: str = "r", *_: object, **__: object) -> str:
    return "replace" if "w" in mode else "change" if {"a", "x", "+"} & set(mode) else "read"


def _use_by_flags(flags: int, *_: object, **__: object) -> str:
    return "replace" if flags & os.O_TRUNC else "change" if flags & _CHANGES else "read"


def _open(copies: Copies, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("opener") is not None:  # which calls `os.open`, perhaps with another path
        return original(*args, **kwargs)
    return _mapping(0, "file", _use_by_mode)(copies, original, *args, **kwargs)


def _remove(copies: Copies, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
    is_tree = original.__name__ == "rmtree"
    with _unpatched():
        if (found := _located(copies, path, follow=False, folder=kwargs.get("dir_fd"))) is None:
            return original(path, *args, **kwargs)  # type: ignore[no-any-return]
        with contextlib.suppress(*[OSError] * bool(is_tree and (any(args[:1]) or kwargs.get("ignore_errors")))):
            copies.remove(found, original, with_contents=is_tree)


def _move(copies: Copies, original: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
    with _unpatched():
        source = _located(copies, src, follow=False, folder=kwargs.get("src_dir_fd"))
        target = _located(copies, dst, follow=False, folder=kwargs.get("dst_dir_fd"))
        if source and target:
            copies.move(source, target)
        elif source:
            shutil.copy2(copies.read(source), dst)
            copies.remove(source, os.remove)
        else:
            original(src, copies.write(target, keep=False) if target else dst)


def _link(copies: Copies, original: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
    """To a copy, as a write through a hard link would change the user's file."""
    with _unpatched():
        paths = [(given, _located(copies, given, follow=False)) for given in (src, dst)]
        original(*(copies.write(path) if path else given for given, path in paths), **kwargs)


def _list(copies: Copies, original: Callable[..., Any], path: Any = ".") -> Any:
    with _unpatched():
        found = None if isinstance(path, bytes) else _located(copies, path)
        names = copies.names(found) if found else None
    if names is None:
        return original(path)
    return names if original.__name__ == "listdir" else _Entries(_Entry(os.fspath(path), name) for name in names)


class _Entry:
    """An `os.DirEntry`."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None: ...


_FUNCTIONS: dict[str, dict[str, Handler]] = {
    "os": {
        "open": _mapping(0, "path", _use_by_flags),
        **dict.fromkeys(("stat", "access", "chdir"), _mapping(0, "path", "read")),
        **dict.fromkeys(("lstat", "readlink"), _mapping(0, "path", "read", follow=False)),
        **dict.fromkeys(("mkdir", "chmod", "chown", "utime", "truncate", "setxattr"), _mapping(0, "path", "change")),
        "remove": _remove,
        "unlink": _remove,
        "rmdir": _remove,
        "rename": _move,
        "replace": _move,
        "listdir": _list,
        "scandir": _list,
        "symlink": _mapping(1, "dst", "change", follow=False),
        "link": _link,
    },
    # These open their files in native code.
    "sqlite3": {"connect": _mapping(0, "database", "change")},
    "torch": {"save": _mapping(1, "f", "replace"), "load": _mapping(0, "f", "read")},
    "torch.jit": {"save": _mapping(1, "f", "replace"), "load": _mapping(0, "f", "read")},
    "torch.jit._script": {"RecursiveScriptModule.save": _mapping(0, "f", "replace")},
    "safetensors": {"serialize_file": _mapping(1, "filename", "replace"), "safe_open": _mapping(0, "filename", "read")},
    "mxnet.ndarray": {"save": _mapping(0, "fname", "replace"), "load": _mapping(0, "fname", "read")},
}


@functools.cache
def _install() -> None:
    def imported(functions: dict[str, Handler], module: Any) -> None:
        for name, handler in functions.items():
            _patch(module, name, handler)

    _patch(builtins, "open", _open)
    _patch(io, "open", _open)
    _patch(shutil, "rmtree", _remove)
    for module, functions in _FUNCTIONS.items():
        wrapt.register_post_import_hook(functools.partial(imported, functions), module)
