"""When to sample gradients and values, and when to follow every op (the trace).

Budgets count steps and ops, never seconds, so that one script always gets one answer.
"""

import sys

from gradwhy.launch.options import Options

FIRST_SAMPLES = 2
DENSE_SAMPLES = 12  # a sample is due at every backward until then, unless there are many tensors
SAMPLE_GAP, GLANCE_GAP = 64, 52  # the second makes up for the routine traces that are then no samples
TRACE_GAP, SKIM_GAP = 360, 300  # a skim is cheap, and the trace that it asks for takes some steps
LONG_RUN = 2048  # backward passes, after which both gaps widen with the run's length
WIDEST = 4  # times
LONGEST_WINDOW = 24  # backward passes that a window waits for its updates
LONGEST_OPENING = 256
OPS_BETWEEN_BACKWARDS = 50_000
OPS_AFTER_WAKING = 10_000
HEAVY_TRACE = 2_000  # ops behind one loss, from which each trace is felt
MANY_TENSORS = 400  # from which each sample and each trace is felt
TENSORS_PER_PASS = 100  # of those, for each backward that goes by between two samples
HEAVY_OPS_PER_PASS = 50  # of those, for each backward that goes by between two routine traces
IDLE_RUNS, FEWEST_IDLE_RUNS = 64, 32  # of one layer without a graph, before the first backward
ELEMENTS_PER_OP = 5_000  # measuring this many costs about as much as tracing one op


def _widened(gap: int, time: int) -> int:
    return min(max(gap, gap * time // LONG_RUN), gap * WIDEST)


class Window:
    """A stretch that lasts for some backward passes and some updates, and gives up if the updates do not come."""

    def __init__(self) -> None:
        self._time = self._step = self._deadline = 0

    def extend(self, time: int, step: int, passes: int, updates: int) -> None:
        self._time = max(self._time, time + passes)
        self._step = max(self._step, step + updates)
        self._deadline = max(self._deadline, time + max(passes, LONGEST_WINDOW))

    def close(self) -> None:
        self._time = self._step = 0

    def covers(self, time: int, step: int) -> bool:
        return time < self._time or (step < self._step and time < self._deadline)


class Schedule:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._sample, self._trace, self._batches = Window(), Window(), Window()
        self._sample.extend(0, 0, FIRST_SAMPLES, 0)
        self._opening = True
        self._opening_ops = 0
        self.next_sample = self.next_trace = 0
        self._requests = 0
        self._asked = Window()
        for window in (self._trace, self._asked):
            window.extend(0, 0, 3, 2)
        self._graph = 0
        self._rest = 0  # backward passes between samples, on account of many tensors
        self.was_requested = False  # a trace, since the start
        self.thorough = True  # whether a trace follows backward too; the routine ones only look for inert terms

    @property
    def is_heavy(self) -> bool:
        return self._graph > HEAVY_TRACE or self._rest > 0

    def note_graph(self, time: int, ops: int, tensors: int) -> None:
        """Two passes of a large graph show what a third would, unless a symptom asks for more."""
        self._graph, self._rest = ops, tensors // TENSORS_PER_PASS if tensors > MANY_TENSORS else 0
        if self.is_heavy and time > 1 and not (self.was_requested or self._batches.covers(time, sys.maxsize)):
            self._opening = False
            self._trace.close()
            self._asked.close()

    def request_sample(self, time: int, step: int) -> None:
        if not self._sample.covers(time, step) and self._grant(time):
            self._sample.extend(time, step, 3, 2)

    def end_routine_trace(self, time: int, was_sampled: bool) -> None:
        self._trace.close()
        if was_sampled:  # some symptoms only show in two steps in a row
            self.next_sample = time

    def request_trace(self, time: int, step: int) -> None:
        if self._grant(time):
            self.was_requested = True
            self._trace.extend(time, step, 4, 3)
            self._asked.extend(time, step, 4, 3)

    def request_batches(self, time: int, step: int, passes: int) -> None:
        """A few forward passes in a row, for their predictions and targets. Backward need not be followed."""
        for window in (self._trace, self._batches):
            window.extend(time, step, passes, passes - 1)

    def is_routine(self, time: int, step: int) -> bool:
        return not (self.thorough or self._batches.covers(time, step))

    def _grant(self, time: int) -> bool:
        """A healthy GAN or mixture of experts keeps asking, so requests are rationed."""
        if self._requests >= 40 + time // 200:
            return False
        self._requests += 1
        return True

    def sample_is_due(self, time: int, step: int) -> bool:
        return time >= self.next_sample or self._sample.covers(time, step)

    def only_routine_is_due(self, time: int, step: int) -> bool:
        return time >= self.next_sample and not self._sample.covers(time, step)

    def quiet_passes(self, time: int, step: int) -> int:
        """How many backward passes, each with a step, can go by before there is anything to sample or to trace."""
        start = self._options.trace_from
        if self._opening or self._sample.covers(time, step) or self._trace.covers(time, step):
            return 0
        until_asked = start - 4 - step if start is not None and step < start + 20 else sys.maxsize
        return min(self.next_sample - time, self.next_trace - time - 1, until_asked)

    def samples(self, time: int, step: int) -> bool:
        if self.only_routine_is_due(time, step):
            self._sample.extend(time, step, 1, 1)
        if not self._sample.covers(time, step):
            return False
        self.put_off_sample(time, SAMPLE_GAP)
        return True

    def put_off_sample(self, time: int, widest: int) -> None:
        gap = max(time // 4 if time + 1 >= DENSE_SAMPLES else 0, min(self._rest, 2 * time))
        self.next_sample = time + 1 + min(gap, _widened(widest, time))

    def traces(self, time: int, step: int, ops: int, curious: bool) -> bool:
        """Whether to trace up to the next backward. `ops` were traced since the last; `curious` buys more of them."""
        if self._opening:
            self._opening_ops += ops if time > 1 else 0  # setting up is not a step's cost
            budget = self._options.opening_ops * (4 if curious else 1)
            self._opening = self._opening_ops < budget and time < LONGEST_OPENING
        start = self._options.trace_from
        asked = start is not None and start - 2 <= step < start + 20
        if time >= self.next_trace and not self._trace.covers(time, step):
            self._trace.extend(time, step, 2, 1)
        if not (self._opening or asked or self._trace.covers(time, step)):
            return False
        self.thorough = self._opening or asked or self._asked.covers(time, step)
        self.put_off_trace(time, TRACE_GAP)
        return True

    def put_off_trace(self, time: int, widest: int) -> None:
        gap = max(time * 2 // 3, self._graph // HEAVY_OPS_PER_PASS, 2 * self._rest)
        self.next_trace = time + 2 + min(gap, _widened(widest, time))
