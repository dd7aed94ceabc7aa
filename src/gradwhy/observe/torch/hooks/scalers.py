"""A gradient scaler's two calls in each step. As `guard.around`, but the fast path comes before the guard."""

import functools
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling

from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.torch import private
from gradwhy.observe.torch.observer import Observer


def _scale(observer: Observer) -> None:
    guard, turns, original = observer.guard, observer.fast_path.turns, GradScaler.scale

    @functools.wraps(original)
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        try:
            scaled = original(scaler, outputs)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        if not (is_dynamo_compiling() or scaled is outputs or turns.reads_unscaled(outputs, scaled)):
            if isinstance(scaled, Tensor):
                guard.run(observer.curves.stands_for, outputs, scaled)
        return scaled

    private.never_compile(scale, callees=False)
    guard.patches.set(GradScaler, "scale", scale)


def _step(observer: Observer) -> None:
    guard, turns, original = observer.guard, observer.fast_path.turns, GradScaler.step
    watched = guard.around(original, observer.scalers.stepping, observer.scalers.stepped)

    @functools.wraps(original)
    def step(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(scaler, *args, **kwargs)
        try:
            if kwargs or len(args) != 1 or not turns.begins_scaler(args[0]):
                return watched(scaler, *args, **kwargs)
            try:
                result = original(scaler, args[0])
            finally:
                was_skipped, turns.in_scaler = turns.in_scaler, False
            if was_skipped:
                guard.run(observer.scalers.note_step, args[0], False)
            return result
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise

    private.never_compile(step, callees=False)
    guard.passing.add(observer.scalers.stepped)  # the fast path begins inside a step
    guard.patches.set(GradScaler, "step", step)


HOOKS = [_scale, _step]
