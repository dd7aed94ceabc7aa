"""FSDP1 joins the weights into flat parameters and shards those. The model then reads views of a gathered one."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Home
from gradwhy.observe.torch import homes, nodes, private
from gradwhy.observe.torch.wrappers.arrivals import Arrivals
from gradwhy.observe.weak import WeakIdMap


class Fsdp:
    def __init__(self, loop: Loop, arrivals: Arrivals) -> None:
        self._loop = loop
        self._arrivals = arrivals
        self._originals: WeakIdMap[list[Tensor]] = WeakIdMap()  # by flat parameter

    def install(self) -> None:
        guard, method, viewed = self._loop.guard, private.FLAT_VIEWS, self._viewed
        guard.patches.after_import(private.FLAT_MODULE, lambda m: guard.wrap(m.FlatParamHandle, method, after=viewed))

    def _viewed(self, args: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is not None:
            return
        flat, registry = args[0].flat_param, self._loop.registry
        tensors = self._originals[flat] = self._originals.get(flat) or _adopt(self._loop, flat)
        for tensor, (module, name) in zip(tensors, private.flattened_attributes(flat), strict=True):
            weight, view = registry.weights.get(tensor), getattr(module, name)
            if weight is None or view is tensor:
                continue
            if not private.flattened_parameters(flat) and tensor.requires_grad != flat.requires_grad:
                registry.note_trainability(tensor.requires_grad_(flat.requires_grad), weight)
            if registry.stand_ins.get(view) is None:  # backward is given the views of forward again
                registry.stand_ins[view] = weight
                if (node := nodes.node_of(view)) is not None:
                    nodes.stand_in(node, tensor)
                    if tensor.requires_grad:
                        self._arrivals.expect_at(node, weight)


def _adopt(loop: Loop, flat: Tensor) -> list[Tensor]:
    """Without `use_orig_params` the user's parameters are gone, so an empty one takes the place of each."""
    registry, shapes = loop.registry, private.flattened_shapes(flat)
    tensors = private.flattened_parameters(flat) or [nn.Parameter(homes.nothing(), flat.requires_grad) for _ in shapes]
    master = registry.add(flat)
    for index, (tensor, (module, name)) in enumerate(zip(tensors, private.flattened_attributes(flat), strict=True)):
        weight = registry.add(tensor, registry.modules.get(module))
        weight.in_forward = False
        values, gradient = (partial(part, weakref.ref(flat), index) for part in (_values, _gradient))
        homes.settle(tensor, weight, Home(values, gradient, tuple(shapes[index]), sharded=True, accumulates=True))
        registry.flattened[module] = {**(registry.flattened.get(module) or {}), name: weakref.ref(tensor)}
    master.stands_for += tuple(map(registry.add, tensors))
    registry.unlist(master)
    loop.optimizers.refresh_all(regroup=True)
    return tensors


def _values(reference: "weakref.ref[Tensor]", index: int) -> Tensor:
    flat = reference()
    shard = None if flat is None else private.own_shard(flat)
    return homes.nothing() if flat is None or shard is None else shard[private.span_in_shard(flat, index)]


def _gradient(reference: "weakref.ref[Tensor]", index: int) -> Tensor | None:
    flat = reference()
    shard = None if flat is None else private.own_shard(flat)
    if flat is None or shard is None:
        return None
    span = private.span_in_shard(flat, index)
    if (originals := private.flattened_parameters(flat)) and span.stop > span.start:
        if originals[index].grad is None and not private.is_gathered(flat):
            return None  # the optimizer has cleared it, and FSDP passes that on at the next forward
    if flat.grad is None:
        return None
    return torch.Tensor.detach(flat.grad)[span] if flat.grad.shape == shard.shape else homes.nothing()
