"""Keep observing in the processes that a script starts, when it gives them a PYTHONPATH of its own."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import wrapt

from gradwhy.launch.options import VARIABLE, with_boot_folder

_NAME = "PYTHONPATH"


def follow() -> None:
    """`os.environ` keeps what the script put there. Only what a child inherits has our folder in front."""
    put, unset = os.putenv, os.unsetenv

    def putenv(name: Any, value: Any) -> None:
        put(name, with_boot_folder(os.fsdecode(value)) if os.fsdecode(name) == _NAME else value)

    def unsetenv(name: Any) -> None:
        put(name, with_boot_folder(None)) if os.fsdecode(name) == _NAME else unset(name)

    os.putenv, os.unsetenv = functools.wraps(put)(putenv), functools.wraps(unset)(unsetenv)
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            _wrap(os, name, position=2)
    wrapt.register_post_import_hook(lambda module: _wrap(module.Popen, "__init__", position=11), "subprocess")


def _wrap(owner: Any, name: str, position: int) -> None:
    original: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(original)
    def start(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], _observed(args[position]), *args[position + 1 :])
        elif "env" in kwargs:
            kwargs["env"] = _observed(kwargs["env"])
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # this frame is not the user's
            raise

    setattr(owner, name, start)


def _observed(environment: Any) -> Any:
    """One that was made from scratch, and so lacks our variable, is left as it is."""
    if not isinstance(environment, Mapping) or VARIABLE not in list(environment):
        return environment
    path = environment.get(_NAME)
    return {**environment, _NAME: with_boot_folder(path and os.fsdecode(path))}
