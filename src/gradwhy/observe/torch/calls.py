"""One traced call of an op, and the collectors that want to hear of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.torch import ops
from gradwhy.observe.trace.dataflow import Op

MAX_OPERANDS = 4096


class Call(NamedTuple):
    spec: ops.Spec
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    sources: list[Op | None]  # the op that made each of them, if any weight had a part in it
    target: Tensor | None  # what it writes to
    first_node: int
    caller: FrameType | None

    def argument(self, index: int, name: str) -> Any:
        return argument(self.args, self.kwargs, index, name)


# It gets the call, what that returned, and the dataflow's op for the first result, if any weight had a part in it.
OpHook = Callable[[Call, Any, Op | None], object]


class OpHooks:
    def __init__(self) -> None:
        self.by_name: defaultdict[str, list[OpHook]] = defaultdict(list)

    def after(self, names: Iterable[str], hook: OpHook) -> None:
        """Each traced op of these names, which are those of `ops.Spec`."""
        for name in names:
            self.by_name[name].append(hook)


def operands_of(spec: ops.Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values an op uses."""
    tensors = [] if spec.name in ops.SHAPE_ONLY else tensors_in((*args, *kwargs.values()))
    return tensors[:1] if spec.name in ops.FIRST_ONLY else tensors[1:] if spec.name == "new_tensor" else tensors


def tensors_in(values: Any, depth: int = 3) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif depth > 1 and isinstance(value, (list, tuple)) and len(value) <= MAX_OPERANDS:
            found += tensors_in(value, depth - 1)
    return found
