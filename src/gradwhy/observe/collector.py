"""What the loop tells its collectors. Each collector writes one topic of the evidence, and nothing else."""

import sys
import threading
from dataclasses import dataclass, field
from types import FrameType

from gradwhy.observe.measure import Tensor
from gradwhy.observe.optimizers import OptimizerState
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.gradient_flow import GradientFlow
from gradwhy.observe.tracker import Pair


@dataclass
class Backward:
    roots: list[Tensor]
    inputs: list[Tensor] | None
    returns: bool  # `autograd.grad`, which leaves `.grad` alone
    counted: bool  # not so if it only asks for an input's gradient, as part of a forward pass
    where: CallStack
    passes: int = 1  # that are observed as this one
    keeps_graph: bool = False
    thread: int = field(default_factory=threading.get_ident)
    traced: bool = False  # the ops before it were
    sources: list[Op] = field(default_factory=list)  # the traced ops that made its roots
    loss: Op | None = None  # their sum
    ops: list[Op] = field(default_factory=list)  # that and all that it came from, latest first
    flow: GradientFlow | None = None  # its gradient at each op, if that was followed
    reached: list[Pair] = field(default_factory=list)


@dataclass
class Step:
    state: OptimizerState
    frame: FrameType  # to notice a step that ended in an exception, which fires no hook
    pairs: list[Pair]
    closure: bool
    opaque: bool  # a stock optimizer's, whose ops are not traced
    outermost: bool
    is_stock: bool = True
    is_first: bool = False  # of the steps that make one update
    repeated: bool = False  # a subclass's call of `super().step()`
    rates: list[float | None] = field(default_factory=list)


class Collector:
    """Override what you need. Steps on the fast path are not told of; `is_steady` can keep the loop off it."""

    def install(self) -> None:
        """Add hooks of its own, with the loop's `guard`, which takes them off again when watching stops."""

    def optimizer_built(self) -> None: ...

    def before_backward(self, backward: Backward) -> None: ...

    def after_backward(self, backward: Backward) -> None: ...

    def backward_failed(self, backward: Backward, error: BaseException) -> None: ...

    def before_step(self, step: Step) -> None: ...

    def after_step(self, step: Step) -> None: ...

    def after_comparing(self, updated_by_hand: bool) -> None:
        """The weights have been compared with what they were at the last backward."""

    def before_loading(self) -> None:
        """A saved state is about to replace the weights' values."""

    def bring_up_to_date(self, final: bool) -> None:
        """The evidence is about to be read."""

    def is_steady(self) -> bool:
        return True

    def needs_samples(self) -> bool:
        """Even while glances show that every weight is learning."""
        return False

    def needs_traces(self) -> bool:
        """For their values, even while skims show that the ops stay the same."""
        return False

    def quiet_updates(self) -> int:
        """How many may go by on the fast path."""
        return sys.maxsize

    def release(self) -> None:
        """Watching has stopped, so keep none of the user's tensors alive."""
