"""Where a torch module keeps its weights."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradwhy.observe.common.survey import Place, Survey, plain_contents
from gradwhy.observe.torch import private, probes
from gradwhy.observe.torch.lineage import leaves_below

WRAPPERS = {"DistributedDataParallel", "DataParallel", "OptimizedModule", "FullyShardedDataParallel"}


def contents(module: nn.Module) -> Iterator[tuple[str, object]]:
    attributes = [pair for pair in list(vars(module).items()) if not private.is_bookkeeping(pair[0])]
    return plain_contents(attributes, nn.Module, Tensor)


class TorchSurvey(Survey):
    def _children(self, module: nn.Module) -> dict[str, Any]:
        return private.own_children(module)

    def _contents(self, module: nn.Module) -> Iterator[tuple[str, object]]:
        return contents(module)

    def _is_evaluating(self, module: nn.Module) -> bool:
        return not vars(module).get("training", True)

    def _visit_members(self, module: nn.Module, place: Place, roots: set[int]) -> int:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            place = place._replace(replicated=True)
        count = 0
        for name, tensor in private.own_parameters(module).items():
            if isinstance(tensor, Tensor) and tensor.is_leaf:
                count += self._claim(tensor, module, place.below(name))
        for name, child in private.own_children(module).items():
            if child is not None:
                count += self._visit(child, place.below("" if type(module).__name__ in WRAPPERS else name), roots)
        if private.own_buffers(module).get("running_mean") is not None and module.training:
            self._evidence.models[place.model].running_statistics = True
        return count

    def _visit_attribute(self, tensor: object, module: nn.Module, place: Place) -> int:
        if not isinstance(tensor, Tensor) or any(tensor is buffer for buffer in private.own_buffers(module).values()):
            return 0
        registry = self._registry
        placement = registry.placements.get(tensor)
        if probes.node_of(tensor) is not None:
            # `nn.Parameter(...).to(...)` in a constructor; an activation kept by `forward` has no placement.
            leaves = leaves_below(tensor.grad_fn) if placement else []
            return sum(self._claim(leaf, module, place._replace(standing="converted")) for leaf in leaves)
        weight = registry.weights.get(tensor)
        if weight is not None and (weight.in_forward or weight.rewrapped) and not weight.held:
            return 0
        if isinstance(tensor, nn.Parameter):
            return self._claim(tensor, module, place._replace(standing="container"))
        if tensor.requires_grad:
            registry.add(tensor, placement[0] if placement else None)
            return self._claim(tensor, module, place._replace(standing="tensor"))
        if tensor.dim() >= 2 and probes.address(tensor) and (drawn := registry.drawn.get(tensor.untyped_storage())):
            registry.add(tensor, placement[0] if placement else drawn)
            return self._claim(tensor, module, place._replace(standing="random"))
        return 0
