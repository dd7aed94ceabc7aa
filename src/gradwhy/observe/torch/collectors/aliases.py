"""Tensors and arrays that share a parameter's memory, and the signs that one was mistaken for a copy."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from gradwhy.evidence import AliasUse
from gradwhy.observe.collector import Backward
from gradwhy.observe.collectors.aliases import MAX_ALIASES, PILE, AliasCollector
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import bytecode, lookup, names, sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import measure, nodes
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.weak import WeakIdMap


class _Share(NamedTuple):
    weight: Weight
    where: CallStack
    age: int
    address: int


class Aliases(AliasCollector):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.shares: WeakIdMap[_Share] = WeakIdMap(of_contents=True)
        self._working_lines: set[tuple[int, int]] = set()  # their aliases are written through, so are meant to be live
        self._shallow: WeakIdMap[list[_Share]] = WeakIdMap()
        self._arrays_checked: set[Hashable] = set()
        self._seen_twice: set[tuple[int, int]] = set()
        self._training_thread: int | None = None

    def before_backward(self, backward: Backward) -> None:
        self._training_thread = backward.thread
        super().before_backward(backward)

    def _in_other_thread(self) -> bool:
        """Steps go by there in the middle of any line, so an alias's age says nothing about what was meant."""
        return self._training_thread not in (None, threading.get_ident())

    def _age(self, weight: Weight) -> int:
        return weight.updates + (0 if weight.held else self._evidence.steps)

    def _is_old(self, share: _Share) -> bool:
        return self._age(share.weight) > share.age and bool(share.weight.record.moved)

    def taken(self, tensor: Tensor, alias: Any, where: CallStack) -> None:
        weight = None if self._in_other_thread() else self._registry.weights.get(tensor)
        if weight is not None and where.library is None and where.stack and len(self.shares) < MAX_ALIASES:
            self.shares[alias] = _Share(weight, where, self._age(weight), measure.address(tensor))

    def derive(self, source: Tensor, result: Any) -> None:
        """A view of a parameter, or of an alias, is an alias."""
        share = self.shares.get(source)
        if share is None and self._registry.weights.get(source) is None:
            return
        is_array = isinstance(result, np.ndarray)
        if result.base is None if is_array else measure.address(result) != measure.address(source):
            return
        if share is not None:
            if is_array:
                self._meets_in_numpy(share)
            self.shares[result] = share
        elif not _has_graph(result) or (result.numel() == source.numel() and result.is_contiguous()):
            self.taken(source, result, sites.here())

    def _meets_in_numpy(self, new: _Share) -> None:
        """What numpy does cannot be seen. An old array that the next lines read again is as good as compared."""
        if new.where.path in self._arrays_checked or not new.weight.record.moved:
            return
        for alias, old in self.shares.items():
            if isinstance(alias, np.ndarray) and old.weight is new.weight and self._is_old(old):
                self._arrays_checked.add(new.where.path)
                if old.where.key not in self._working_lines and bytecode.read_again(alias, old.where, new.where):
                    self._report(old, "compared")

    def copied(self, module: nn.Module, parameters: list[Tensor]) -> None:
        """`copy.copy` of a module shares its parameters."""
        where = sites.here()
        if where.library is None:
            weights = [self._registry.add(tensor) for tensor in parameters]
            self._shallow[module] = [_Share(weight, where, self._age(weight), 0) for weight in weights]

    def given(self, tensor: Tensor, value: Any) -> None:
        """`old.data = new.data` and `nn.Parameter(new.data)` make one parameter an alias of another."""
        weight, other = self._registry.add(tensor), self._standing(value)[0]
        if other is not weight:
            weight.record.shares_with = weight.record.shared_at = None
            if other is not None and (where := sites.here()).library is None:
                weight.record.shares_with, weight.record.shared_at = other.record.id, where.site()

    def owner(self, tensor: Tensor) -> Weight | None:
        share = self.shares.get(tensor)
        return share.weight if share else None

    def written_through(self, tensor: Tensor) -> Weight | None:
        share = self.shares.get(tensor)
        if share is None:
            return None
        self._working_lines.add(share.where.key)
        return share.weight

    def is_working_line(self, key: tuple[int, int]) -> bool:
        return key in self._working_lines

    def _standing(self, tensor: Tensor) -> tuple[Weight | None, _Share | None]:
        share = self.shares.get(tensor)
        return (share.weight, share) if share else (self._registry.weights.get(tensor), None)

    def meet(self, op: str, first: Tensor, second: Tensor, writes: bool) -> None:
        """An op has these as its first two operands."""
        if not (op in vocabulary.BLENDS if writes else op in vocabulary.COMPARISONS):
            return
        (one, first_share), (other, second_share) = self._standing(first), self._standing(second)
        if one is None or one is not other or first.data_ptr() != second.data_ptr() or first.shape != second.shape:
            return
        if first.stride() != second.stride():
            return  # `w - w.T`
        old = [share for share in (first_share, second_share) if share and self._is_old(share)]
        if old:
            use: AliasUse = "compared" if not writes else "loaded" if old[0] is second_share else "averaged"
            self._report(min(old, key=lambda share: share.age), use)
        elif not writes and one.record.moved and first is second and (key := sites.here().key) not in self._seen_twice:
            self._seen_twice.add(key)
            self._meets_itself(one, first, op)

    def _meets_itself(self, weight: Weight, tensor: Tensor, op: str) -> None:
        """`old = list(model.parameters())` makes no new tensor, so only the comparison shows it."""
        holder = names.holder_of(tensor)
        if holder is not None or op not in ("equal", "eq", "allclose"):  # which may only ask whether weights are tied
            site = (lookup.filling_site(holder) if holder else None) or sites.here().site()
            self._note(site, "compared", weight)

    def handed_over(self, value: object, use: AliasUse, depth: int = 3) -> None:
        """Something is being saved to a file, or loaded into a model."""
        if use == "loaded" and self._in_other_thread():
            return  # an actor, which wants the latest weights
        if isinstance(value, Tensor):
            share = self.shares.get(value)
            if share and self._is_old(share) and share.where.key not in self._working_lines and self._shares(share):
                self._report(share, use)
        elif depth and self.shares and isinstance(value, Mapping | list | tuple):
            for _, item in names.items("", value):
                self.handed_over(item, use, depth - 1)

    def _shares(self, share: _Share) -> bool:
        """`p.data = new` leaves an alias behind as a true copy."""
        tensor = self._registry.weights.at(share.weight.key)
        return tensor is not None and measure.address(tensor) == share.address

    def needs_samples(self) -> bool:
        lines = {share.where.key for _, share in self.shares.items()}
        return bool(self._shallow or lines - self._working_lines)

    def count_piles(self) -> bool:
        piles: dict[tuple[Weight, tuple[int, int], int], dict[int, _Share]] = {}
        for alias, share in self.shares.items():
            if share.where.key not in self._working_lines and not _has_graph(alias):
                piles.setdefault((share.weight, share.where.key, share.address), {})[share.age] = share
        for _, shares in self._shallow.items():
            for share in filter(self._is_old, shares):
                self._report(share, "shallow")
        for pile in piles.values():
            if len(pile) >= PILE and self._is_old(pile[min(pile)]):
                self._report(pile[min(pile)], "piled")
        return any(self._is_old(share) for pile in piles.values() for share in pile.values())

    def _report(self, share: _Share, use: AliasUse) -> None:
        self._note(share.where.site(), use, share.weight)


def _has_graph(alias: object) -> bool:
    return isinstance(alias, Tensor) and nodes.node_of(alias) is not None
