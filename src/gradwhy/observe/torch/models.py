"""Where a torch module keeps its weights."""

from collections.abc import Iterator

from torch import Tensor, nn

from gradwhy.observe.models import ModelScan, plain_contents
from gradwhy.observe.registry import Place
from gradwhy.observe.torch import measure, nodes, private
from gradwhy.observe.walk import reachable

WRAPPERS = {
    "CheckpointWrapper",
    "DataParallel",
    "DeepSpeedEngine",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "OptimizedModule",
}
_HOLD_NOTHING = {bool, int, float, str, type(None)}


def modules_below(module: nn.Module) -> list[nn.Module]:
    """Itself too."""
    return reachable([module], lambda parent: private.own_children(parent).values())


def parameters_below(module: nn.Module) -> list[Tensor]:
    own = (private.own_parameters(member).values() for member in modules_below(module))
    return [tensor for tensors in own for tensor in tensors if tensor is not None]


def contents(module: nn.Module) -> Iterator[tuple[str, object]]:
    attributes = [pair for pair in list(vars(module).items()) if type(pair[1]) not in _HOLD_NOTHING]
    attributes = [pair for pair in attributes if not private.is_bookkeeping(pair[0])]
    return plain_contents(attributes, nn.Module, Tensor)


class TorchModelScan(ModelScan):
    _children, _contents = staticmethod(private.own_children), staticmethod(contents)

    def _unwrapped(self, module: nn.Module) -> nn.Module:
        inner = list(private.own_children(module).values()) if type(module).__name__ in WRAPPERS else []
        return self._unwrapped(inner[0]) if inner else module

    def _is_evaluating(self, module: nn.Module) -> bool:
        return not vars(module).get("training", True)

    def _visit_members(self, module: nn.Module, place: Place, roots: set[int]) -> int:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            place = place._replace(replicated=True)
        count = 0
        flattened = {name: tensor() for name, tensor in (self._registry.flattened.get(module) or {}).items()}
        for name, tensor in (private.own_parameters(module) | flattened).items():
            if isinstance(tensor, Tensor) and nodes.is_leaf(tensor):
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
        if registry.stand_ins.get(tensor) is not None:
            return 0
        placement = registry.placements.get(tensor)
        if (node := nodes.node_of(tensor)) is not None:
            # `nn.Parameter(...).to(...)` in a constructor; an activation kept by `forward` has no placement.
            leaves = nodes.leaves_below(node) if placement else []
            return sum(self._claim(leaf, module, place._replace(registration="converted")) for leaf in leaves)
        weight = registry.weights.get(tensor)
        if weight is not None and (weight.in_forward or weight.rewrapped) and not weight.held:
            return 0
        if isinstance(tensor, nn.Parameter):
            return self._claim(tensor, module, place._replace(registration="container"))
        if tensor.requires_grad and nodes.is_leaf(tensor):
            registry.add(tensor, placement[0] if placement else None)
            return self._claim(tensor, module, place._replace(registration="tensor"))
        if tensor.dim() >= 2 and (drawn := registry.drawn.get(measure.storage(tensor))):
            registry.add(tensor, placement[0] if placement else drawn)
            return self._claim(tensor, module, place._replace(registration="random"))
        return 0
