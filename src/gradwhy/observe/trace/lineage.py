"""Builds the dataflow of the traced ops, and follows values that leave the graph, or the framework altogether."""

import math
from collections.abc import Iterator
from typing import Any

from gradwhy.evidence import Evidence
from gradwhy.observe.measure import Tensor
from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace.dataflow import Gap, Op, bits
from gradwhy.observe.weak import WeakIdMap

MAX_EXITS = 2000
MAX_LOSSES = 32
PLAIN = Op("data", None, (), 0)  # seen being made, and nothing to do with any weight


class Lineage:
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._evidence = evidence
        self._registry = registry
        self.values: WeakIdMap[Op] = WeakIdMap(of_contents=True)
        self.clear()

    def clear(self) -> None:
        self.values.clear()
        self._weights: list[Weight] = []
        self._bits: dict[Weight, int] = {}
        self._leaves: dict[Weight, Op] = {}
        self._exits: list[Op] = []
        self._scalars: dict[tuple[int, int], float] = {}
        self.recent: list[Op] = []  # ops with a graph, since the last backward
        self.losses: list[Op] = []  # that no backward has started from

    def next_backward(self, joined: int) -> None:
        self.recent = []
        self.losses = [op for op in self.losses if op.joined & ~joined]
        self._exits = [op for op in self._exits if op.numel > 1 and op.time >= self._evidence.time - 1]

    def bit(self, weight: Weight) -> int:
        if weight not in self._bits:
            self._bits[weight] = 1 << len(self._weights)
            self._weights.append(weight)
        return self._bits[weight]

    def weights_in(self, mask: int) -> Iterator[Weight]:
        return (self._weights[index] for index in bits(mask))

    def new(self, name: str, where: CallStack | None, parents: Any) -> Op:
        return Op(name, where, parents, self._evidence.time)

    @property
    def has_exits(self) -> bool:
        return bool(self._exits)

    def note_made(self, op: Op, could_be_loss: bool = False) -> None:
        if op.joined:
            self.recent.append(op)
            if (op.numel == 1 or could_be_loss) and op.layered:
                self.losses.append(op)
                del self.losses[:-MAX_LOSSES]

    def new_leaf(self, tensor: Tensor) -> Weight:
        past = self.values.get(tensor)
        if past is not None and past.update_of is not None and not past.update_of.held:
            self._registry.succeed(past.update_of, tensor)
            past.update_of.note_update(past.update_of.record.copy_updated_at)
            self.values.pop(tensor)
            self._leaves.pop(past.update_of, None)
            return past.update_of
        weight = self._registry.add(tensor)
        weight.rewrapped = past is not None and bool(past.reads) and not past.guessed
        return weight

    def leaf(self, tensor: Tensor, weight: Weight) -> Op:
        self._registry.wake(weight)
        op = self._leaves.get(weight)
        if op is None or bool(op.joined) != tensor.requires_grad:
            past = self.values.get(tensor)
            op = self._set_leaf(tensor, weight, weight.where, [past] if past and past.reads else [])
            op.rewrap = bool(op.parents)
        return op

    def _set_leaf(self, tensor: Tensor | None, weight: Weight, where: CallStack, parents: list[Op]) -> Op:
        previous = self._leaves.get(weight)
        op = self._leaves[weight] = self.new("parameter", where, parents)
        op.cut(Gap("cut", "copy"))
        bit = self.bit(weight)
        op.weight, op.reads, op.raw, op.gradient_of = weight, op.reads | bit, bit, 0
        op.layered = op.blind = False
        if tensor is not None:
            op.joined = bit if tensor.requires_grad else 0
            op.numel = self._registry.measure.count(tensor) or 1
        elif previous is not None:
            op.joined, op.numel = previous.joined, previous.numel
        return op

    def overwrite(self, weight: Weight, sources: list[Op], where: CallStack) -> None:
        """A value computed from other weights is copied into this one, as a hypernetwork might try."""
        others = [op for op in sources if op.layered and op.reads & ~self.bit(weight)]
        if others and weight in self._leaves:
            self._set_leaf(None, weight, where, others)

    def guess(self, total: float | None, numel: int, *, arrays: bool) -> Op | None:
        """Where a value of unknown origin left: an exit with the same value, or failing that any of them."""
        exits = [op for op in self._exits if op.numel > 1] if arrays and numel > 1 else self._exits
        exits = exits or (self._exits if numel <= len(self._exits) else [])  # `torch.Tensor([a, b])`
        if not exits:
            return None
        telling = total is not None and math.isfinite(total) and total != round(total, 2)  # 0 and 1 match by chance
        same = [op for op in exits if telling and op.numel == numel and op.total == total]
        op = self.new("tensor", sites.here(), same[-1:] or exits)
        op.guessed, op.rewrap, op.numel, op.total, op.blind = not same, True, numel, total, False
        op.gradient_of = op.gradient_of if same else 0
        return op

    def is_fresh(self, value: Any) -> bool:
        """A literal or a setting is the same object every time; a computed number is not."""
        where = sites.here()
        if self._scalars.get(where.key) is value:
            return False
        self._scalars[where.key] = value
        return not (where.stack and any(value is constant for constant in where.stack[0][0].co_consts))

    def exit(self, name: str, source: Op, numel: int, total: float | None) -> None:
        logged = source.numel == 1 and source.time < self._evidence.time
        if source.reads and not logged and len(self._exits) < MAX_EXITS:
            op = self.new(name, sites.here(), [source])
            op.cut(Gap("cut", name))
            op.numel, op.total = numel, total
            self._exits.append(op)
