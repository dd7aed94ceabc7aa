"""An optimizer may step copies of the weights, in higher precision or on the host, which other code then writes back.

No library has to be known for that. A tensor that an optimizer holds, that is in no model, that no backward reaches,
and that is handed a gradient, is the *master* of the weights whose values it has.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.registry import Home, Weight
from gradwhy.observe.torch import homes, measure
from gradwhy.observe.tracker import Pair

EARLY_STEPS = 3  # of an optimizer, in which its tensors are looked for among the weights


class Masters(LoopPart):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._masters: dict[Weight, Weight] = {}  # by the model's weight
        self._last_values: dict[Weight, bytes] = {}  # some of each one's own, at the last sample
        self._suspected = False

    def _candidates(self) -> list[Pair]:
        pairs = self._registry.weights.items()
        free = [(t, w) for t, w in pairs if w.held and not (w.record.model or w.home)]
        # The gradients of weights that are views of a buffer arrive in the buffer's.
        bases = {weight.record.shares_with for _, weight in pairs} if free else set()
        return [(t, w) for t, w in free if not w.record.reached or (w.record.id in bases and not w.record.reaches_loss)]

    def _unheld(self) -> list[Pair]:
        """Those of the models that backward reaches come first: a reference model may have the same values."""
        pairs = self._registry.weights.items()
        reached = {weight.record.model for _, weight in pairs if weight.record.reached}
        unheld = [(t, w) for t, w in pairs if t.requires_grad and t.is_leaf and not (w.held or w.stands_for)]
        return sorted(unheld, key=lambda pair: pair[1].record.model not in reached)

    def before_backward(self) -> None:
        """On a sample."""
        by_hand = not self._evidence.optimizers and self._evidence.backwards <= EARLY_STEPS
        self._suspected = by_hand or any(not weight.stepped_time for _, weight in self._candidates())
        for weight, master in list(self._masters.items()):
            tensor = self._registry.weights.at(weight.key)
            if tensor is None or not master.stands_for or self._optimizers.holds_itself(tensor):
                self._unlink(tensor, weight)
        linked = [(self._registry.weights.at(weight.key), weight) for weight in self._masters]
        if any(w.record.left_behind.samples == 0 or w.record.left_behind.count == 1 for _, w in linked):
            self._pair_again(linked)
        for tensor, weight in linked:
            self._check_written_back(tensor, weight)

    def to_hook(self) -> list[Pair]:
        """Until it is known what updates them, any weight's gradient may be taken away during backward."""
        return self._unheld() if self._suspected else []

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        state = self._optimizers.state_of(optimizer)
        if state.record.steps >= EARLY_STEPS:
            return
        self._optimizers.refresh(optimizer, state)
        if all(weight.record.model for weight in state.held):
            return
        candidates = self._candidates()
        if not any(tensor.is_leaf and tensor.grad is not None for tensor, _ in candidates):
            return
        unheld = self._unheld()
        for tensor, master in candidates if any(weight.record.reached for _, weight in unheld) else ():
            if originals := _take_originals(tensor, unheld):
                self._link(master, originals)
                self._registry.unlist(master)
        for tensor, weight in candidates:
            weight.functional |= tensor.grad is not None  # it is trained, whatever its `requires_grad` says
            if weight.listed:
                self._registry.publish(tensor, weight)
        self._optimizers.refresh_all(regroup=True)

    def _pair_again(self, linked: list[Pair]) -> None:
        """Weights that begin alike, as norms' do, are only told apart by what is written back."""
        masters = dict.fromkeys(self._masters.values())
        left = list(linked)
        found = {each: _take_originals(self._registry.weights.at(each.key), left, exactly=True) for each in masters}
        if not left and any(tuple(w for _, w, _ in found[master]) != master.stands_for for master in masters):
            for master, originals in found.items():
                self._link(master, originals)
            self._optimizers.refresh_all(regroup=True)

    def _link(self, master: Weight, originals: list[tuple[Tensor, Weight, int]]) -> None:
        master.stands_for = tuple(weight for _, weight, _ in originals)
        for tensor, weight, start in originals:
            self._masters[weight] = master
            weight.taken |= weight.record.shares_with == master.record.id
            values, gradient = (partial(self._part, master, start, tensor.shape, part) for part in (False, True))
            homes.settle(tensor, weight, Home(values, gradient, tuple(tensor.shape)))
            self._registry.publish(tensor, weight)

    def _part(self, master: Weight, start: int, shape: torch.Size, gradient: bool) -> Tensor | None:
        whole = self._registry.weights.at(master.key)
        whole = whole.grad if gradient and whole is not None else whole
        if whole is None or whole.shape == shape:
            return whole  # type: ignore[no-any-return]
        return Tensor.detach(whole).reshape(-1)[start : start + shape.numel()].view(shape)

    def _unlink(self, tensor: Tensor | None, weight: Weight) -> None:
        del self._masters[weight]
        self._last_values.pop(weight, None)
        if tensor is not None:
            homes.settle(tensor, weight, None)
            weight.taken = False

    def _check_written_back(self, tensor: Tensor, weight: Weight) -> None:
        """In half precision a weight may keep its value for many steps, but only while its master rounds to it."""
        own, master = Tensor.detach(tensor), measure.plain(tensor)
        if master is None or master.shape != own.shape:
            return
        now, due = self._readings.ask("elements", [_sample(own), _sample(master.to(own.dtype))])
        rounding = 2 * torch.finfo(own.dtype).eps  # it may be stochastic

        def judge() -> None:
            last, self._last_values[weight] = self._last_values.get(weight), now.value.tobytes()
            rounds_to_it = np.allclose(now.value, due.value, rtol=rounding, atol=0, equal_nan=True)
            behind = last == self._last_values[weight] and not rounds_to_it
            weight.record.left_behind.note(behind, self._evidence.time, self._evidence.steps)

        self._readings.then(judge)


def _sample(values: Tensor) -> Tensor:
    return measure.spread(values.contiguous()).to(torch.promote_types(values.dtype, torch.float32))


def _take_originals(master: Tensor, unheld: list[Pair], exactly: bool = False) -> list[tuple[Tensor, Weight, int]]:
    """The weights whose values fill the master end to end, and where each starts. They are taken off the list."""
    values = measure.plain(master)
    if values is None:
        return []
    found: list[tuple[Tensor, Weight, int]] = []
    start, left = 0, list(unheld)
    while start < values.numel():
        index = next((index for index, pair in enumerate(left) if _lies_at(values, start, pair[0], exactly)), None)
        if index is None:
            return []
        found.append((*left.pop(index), start))
        start += found[-1][0].numel()
    unheld[:] = left
    return found


def _lies_at(values: Tensor, start: int, tensor: Tensor, exactly: bool) -> bool:
    own = measure.plain(Tensor.detach(tensor))  # its own values, not its master's
    if own is None or not (own.shape == values.shape or (values.dim() == 1 and start + own.numel() <= len(values))):
        return False
    part = values if own.shape == values.shape else values[start : start + own.numel()].view(own.shape)
    ours, theirs = measure.spread(own.contiguous()), measure.spread(part.contiguous()).to(own)
    return torch.allclose(ours, theirs, rtol=0 if exactly else torch.finfo(own.dtype).eps, atol=0)  # it may round up
