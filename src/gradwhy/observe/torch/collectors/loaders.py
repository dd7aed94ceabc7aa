"""What each line fetches from a `DataLoader`. Only the first batches of the first passes are looked into."""

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import Tensor
from torch.utils import data

from gradwhy.evidence.batches import Loader
from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.loop import Loop
from gradwhy.observe.source import sites
from gradwhy.observe.torch import measure, private
from gradwhy.observe.torch.generators import WorkerDraws

MAX_LINES = 32
PASSES = 8  # whose first batch is looked into; more while they are the same
SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
TELLING = 16  # values, below which two batches of labels may be the same by chance

Digest = tuple[int, int]  # a tensor's size, and a checksum


@dataclass
class _Line:
    loader: Loader
    code: CodeType  # kept alive, for its id is the key
    time: int = 0  # of the last fetch
    start_time: int = 0
    start: list[Digest] = field(default_factory=list)  # of the last pass's first batch
    draws: dict[str, int] = field(default_factory=dict)  # the first worker's, in that pass


class Loaders:
    def __init__(self, loop: Loop, records: list[Loader]) -> None:
        self._loop, self._evidence = loop, loop.evidence
        self._records = records
        self._lines: dict[tuple[int, int, int], _Line] = {}
        self._workers = WorkerDraws(loop.guard)
        self.suspects: list[_Line] = []  # they start again at each fetch
        self.fetching = False
        self.on_start: Callable[[bool], None] = lambda shuffles: None

    def install(self) -> None:
        guard, kind = self._loop.guard, private.loader_iterator()
        original = kind.__next__  # type: ignore[attr-defined]

        @functools.wraps(original)
        def __next__(iterator: Any) -> Any:
            self.fetching = True
            try:
                batch = original(iterator)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise
            finally:
                self.fetching = False
            guard.run(self._fetched, iterator, batch, sys._getframe(1))
            return batch

        private.never_compile(__next__, callees=False)
        guard.passing.add(self._fetched)
        guard.patches.set(kind, "__next__", __next__)
        self._workers.install()

    def _fetched(self, iterator: Any, batch: Any, caller: FrameType) -> None:
        dataset, sampler, workers = private.loader_parts(iterator)
        number, time = private.batches_yielded(iterator), self._evidence.time
        key = (id(caller.f_code), caller.f_lasti, id(dataset))
        if (line := self._lines.get(key)) is None:
            loader = Loader(sites.here().site(), _length(iterator, dataset), _shuffler(sampler), workers)
            line = self._lines[key] = _Line(loader, caller.f_code, time, time)
            if len(self._lines) > MAX_LINES:
                del self._lines[min(list(self._lines)[:-1], key=lambda key: self._lines[key].loader.fed)]
            self._records[:] = [each.loader for each in self._lines.values()]
        loader = line.loader
        loader.batches += 1
        loader.fed += time > line.time
        line.time = time
        if number == 1:
            self._started(line, batch, isinstance(sampler, data.SequentialSampler))
        elif number == 2 and workers > 1 and loader.starts == 1:
            loader.twin_batches = line.start == _digests(batch) and sum(size for size, _ in line.start) >= TELLING
        if number == workers and loader.starts <= PASSES:
            self._compare_workers(line, self._workers.of(iterator))
        if number == loader.length and time > line.start_time:
            loader.epochs += 1

    def _started(self, line: _Line, batch: Any, in_order: bool) -> None:
        loader, trained = line.loader, line.time > line.start_time
        loader.starts += 1
        line.start_time = line.time
        self.on_start(bool(loader.sampler))
        if loader.starts > PASSES and loader.same_starts < 2:
            return
        if loader.same_starts >= PASSES and loader.starts % PASSES:
            loader.same_starts += trained
            return
        digests = _digests(batch)
        if not line.start or not (in_order or digests == line.start):
            loader.same_starts = 1
        elif trained:
            loader.same_starts += 1
        line.start = digests
        self.suspects = [other for other in self.suspects if other is not line]
        if loader.starts == loader.batches <= PASSES and loader.starts > 1 and not loader.reaches_loss:
            self.suspects.append(line)

    def _compare_workers(self, line: _Line, draws: list[dict[str, int]]) -> None:
        if draws:
            loader, first = line.loader, draws[0]
            loader.twin_generator = next((n for n in first if len(draws) > 1 and draws[1].get(n) == first[n]), "")
            loader.replayed_generator = next((name for name in first if line.draws.get(name) == first[name]), "")
            loader.replays = loader.replays + 1 if loader.replayed_generator else 0
            line.draws = first

    def find_among(self, inputs: list[Digest]) -> None:
        suspects, self.suspects = self.suspects, []
        for line in suspects:
            line.loader.reaches_loss |= any(digest in inputs for digest in line.start)

    def forget(self) -> None:
        for line in self._lines.values():
            line.start, line.draws = [], {}


def _length(iterator: Any, dataset: object) -> int | None:
    if isinstance(dataset, data.IterableDataset):
        return None
    try:
        return len(iterator)
    except (TypeError, NotImplementedError):  # a sampler need not have one
        return None


def _shuffler(sampler: object) -> str:
    if isinstance(sampler, data.DistributedSampler):
        return "DistributedSampler" if vars(sampler).get("shuffle") else ""
    return type(sampler).__name__ if isinstance(sampler, SHUFFLING) else ""


def _digests(batch: Any, depth: int = 3) -> list[Digest]:
    """Of its tensors on the host, where reading them waits for nothing."""
    if isinstance(batch, Tensor):
        return [digest] if batch.is_cpu and (digest := measure.digest(batch)) else []
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return [digest for part in list(parts)[:16] for digest in _digests(part, depth - 1)] if depth else []
