"""The states of random generators, read without drawing from them, here and in a loader's workers."""

import json
import mmap
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from gradwhy.observe.hooks.guard import Guard
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.torch import private
from gradwhy.observe.weak import WeakIdMap

GLOBAL = {"torch": torch.default_generator, "np.random": np.random, "random": random}
KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
SLOT = 1024  # bytes for each of the first two workers
MAX_OBJECTS = 64


def state(generator: Any) -> int:
    """A checksum of it. A device's is kept on the host, as a seed and an offset."""
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().tobytes())
    if generator is random or isinstance(generator, random.Random):
        return 0 if isinstance(generator, random.SystemRandom) else hash(generator.getstate()[1])
    is_new = isinstance(generator, np.random.Generator)
    inner = (generator.bit_generator.state if is_new else generator.get_state(legacy=False))["state"]
    return zlib.crc32(b"".join(v.tobytes() if isinstance(v, np.ndarray) else repr(v).encode() for v in inner.values()))


def _held_by(dataset: object) -> Iterator[tuple[str, Any]]:
    """Those in its attributes, in those of its transforms and inner data sets, and in its code's globals."""
    waiting = [dataset]
    for owner in waiting:
        scope = getattr(vars(type(owner)).get("__getitem__", owner), "__globals__", {})
        yield from ((name, value) for name, value in scope.items() if type(value) in KINDS)
        for name, value in getattr(owner, "__dict__", {}).items():
            if type(value) in KINDS:
                yield f"{type(owner).__name__}.{name}", value
            for inner in value[:8] if type(value) is list else [value]:
                if len(waiting) < MAX_OBJECTS and (callable(inner) or isinstance(inner, data.Dataset)):
                    waiting.append(inner)


class WorkerDraws:
    """A forked worker writes down, in memory that it shares, where its first batch left each generator that it used."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._memory: mmap.mmap | None = None  # for the workers that are about to start
        self._by_iterator: WeakIdMap[mmap.mmap] = WeakIdMap()

    def install(self) -> None:
        guard = self._guard
        guard.passing.add(self._starting)
        guard.wrap(private.loader_iterator(), "__init__", self._starting)
        guard.wrap(private.row_fetcher(), "fetch", self._before, self._after, unless=self._is_idle)

    def _starting(self, *args: Any, **kwargs: Any) -> None:
        iterator, loader = args[0], argument(args, kwargs, 1, "loader")
        self._memory = mmap.mmap(-1, 2 * SLOT) if getattr(loader, "num_workers", 0) else None
        if self._memory is not None:
            self._by_iterator[iterator] = self._memory

    def _is_idle(self) -> bool:
        return self._memory is None or data.get_worker_info() is None

    def _before(self, fetcher: Any, *_: object, **__: object) -> list[tuple[str, Any, int]]:
        generators = GLOBAL | dict(_held_by(fetcher.dataset))
        return [(name, generator, state(generator)) for name, generator in generators.items()]

    def _after(self, before: list[tuple[str, Any, int]], *_: object) -> None:
        memory, self._memory, worker = self._memory, None, data.get_worker_info()
        used = json.dumps({name: now for name, generator, old in before if (now := state(generator)) != old}).encode()
        if memory is not None and worker is not None and worker.id < 2 and len(used) <= SLOT:
            memory[worker.id * SLOT : worker.id * SLOT + len(used)] = used

    def of(self, iterator: Any) -> list[dict[str, int]]:
        """Once for each start of the workers, when their first batches have come."""
        memory = self._by_iterator.pop(iterator)
        slots = [] if memory is None else [memory[:SLOT], memory[SLOT:]]
        return [json.loads(text) for slot in slots if (text := slot.rstrip(b"\0")).endswith(b"}")]
