"""Passes without gradients in which dropout or BatchNorm acts as in training, and what becomes of their output.

Many are meant. So the first few of each line are traced, to see whether they are scored against targets.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from gradwhy.evidence.modes import Layer, NoisyPass
from gradwhy.observe.collector import Backward
from gradwhy.observe.loop import WAKES_PER_LINE, Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.torch import measure, private, running
from gradwhy.observe.torch.calls import Call, OpHooks
from gradwhy.observe.torch.collectors.objectives import LOSS_FUNCTIONS
from gradwhy.observe.trace.dataflow import Op, ancestry
from gradwhy.observe.trace.vocabulary import DISTANCES, names
from gradwhy.observe.walk import reachable

MAX_LINES = 16
OPS_PER_ROUND = 256  # that are looked at
OPS_PER_LATE_ROUND = 4
COMPARISONS = names("eq ne")
DROPOUTS = names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
SPREADS = names("std var std_mean var_mean quantile")
EXITS = names("numpy tolist")
DECISIONS = names("argmax max gt ge round")


@dataclass
class _Line:
    record: NoisyPass
    weights: list[Weight]  # not a mask, for each trace gives them other bits
    time: int = -1  # of its last round
    first_targets: object = None  # of the last round that was scored
    scores: Counter[object] = field(default_factory=Counter)  # in this round, by line
    inputs: set[object] = field(default_factory=set)  # of its dropouts, in this round


class NoisyPasses:
    def __init__(self, loop: Loop, op_hooks: OpHooks, records: list[NoisyPass]) -> None:
        self._loop, self._evidence = loop, loop.evidence
        self._records = records
        self._lines: dict[object, _Line] = {}
        self._current: _Line | None = None
        self._scored: list[tuple[_Line, Op]] = []
        self._decided: Op | None = None  # predictions that have just left torch
        self._training_sizes: set[int] = set()
        self._train_time = -1  # of the last call of `train()`
        self._ops = self._ops_time = 0
        self.done_at = 0  # no more ops are wanted at this time
        op_hooks.after(LOSS_FUNCTIONS | COMPARISONS, self._compared)
        op_hooks.after(DISTANCES - LOSS_FUNCTIONS, self._measured)
        op_hooks.after(EXITS, self._left)
        op_hooks.after(DROPOUTS, self._dropped)
        op_hooks.after(SPREADS, self._spread)

    def switched(self, training: bool) -> None:
        """A pass that follows a `train()` at once is meant to be in that mode."""
        self._train_time = self._evidence.time if training else -1
        self._current, self._ops, self.done_at = None, 0, 0

    def ran(self, layer: Layer, in_traced_op: bool) -> None:
        time = self._evidence.time
        self._ops, self._ops_time = self._ops + 1 if self._ops_time == time else 1, time
        if time in (0, self._train_time) or private.in_custom_function() or private.in_autograd_engine():
            self.done_at = time if time in (0, self._train_time) or self._ops > OPS_PER_LATE_ROUND else 0
            return
        modules, caller = running.running()
        line = self._current = self._line(modules, caller) if modules and caller.stack else None
        if line is not None and not self._note_op(line.record, layer, modules):
            line = self._current = None
        if line is not None and line.time != time:
            line.time, line.scores, line.inputs = time, Counter(), set()
            line.record.rounds += 1
            if not in_traced_op and line.record.rounds <= WAKES_PER_LINE:
                self._loop.guard.do_first()
                self._loop.wake(caller)
        if self._ops >= (OPS_PER_ROUND if self._loop.tracing else OPS_PER_LATE_ROUND):
            self.done_at = time

    def _line(self, modules: list[nn.Module], caller: sites.CallStack) -> _Line | None:
        """None for a model that does not train, such as a teacher."""
        key = (caller.key, id(modules[-1]))
        if key not in self._lines and len(self._lines) < MAX_LINES:
            owners = (running.weights_of(module, self._loop.registry) for module in modules[1:] or modules)
            if not any(map(running.was_updated, next(filter(None, owners), []))):
                return None
            weights = running.weights_of(modules[-1], self._loop.registry)
            record = NoisyPass(caller.site(), [weights[0].record.id, weights[-1].record.id], self._evidence.steps)
            self._lines[key] = _Line(record, weights)
            self._records.append(record)
        return self._lines.get(key)

    def _note_op(self, record: NoisyPass, layer: Layer, modules: list[nn.Module]) -> bool:
        """False for a layer that was singled out to stay in train mode."""
        if not modules[-1].training and record.ignores_mode is None:
            if modules[0].training and id(modules[0]) in running.layers_of(modules[-1]):
                return False
            record.ignores_mode, record.is_unregistered = sites.here().site(), modules[0].training
        if layer not in record.layers:
            record.layers = sorted([*record.layers, layer], key=str.lower, reverse=True)
        return True

    # What the trace shows of the pass

    def _line_of(self, op: Op | None) -> _Line | None:
        line = self._current
        if line is None or op is None or op.graph or not line.time == op.time == self._evidence.time:
            return None
        bits = map(self._loop.lineage.bit, line.weights)
        return line if op.layered and any(op.reads & bit for bit in bits) else None

    def _compared(self, call: Call, _: Any, op: Op | None) -> None:
        sides = list(zip(call.tensors[:2], call.sources, strict=False))
        targets = [tensor for tensor, source in sides if source is None]
        if op is not None and len(sides) == 2 and len(targets) == 1:
            self._score(op, next(source for _, source in sides if source), targets[0].numel(), targets[0])

    def _measured(self, call: Call, _: Any, op: Op | None) -> None:
        difference = call.sources[0] if call.sources else None
        if op is not None and difference is not None and difference.name == "sub" and difference.weighted:
            self._score(op, difference, difference.numel, None)

    def _left(self, call: Call, *_: object) -> None:
        """Predicted classes leave torch, and as many labels after them: another library will score them."""
        source, tensor = call.sources[0], call.tensors[0]
        if self._current is None or tensor.numel() < 2:
            return
        if source is not None:
            self._decided = source if self._line_of(source) and _is_decision(source) else None
        elif (decided := self._decided) is not None and decided.numel == tensor.numel():
            self._decided = None
            self._score(decided, decided, tensor.numel(), tensor)

    def _score(self, op: Op, output: Op, size: int, targets: Tensor | None) -> None:
        if op.graph and len(self._training_sizes) < MAX_LINES:
            self._training_sizes.add(size)
        if (line := self._line_of(output)) is None or op.where is None:
            return
        record = line.record
        if not line.scores:
            self._scored.append((line, output))
            record.scored_at = record.scored_at or op.site()
            record.other_size |= bool(self._training_sizes) and size not in self._training_sizes
            mark = None if targets is None else measure.digest(targets)
            record.same_targets |= mark is not None and mark == line.first_targets
            line.first_targets = mark
        line.scores[op.where.path] += 1
        record.batches = max(record.batches, line.scores[op.where.path])

    def _dropped(self, call: Call, _: Any, op: Op | None) -> None:
        line = self._current
        if line is not None and line.time == self._evidence.time and len(line.inputs) < OPS_PER_ROUND and op:
            if not op.graph and call.sources[0] is not None and (total := call.sources[0].total):
                mark = (sites.here().key, total)
                line.record.averaged |= mark in line.inputs
                line.inputs.add(mark)

    def _spread(self, call: Call, _: Any, op: Op | None) -> None:
        """Over the first axis, and outside the model."""
        if (line := self._line_of(op)) and call.argument(1, "dim") == 0 and not measure.in_forward():
            line.record.averaged = True

    def after_backward(self, backward: Backward) -> None:
        scored, self._scored, self._current, self._decided = self._scored, [], None, None
        if scored and backward.loss is not None:
            time = self._evidence.time
            # A batch that comes from numpy is not made of the last number that was logged.
            behind = reachable([backward.loss], lambda op: (p for p in op.parents if p.numel > 1 or not op.guessed))
            used = {op.serial for op in backward.ops if op.layered and not op.graph}
            used &= {op.serial for op in behind}
            for line, output in scored:
                line.record.feeds_training |= any(op.serial in used for op in ancestry([output], time))


def _is_decision(op: Op) -> bool:
    return op.name in DECISIONS or (len(op.parents) == 1 and not op.weighted and _is_decision(op.parents[0]))
