"""A map keyed by identity that keeps no key alive and calls none of its methods."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class _Reference(weakref.ref[Any]):
    __slots__ = ("key", "value")
    key: int
    value: Any


class WeakIdMap(Generic[V]):
    def __init__(self, on_death: Callable[[V], None] | None = None, *, of_contents: bool = False) -> None:
        self._entries: dict[int, _Reference] = {}
        self._listed: dict[int, _Reference] = {}
        self._on_death = on_death
        self._forget = self._died  # bound once, and not for each key
        self.of_contents = of_contents  # a value no longer holds once its key has been given other contents

    def _died(self, reference: _Reference) -> None:
        if self._entries.get(reference.key) is reference:
            del self._entries[reference.key]
            self._listed.pop(reference.key, None)
            if self._on_death is not None:
                self._on_death(reference.value)

    def get(self, key: object) -> V | None:
        reference = self._entries.get(id(key))
        return None if reference is None else reference.value

    def __setitem__(self, key: object, value: V) -> None:
        reference = _Reference(key, self._forget)
        reference.key, reference.value = id(key), value
        self._entries[id(key)] = self._listed[id(key)] = reference

    def pop(self, key: object) -> V | None:
        self._listed.pop(id(key), None)
        reference = self._entries.pop(id(key), None)
        return None if reference is None else reference.value

    def reference(self, key: object) -> Callable[[], Any]:
        return self._entries[id(key)]

    def at(self, key_id: int) -> Any:
        """The key that has this id, if it is still alive."""
        reference = self._entries.get(key_id)
        return None if reference is None else reference()

    def forget(self, key_id: int, value: V) -> None:
        if key_id in self._entries and self._entries[key_id].value is value:
            del self._entries[key_id]
            self._listed.pop(key_id, None)

    def show(self, key_id: int, shown: bool) -> None:
        """One that is not shown is left out of `items`, and can still be looked up."""
        if not shown:
            self._listed.pop(key_id, None)
        elif (reference := self._entries.get(key_id)) is not None:
            self._listed[key_id] = reference

    def items(self) -> list[tuple[Any, V]]:
        references = list(self._listed.values())
        return [(key, reference.value) for reference in references if (key := reference()) is not None]

    def clear(self) -> None:
        self._entries.clear()
        self._listed.clear()

    def __len__(self) -> int:
        return len(self._entries)


def maps_with(key: object) -> list[WeakIdMap[Any]]:
    callbacks: list[Any] = [each.__callback__ for each in weakref.getweakrefs(key) if type(each) is _Reference]
    return [callback.__self__ for callback in callbacks]
