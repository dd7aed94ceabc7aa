"""The ops of one forward pass, kept so that they can be run again on other inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import nodes, ops
from gradwhy.observe.torch.trials.taps import found_in, is_dense, mapped

MAX_OPS = 20_000
MAX_COPIED = 20_000_000  # elements; a larger tensor is a data set, which no forward pass writes to


class UnrepeatableError(Exception):
    """Its text completes "the forward pass cannot be run again, as"."""


@dataclass(frozen=True)
class Slot:
    number: int


class Entry(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: Any  # with slots for tensors
    results: list[int]
    where: CallStack
    autocast: tuple[str, torch.dtype] | None

    @property
    def operands(self) -> list[int]:
        return [slot.number for slot in found_in(self.arguments, Slot)]


class Tape:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.outside: dict[int, Tensor] = {}  # the values of the slots that no op on it made
        self.from_input: set[int] = set()
        self.leaves_torch = False  # a value that comes from the input does
        self.failure = ""
        self._slots = WeakIdKeyDictionary()
        self._count = 0
        self._random = _random_states()

    def _new_slot(self, tensor: Tensor) -> int:
        self._count += 1
        self._slots[tensor] = self._count
        return self._count

    def _add_outside(self, tensor: Tensor) -> int:
        number = self._new_slot(tensor)
        is_kept = isinstance(tensor, nn.Parameter) or tensor.requires_grad or tensor.numel() > MAX_COPIED
        self.outside[number] = tensor if is_kept else tensor.clone()
        if nodes.node_of(tensor) is not None:
            self.leaves_torch = True  # code that shows no ops has made it, perhaps from the input
        return number

    def add_input(self, tensor: Tensor) -> int | None:
        """None if it is only worked out from an earlier one."""
        if self._slots.get(tensor) in self.from_input:
            return None
        self.from_input.add(number := self._add_outside(tensor))
        return number

    def before(self, arguments: Any) -> Any:
        """Before the op, which may write to them."""
        return mapped(
            arguments, lambda tensor: Slot(self._slots.get(tensor) or self._cast(tensor) or self._add_outside(tensor))
        )

    def _cast(self, tensor: Tensor) -> int | None:
        """`as_subclass`, which fastai calls on every prediction, shows no op."""
        if nodes.node_of(tensor) is None or not is_dense(tensor):
            return None
        same = (number for known, number in self._slots.items() if is_dense(known) and _is_alias(known, tensor))
        return max(same, default=None)

    def add(self, name: str, function: Callable[..., Any], arguments: Any, results: list[Tensor]) -> None:
        entry = Entry(name, function, arguments, [], sites.here(), _autocast())
        is_from_input = not self.from_input.isdisjoint(entry.operands)
        self.leaves_torch |= is_from_input and name in ops.EXITS
        if len(self.entries) >= MAX_OPS:
            self.failure = f"it has more than {MAX_OPS:,} ops"
        elif results:
            entry.results.extend(self._slots.get(tensor) or self._new_slot(tensor) for tensor in results)
            self.from_input.update(entry.results if is_from_input else ())
            self.entries.append(entry)

    def mark(self, tensor: Tensor) -> int:
        """Returns the index of an entry whose result is what the tensor holds now."""
        self.add("", Tensor.clone, self.before(((tensor,), {})), [torch.empty(0)])
        return len(self.entries) - 1

    def play(
        self, values: dict[int, Tensor], length: int, call: Callable[[int, Any, Any], Any]
    ) -> Iterator[tuple[int, list[Tensor]]]:
        """`values` replace some inputs, and `call` runs each op. The caller may replace the results in their list."""
        if self.failure:
            raise UnrepeatableError(self.failure)
        _set_random_states(self._random)
        last_use = {number: index for index, entry in enumerate(self.entries) for number in entry.operands}
        values = {number: tensor.clone() for number, tensor in values.items()}
        for index, entry in enumerate(self.entries[:length]):
            for number in set(entry.operands) - values.keys():
                tensor = self.outside[number]
                is_shared = isinstance(tensor, nn.Parameter) or tensor.numel() > MAX_COPIED
                values[number] = tensor if is_shared else tensor.detach().clone()
            args, kwargs = mapped(entry.arguments, lambda slot: values[slot.number], Slot)
            device, dtype = entry.autocast or ("cpu", None)
            with torch.no_grad(), torch.autocast(device, dtype, enabled=dtype is not None):
                results = found_in(call(index, args, kwargs)) or found_in(args)[:1]
            yield index, results
            values.update(zip(entry.results, results, strict=True))
            for number in (number for number in {*entry.operands, *entry.results} if last_use.get(number, 0) <= index):
                del values[number]


def _is_alias(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.stride() == other.stride() and one.data_ptr() == other.data_ptr()


def _autocast() -> tuple[str, torch.dtype] | None:
    accelerator = torch.accelerator.current_accelerator()
    devices = (device for device in (accelerator and accelerator.type, "cpu") if device)
    return next(((each, torch.get_autocast_dtype(each)) for each in devices if torch.is_autocast_enabled(each)), None)


def _random_states() -> list[tuple[Any, Tensor]]:
    in_use = [torch.cuda] * torch.cuda.is_initialized() + [torch.mps] * torch.backends.mps.is_available()
    return [(module, module.get_rng_state()) for module in (torch, *in_use)]


def _set_random_states(states: list[tuple[Any, Tensor]]) -> None:
    for module, state in states:
        module.set_rng_state(state)
