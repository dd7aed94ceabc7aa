"""Replace attributes of other people's classes and modules, and put them back."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import wrapt

_ABSENT = object()


@dataclass(eq=False)
class _Patch:
    owner: Any
    name: str
    value: object
    original: object
    wanted: bool = True

    def retire(self) -> None:
        """A patch with another over it stays, and passes calls through, until that one has gone."""
        self.wanted = False
        while (top := _uppermost(self.owner, self.name)) and not top.wanted:
            _in_place.remove(top)
            if top.original is _ABSENT:
                delattr(top.owner, top.name)
            else:
                setattr(top.owner, top.name, top.original)


_in_place: list[_Patch] = []  # of all watchers, which may stop in any order


def _uppermost(owner: Any, name: str) -> _Patch | None:
    value = vars(owner).get(name, _ABSENT)
    return next((p for p in reversed(_in_place) if p.owner is owner and p.name == name and p.value is value), None)


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: object) -> None:
        patch = _Patch(owner, name, value, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)
        _in_place.append(patch)
        self._undo.append(patch.retire)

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


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    """Of a call that a patch has intercepted, however it was passed."""
    return args[index] if len(args) > index else kwargs.get(name)
