"""A skim takes the place of a routine trace that would only show the same ops again, at a fraction of the cost.

It follows the last round of the loop before the trace is due, and notes no more than its route. If that is not one that
has often been traced, or if any values could tell something, the trace is made as planned.
"""

import math
from collections import Counter

from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.schedule import SKIM_GAP
from gradwhy.observe.torch.mode import TraceMode
from gradwhy.observe.torch.route import Route

OFTEN = 8  # traces, which is as many as any rule wants of one thing
MAX_ROUTES = 256
DISTRUST = 4  # after an unknown route, there is no skim until the run is this many times as long


class Skims(LoopPart, Collector):
    def __init__(self, loop: Loop, mode: TraceMode) -> None:
        super().__init__(loop)
        self._mode = mode
        self._traces: Counter[int] = Counter()  # by the route's mark
        self._longest = 0  # of those routes
        self._traced_at = self._trusted_from = 0
        self._is_promising = False  # nothing stood in the way at the last trace
        self._known = 0  # routes in a row, of this skim
        self.is_on = False  # since the last backward

    @property
    def begin(self) -> float:
        """The time of the backward after which the next one begins. A run is traced each time that it has doubled."""
        due, glances = self._loop.schedule.next_trace, self._loop.glances
        may_suffice = self._is_promising and glances.sufficed and self._trusted_from <= due < 2 * self._traced_at
        return due - glances.round if may_suffice else math.inf

    def before_backward(self, backward: Backward) -> None:
        route = self._mode.route
        if backward.traced and route is not None and not self.is_on:
            if len(self._traces) >= MAX_ROUTES:
                self._traces.clear()
            self._traces[route.mark] += 1
            self._longest, self._traced_at = max(self._longest, route.length), self._evidence.time
            self._is_promising = self._traces[route.mark] >= OFTEN and not self._are_traces_needed()
        self.end_route(self._evidence.time)

    def after_backward(self, backward: Backward) -> None:
        self.begin_route()

    def begin_route(self) -> None:
        time = self._evidence.time
        self._mode.route = Route() if time > 1 else None  # a large model is only traced twice
        self.is_on = self.begin <= time < self._loop.schedule.next_trace and not self._loop.tracing
        self._known = self._known if self.is_on else 0
        self.go_on()

    def end_route(self, time: int) -> None:
        """Before the backward of this time. The trace that is due after it is put off, if it would show nothing."""
        route, self._mode.route = self._mode.route, None
        if self.is_on and route is not None:
            self.is_on, self._known = False, self._known + 1 if self._traces[route.mark] >= OFTEN else 0
            self.pause()
            if time >= self._loop.schedule.next_trace:
                self._conclude(time)

    def _conclude(self, time: int) -> None:
        schedule, known, self._known = self._loop.schedule, self._known, 0
        if known < self._loop.glances.round:
            # What was seen may only come every few steps, and the one step of a routine trace would miss it.
            schedule.request_trace(time, self._evidence.steps)
            self._trusted_from = DISTRUST * time
        elif not self._are_traces_needed():
            schedule.put_off_trace(time - known, SKIM_GAP)

    def pause(self) -> None:
        self._mode.skim_length = 0
        self._loop.place_mode()

    def go_on(self, at_once: bool = True) -> None:
        """Inside an op, it must be left to the loop to put the mode back."""
        if self.is_on:
            self._mode.skim_length = self._longest + 1
            if at_once:
                self._loop.place_mode()

    def _are_traces_needed(self) -> bool:
        return any(collector.needs_traces() for collector in self._loop.collectors)

    def release(self) -> None:
        self.is_on, self._mode.route, self._mode.skim_length = False, None, 0
