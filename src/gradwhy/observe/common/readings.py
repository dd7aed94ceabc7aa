"""Measurements that a device works out in its own time, and that come to the host together, once for each backward.

On the host, and during a trace, a reading has its value at once, and so what waits for it runs at once.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from gradwhy.observe.common.probes import Fingerprint, Probes, Tensor

Kind = Literal["largest", "norm", "fingerprint", "sample", "elements", "buckets"]  # functions of `Probes`


class Reading:
    __slots__ = ("value",)

    def __init__(self, value: Any = None) -> None:
        self.value = value


class Remote(Protocol):
    def launch(self, kind: Kind, tensors: list[Tensor]) -> Any:
        """Start measuring, without waiting, and without keeping the tensors."""

    def fetch(self, launched: list[Any]) -> list[list[Any]]:
        """The values of each launch, by one transfer from each device."""


class Readings:
    def __init__(self, probes: Probes, remote: Remote | None) -> None:
        self._probes = probes
        self._remote = remote
        self._launched: list[tuple[Any, list[Reading]]] = []
        self._waiting: list[Callable[[], object]] = []
        self._ahead: dict[tuple[Kind, int], Reading] = {}
        self.at_once = True

    @property
    def pending(self) -> bool:
        return bool(self._launched)

    def is_remote(self, tensor: Tensor) -> bool:
        return self._remote is not None and not self._probes.on_host(tensor)

    def ask(self, kind: Kind, tensors: Sequence[Tensor | None]) -> list[Reading]:
        """Of the tensors as they are now. None reads as None."""
        measure, readings, away = getattr(self._probes, kind), [], []
        for tensor in tensors:
            if tensor is not None and self.is_remote(tensor):
                readings.append(Reading())
                away.append((tensor, readings[-1]))
            else:
                readings.append(Reading(None if tensor is None else measure(tensor)))
        if away and self._remote is not None:
            launched = self._remote.launch(kind, [tensor for tensor, _ in away])
            self._launched.append((launched, [reading for _, reading in away]))
        return readings

    def then(self, action: Callable[[], object]) -> None:
        """Once all that has been asked for is here, and in order. It must not hold a gradient, which would live on."""
        self._waiting.append(action)
        if self.at_once or not self._launched:
            self.fetch()

    def fetch(self) -> None:
        launched, self._launched = self._launched, []
        if launched and self._remote is not None:
            for values, (_, readings) in zip(self._remote.fetch([item for item, _ in launched]), launched, strict=True):
                for reading, value in zip(readings, values, strict=True):
                    reading.value = value
        waiting, self._waiting = self._waiting, []
        for action in waiting:
            action()

    def read_ahead(self, kind: Kind, tensors: list[Tensor]) -> None:
        """What `largest` and `fingerprint` are about to be asked, so that it comes with the next fetch."""
        away = [tensor for tensor in tensors if self.is_remote(tensor)]
        self._ahead.update(((kind, id(tensor)), read) for tensor, read in zip(away, self.ask(kind, away), strict=True))

    def forget_ahead(self) -> None:
        self._ahead.clear()

    def largest(self, tensor: Tensor) -> float | None:
        known = self._ahead.get(("largest", id(tensor)))
        return self._probes.largest(tensor) if known is None else known.value

    def fingerprint(self, tensor: Tensor) -> Fingerprint | None:
        known = self._ahead.get(("fingerprint", id(tensor)))
        return self._probes.fingerprint(tensor) if known is None else known.value
