"""Replace attributes of other people's classes and modules, and put them back."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: object) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return  # someone has patched over ours, which stays below theirs and passes calls through
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self._undo.append(undo)

    def after_import(self, module: str, action: Callable[[ModuleType], None]) -> None:
        waiting = [action]  # an import hook cannot be taken back, but it can be emptied
        self._undo.append(waiting.clear)

        def imported(found: ModuleType) -> None:
            with contextlib.suppress(AttributeError):  # another version of the library; its import must not fail
                for pending in waiting:
                    pending(found)

        wrapt.register_post_import_hook(imported, module)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
