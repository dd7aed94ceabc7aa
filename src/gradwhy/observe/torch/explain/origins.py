"""A light trace: only which line made each autograd node."""

from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from gradwhy.observe import sites
from gradwhy.observe.common import vocabulary
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import ops, private


class Origin(NamedTuple):
    name: str
    where: Where
    constant: float | None  # the operand of a sum that has no graph; None if there is none, or it is 0
    tensors: int


class Origins:
    def __init__(self) -> None:
        self._by_sequence: dict[int, Origin] = {}
        self._next = private.next_sequence_number()
        self.under_dispatch_mode = False

    def of(self, node: Any) -> Origin | None:
        return self._by_sequence.get(private.sequence_number(node))

    def clear(self) -> None:
        self._by_sequence.clear()

    def before(self, spec: ops.Spec, args: tuple[Any, ...], _: dict[str, Any], __: FrameType | None) -> Any:
        self.under_dispatch_mode |= private.has_dispatch_mode()
        first = private.next_sequence_number()
        if 0 < first - self._next < 64:  # made by no op, as a custom Function's node is
            self._note(range(self._next, first), Origin("", sites.here(), None, 0))
        self._next = first
        operands = args[:2] if spec.name in vocabulary.SUMS else ()
        constant = next((size for value in operands if (size := _constant_size(value))), None)
        return spec.name, constant, sum(isinstance(value, Tensor) for value in operands)

    def after(self, call: Any, _: Any) -> None:
        name, constant, tensors = call
        last = private.next_sequence_number()
        if last > self._next:
            self._note(range(self._next, last), Origin(name, sites.here(), constant, tensors))
        self._next = last

    def _note(self, numbers: range, origin: Origin) -> None:
        self._by_sequence.update(dict.fromkeys(numbers, origin))


def _constant_size(value: object) -> float:
    if isinstance(value, Tensor):
        return abs(value.item()) if value.numel() == 1 and not (value.requires_grad or value.is_meta) else 0.0
    return abs(value) if isinstance(value, float) else 0.0
