"""A light trace: only which line made each autograd node."""

from typing import Any, NamedTuple

from torch import Tensor

from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import nodes, ops, private
from gradwhy.observe.torch.calls import tensors_in
from gradwhy.observe.trace import vocabulary


class Origin(NamedTuple):
    name: str
    where: CallStack
    constant: float | None  # the operand of a sum that has no graph; None if there is none, or it is 0
    tensors: int


class Origins:
    def __init__(self) -> None:
        self._by_node: dict[int, Origin] = {}
        self._next = private.next_sequence_number()
        self.under_dispatch_mode = False

    def of(self, node: nodes.Node) -> Origin | None:
        return self._by_node.get(nodes.number(node))

    def clear(self) -> None:
        self._by_node.clear()

    def before(self, spec: ops.Spec, args: tuple[Any, ...], _: object, operands: list[Tensor], __: object) -> Any:
        self.under_dispatch_mode |= bool(private.has_dispatch_mode())
        for node in map(nodes.node_of, operands):
            if nodes.is_custom(node) and private.sequence_number(node) >= self._next:  # no op makes its node
                self._by_node.setdefault(nodes.number(node), Origin("", sites.here(), None, 0))
        summands = args[:2] if spec.name in vocabulary.SUMS else ()
        constant = next((size for value in summands if (size := _constant_size(value))), None)
        tensors = sum(isinstance(value, Tensor) for value in summands)
        return spec.name, constant, tensors, nodes.next_number(), args[:1] if spec.writes else ()

    def after(self, call: Any, result: Any) -> None:
        name, constant, tensors, first, written = call
        made = [number for output in tensors_in((result, *written)) for number in nodes.numbers_since(output, first)]
        if made:
            self._by_node.update(dict.fromkeys(made, Origin(name, sites.here(), constant, tensors)))


def _constant_size(value: object) -> float:
    if isinstance(value, Tensor):
        return abs(value.item()) if value.numel() == 1 and not (value.requires_grad or value.is_meta) else 0.0
    return abs(value) if isinstance(value, float) else 0.0
