"""Measurements that a device works out in its own time, and that come to the host together, once for each backward.

On the host, and during a trace, a reading has its value at once, and so what waits for it runs at once.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from gradwhy.observe.measure import Fingerprint, Measures, Tensor

Kind = Literal["largest", "norm", "fingerprint", "subset", "elements", "buckets"]  # functions of `Measures`


class Reading(Struct, eq=False, gc=False):
    value: Any = None


class DeviceBatch(Protocol):
    def launch(self, kind: Kind, tensors: list[Tensor]) -> Any:
        """Start measuring, without waiting, and without keeping the tensors."""

    def fetch(self, launched: list[Any]) -> list[list[Any]]:
        """The values of each launch, by one transfer from each device."""


class Readings:
    def __init__(self, measure: Measures, device_batch: DeviceBatch | None) -> None:
        self._measures = measure
        self._device_batch = device_batch
        self._launched: list[tuple[Any, list[Reading]]] = []
        self._waiting: list[Callable[[], object]] = []
        self._ahead: dict[tuple[Kind, int], Reading] = {}
        self.at_once = True

    @property
    def pending(self) -> bool:
        return bool(self._launched)

    def on_device(self, tensor: Tensor) -> bool:
        return self._device_batch is not None and not self._measures.on_host(tensor)

    def ask(self, kind: Kind, tensors: Sequence[Tensor | None]) -> list[Reading]:
        """Of the tensors as they are now. None reads as None."""
        measure, readings, away = getattr(self._measures, kind), [], []
        for tensor in tensors:
            if tensor is not None and self.on_device(tensor):
                readings.append(Reading())
                away.append((tensor, readings[-1]))
            else:
                readings.append(Reading(None if tensor is None else measure(tensor)))
        if away and self._device_batch is not None:
            launched = self._device_batch.launch(kind, [tensor for tensor, _ in away])
            self._launched.append((launched, [reading for _, reading in away]))
        return readings

    def then(self, action: Callable[[], object]) -> None:
        """Once all that has been asked for is here, and in order. It must not hold a gradient, which would live on."""
        self.later(action)
        if self.at_once or not self._launched:
            self.fetch()

    def later(self, action: Callable[[], object]) -> None:
        """As `then`, but not even a trace makes it wait for the device."""
        self._waiting.append(action)

    def fetch(self) -> None:
        launched, self._launched = self._launched, []
        if launched and self._device_batch is not None:
            fetched = self._device_batch.fetch([item for item, _ in launched])
            for values, (_, readings) in zip(fetched, launched, strict=True):
                for reading, value in zip(readings, values, strict=True):
                    reading.value = value
        waiting, self._waiting = self._waiting, []
        for action in waiting:
            action()

    def read_ahead(self, kind: Kind, tensors: list[Tensor]) -> None:
        """What `largest` and `fingerprint` are about to be asked, so that it comes with the next fetch."""
        away = [tensor for tensor in tensors if self.on_device(tensor)]
        self._ahead.update(((kind, id(tensor)), read) for tensor, read in zip(away, self.ask(kind, away), strict=True))

    def forget_ahead(self) -> None:
        self._ahead.clear()

    def largest(self, tensor: Tensor) -> float | None:
        known = self._ahead.get(("largest", id(tensor)))
        return self._measures.largest(tensor) if known is None else known.value

    def fingerprint(self, tensor: Tensor) -> Fingerprint | None:
        known = self._ahead.get(("fingerprint", id(tensor)))
        return self._measures.fingerprint(tensor) if known is None else known.value
