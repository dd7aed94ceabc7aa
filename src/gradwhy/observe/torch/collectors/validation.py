"""Torch's loss functions, when they are called for no backward. Validation is seldom traced, so they are wrapped."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradwhy.evidence.losses import Kind
from gradwhy.observe.collector import Backward
from gradwhy.observe.collectors.curves import CurveCollector
from gradwhy.observe.collectors.validation import ValidationCollector
from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.loop import Loop
from gradwhy.observe.source import sites
from gradwhy.observe.torch import private
from gradwhy.observe.torch.collectors.objectives import LOSS_FUNCTIONS
from gradwhy.observe.trace import objective

SUM = 2
MAX_PATHS = 256


class TorchValidation(ValidationCollector):
    """Results with a graph are taken for training, until there are more than a backward has been seen to use."""

    def __init__(self, loop: Loop, curves: CurveCollector, is_compiled: Callable[[], object]) -> None:
        super().__init__(loop, curves)
        self._is_compiled = is_compiled
        self._evidence = loop.evidence
        self._time = self._calls = 0  # with a graph, since the last backward
        self._usual = self._most = 0  # 0 while such a result is being recorded
        self._training: set[Hashable] = set()

    def install(self) -> None:
        guard = self._loop.guard
        guard.passing.add(self._called)
        for owner, name, kind, reduction in private.loss_operators():
            guard.patches.set(owner, name, self._watched(getattr(owner, name), kind, reduction))

    def _watched(self, original: Callable[..., Any], kind: Kind, reduction: int) -> Callable[..., Any]:
        guard, evidence = self._loop.guard, self._evidence

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise
            if is_dynamo_compiling():
                return result
            if type(result) is Tensor and result.requires_grad:
                calls = self._calls + 1 if self._time == (time := evidence.time) else 1
                self._time, self._calls = time, calls
                if calls <= self._usual:
                    return result
            if len(args) <= reduction or not isinstance(result, Tensor):
                return result
            busy, guard.thread.busy = guard.thread.busy, False  # as it is inside an op that the trace has intercepted
            try:
                guard.run(self._called, kind, result, args[1], args[reduction])
            finally:
                guard.thread.busy = busy
            return result

        private.never_compile(wrapper, callees=True)
        private.script_like(wrapper, original)
        return wrapper

    def _called(self, kind: Kind, result: Tensor, target: Tensor, reduction: int) -> None:
        if private.in_autograd_engine() or private.in_custom_function() or not target.numel():
            return
        where, has_graph = sites.here(), result.requires_grad
        if not (has_graph and (where.path in self._training or self._is_compiled())):
            self._usual = 0 if has_graph else self._usual
            key, count = (where.path, has_graph, kind), target.numel()
            self.note(key, kind, where, result, count, count if reduction == SUM else 1)

    def after_backward(self, backward: Backward) -> None:
        if backward.loss is not None:
            paths = [op.where.path for op in objective.tail(backward.loss) if op.name in LOSS_FUNCTIONS and op.where]
            self._training = {*paths, *list(self._training)[:MAX_PATHS]}
            self._most = max(self._most, len(paths))
            self.forget(lambda key: key[1] and key[0] in self._training)
            self._usual = 0 if any(has_graph for _, has_graph, _ in self._records) else self._most
