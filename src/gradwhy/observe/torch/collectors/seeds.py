"""Lines that seed a random generator between steps, and whether the steps after them draw the same each time."""

import functools
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradwhy.evidence.batches import Seeding
from gradwhy.observe.collector import Backward
from gradwhy.observe.loop import WAKES_PER_LINE, Loop
from gradwhy.observe.source import sites
from gradwhy.observe.torch import generators
from gradwhy.observe.torch.calls import Call, OpHooks
from gradwhy.observe.torch.collectors.loaders import Loaders
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Op

MAX_LINES = 16
ROUNDS = 6  # of a line, that are followed
DRAWS = vocabulary.RANDOM | vocabulary.names("randint randperm multinomial bernoulli")


@dataclass
class _Line:
    record: Seeding
    step: int  # at which its last round began
    time: int = -1
    last: object = None  # what that round's first step found
    last_inputs: object = None


@dataclass
class _Round:
    """From a seeding to the second backward after it."""

    line: _Line
    generator: Any
    state: object
    backwards: int = 0
    disturbed: bool = False  # something else than training may have drawn
    shuffled: bool = False


class Seeds:
    def __init__(self, loop: Loop, op_hooks: OpHooks, loaders: Loaders, records: list[Seeding]) -> None:
        self._loop, self._evidence = loop, loop.evidence
        self._loaders, self._records = loaders, records
        self._lines: dict[object, _Line] = {}
        self._rounds: dict[object, _Round] = {}  # by the kind of generator
        loaders.on_start = self._loader_started
        op_hooks.after(DRAWS, self._drawn)
        op_hooks.after(vocabulary.LAYERS, self._layer_ran)

    @property
    def is_following(self) -> bool:
        return bool(self._rounds)

    def install(self) -> None:
        guard = self._loop.guard

        def is_idle() -> bool:
            """A data set that seeds for each row is making that row."""
            return self._loaders.fetching or not self._evidence.time or torch.utils.data.get_worker_info() is not None

        seeders = [(torch, "manual_seed", "torch"), (torch.random, "manual_seed", "torch"), (random, "seed", "random")]
        for owner, name, kind in [*seeders, (np.random, "seed", "np.random"), (np.random, "default_rng", "own")]:
            seeding, seeded = functools.partial(self._seeding, kind), functools.partial(self._seeded, kind)
            guard.passing |= {seeding, seeded}
            guard.wrap(owner, name, seeding, seeded, unless=is_idle)

    def _seeding(self, kind: str, *_: object, **__: object) -> bool:
        """A line between the forward pass and its backward comes again before that round has seen a second one."""
        current = self._rounds.get(kind)
        if current and current.backwards == 1 and self._loop.tracing and torch.is_grad_enabled():
            current.line.record.draws |= _state(current.generator) != current.state and not current.disturbed
        return True

    def _seeded(self, kind: str, _: object, result: Any, error: BaseException | None) -> None:
        if error is None:
            self._begin(kind, generators.GLOBAL.get(kind, result))

    def _drawn(self, call: Call, *_: object) -> None:
        """A `torch.Generator` cannot be patched, so its seeding is only known by what is drawn from it."""
        generator = call.kwargs.get("generator")
        if not torch.is_grad_enabled() or self._loaders.fetching:
            return
        if generator is not None and generator is not torch.default_generator:
            if self._evidence.time and "drawn" not in self._rounds:
                self._begin("drawn", generator)
        elif call.spec.name == "randperm" and (current := self._rounds.get("torch")):
            current.shuffled = True

    def _begin(self, kind: str, generator: Any) -> None:
        evidence, where = self._evidence, sites.here()
        if (line := self._lines.get(key := (where.key, kind))) is None:
            if len(self._lines) >= MAX_LINES or (kind not in generators.GLOBAL and where.library):
                return
            record = Seeding(where.site(), kind in generators.GLOBAL, evidence.steps, seeds_here=kind != "drawn")
            line = self._lines[key] = _Line(record, evidence.steps)
            self._records.append(record)
        record = line.record
        if line.time != evidence.time:
            record.rounds += 1
            record.period, line.step, line.time = evidence.steps - line.step, evidence.steps, evidence.time
        self._rounds.pop(kind, None)
        if record.rounds <= ROUNDS:
            self._loop.guard.do_first()
            self._rounds[kind] = _Round(line, generator, None if kind == "drawn" else _state(generator))
            if kind != "drawn" and record.rounds <= WAKES_PER_LINE:
                self._loop.wake(sites.CallStack(where.stack))

    def _loader_started(self, shuffles: bool) -> None:
        """Any loader draws a seed for its workers."""
        if current := self._rounds.get("torch"):
            current.disturbed = True
            current.shuffled |= shuffles and torch.is_grad_enabled()

    def _layer_ran(self, _: Call, __: Any, op: Op | None) -> None:
        if op is not None and not torch.is_grad_enabled():
            for current in self._rounds.values():
                current.disturbed = True

    def after_backward(self, backward: Backward, inputs: object) -> None:
        for kind, current in list(self._rounds.items()):
            line, record, now = current.line, current.line.record, _state(current.generator)
            current.backwards += 1
            drew = now != current.state and not current.disturbed
            if current.backwards == 1:
                found = (now, backward.reached[0][1].record.id if backward.reached else None)
                record.repeats = record.repeats + 1 if found == line.last else 1
                if inputs is not None:
                    record.same_inputs = record.same_inputs + 1 if inputs == line.last_inputs else 1
                line.last, line.last_inputs = found, inputs
                drew = current.shuffled or (drew and backward.traced)
            record.draws |= drew
            current.state, current.disturbed = now, False
            if current.backwards == 2 or kind == "drawn":
                del self._rounds[kind]

    def forget(self) -> None:
        self._rounds.clear()
        for line in self._lines.values():
            line.last = line.last_inputs = None


def _state(generator: Any) -> object:
    """`torch.manual_seed` seeds the devices' generators too."""
    if generator is torch.default_generator and torch.cuda.is_initialized():
        return generators.state(generator), generators.state(torch.cuda.default_generators[torch.cuda.current_device()])
    return generators.state(generator)
