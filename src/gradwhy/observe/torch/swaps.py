"""Torch refuses to swap a tensor that has a weak reference, so ours are let go for that moment."""

import functools
from typing import Any

import torch
from torch import Tensor

from gradwhy.observe import weak
from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.hooks.patches import Patches


@functools.cache
def allow() -> None:
    """For good: a run that has stopped still knows its weights, so that it can be started again."""
    original: Any = torch.utils.swap_tensors

    @functools.wraps(original)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        entries = [(known, tensor, known.pop(tensor)) for tensor in (t1, t2) for known in weak.maps_with(tensor)]
        try:
            original(t1, t2)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        finally:
            for known, tensor, value in entries:
                if value is not None and not known.of_contents:
                    known[tensor] = value

    Patches().set(torch.utils, "swap_tensors", swap_tensors)
