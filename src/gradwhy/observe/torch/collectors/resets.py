"""Loaded weights that are initialised again before anything has used them."""

import weakref
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor

from gradwhy.evidence import Site
from gradwhy.evidence.loads import Loads, Reset
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.torch.collectors import origins
from gradwhy.observe.torch.collectors.origins import Load, Origin, Origins

MAX_RECORDS = 16


class _Loss(NamedTuple):
    load: Load
    site: Site | None
    drawn_at: Site | None


class Resets:
    def __init__(self, loop: Loop, loads: Loads, known: Origins) -> None:
        self._loop = loop
        self._loads = loads
        self._origins = known
        self._lost: weakref.WeakKeyDictionary[Weight, _Loss] = weakref.WeakKeyDictionary()  # since the last backward

    def drawn(self, tensor: Tensor, weight: Weight) -> None:
        if weight not in self._origins and origins.is_pretrained(tensor):
            self._adopt_pretrained(weight)
        origin, self._origins[weight] = self._origins.get(weight), origins.drawn(tensor)
        # One that has trained may have had its best values put back, to be saved before the next fold.
        if origin and origin.load and not (origin.load.used or weight.record.reached) and tensor.dim() > 1:
            drawn_at = sites.here().site()
            self._lost[weight] = _Loss(origin.load, _apply_call() or drawn_at, drawn_at)

    def _adopt_pretrained(self, first: Weight) -> None:
        """`from_pretrained` does not call `load_state_dict`. It makes each weight anew, below the same line."""
        origin, path = Origin("loaded", Load(first.where)), first.where.path
        for tensor, weight in self._loop.registry.weights.items():
            if weight not in self._origins and origins.is_pretrained(tensor) and weight.where.path == path:
                self._origins[weight] = origin

    def judge(self) -> None:
        """By model, as one may be loaded part by part, and once it trains, as it may be loaded again before."""
        if not self._lost:
            return
        self._loop.scan_models()
        losses = dict(self._lost)
        self._lost.clear()
        lost: defaultdict[int | None, list[Weight]] = defaultdict(list)
        kept: defaultdict[int | None, list[int]] = defaultdict(list)
        for weight, origin in self._origins.items():
            if origin.kind == "drawn" and weight in losses:
                lost[weight.record.model].append(weight)
            elif origin.kind == "loaded" and len(weight.record.shape) > 1:
                kept[weight.record.model].append(weight.record.id)
        for model, weights in lost.items():
            if model is not None and len(self._loads.resets) < MAX_RECORDS:
                numbers = sorted(weight.record.id for weight in weights)
                load, site, drawn_at = losses[weights[0]]
                loaded, first = len(numbers) + len(kept[model]), all(numbers[0] < number for number in kept[model])
                self._loads.resets.append(Reset(site, load.where.site(), loaded, numbers, first, drawn_at))


def _apply_call() -> Site | None:
    """The user's `module.apply(initialiser)`, which chose the layers."""
    applying = False
    for frame in sites.frames():
        if applying and sites.kind_of(frame.f_code.co_filename) == sites.USER:
            return sites.resolve((frame.f_code, frame.f_lasti))
        applying |= frame.f_code.co_qualname == "Module.apply"
    return None
