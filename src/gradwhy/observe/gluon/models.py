"""Where a block keeps its weights."""

from collections.abc import Iterator
from typing import Any

from mxnet import gluon, nd, symbol

from gradwhy.evidence import Evidence
from gradwhy.observe.gluon import variables
from gradwhy.observe.gluon.graphs import Graphs
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.models import ModelScan, plain_contents
from gradwhy.observe.registry import Place, Registry, Weight

_BOOKKEEPING = ("_children", "_reg_params", "_cached_graph", "_cached_op_args")


def children(block: gluon.Block) -> dict[str, Any]:
    return dict(vars(block).get("_children", {}))


def own_parameters(block: gluon.Block) -> dict[str, Any]:
    """By attribute, or else by name. A SymbolBlock's attributes have lost the start of their names."""
    state = vars(block)
    found = {} if isinstance(block, gluon.SymbolBlock) else dict(state.get("_reg_params", {}))
    known = set(map(id, found.values()))
    listed = state["_params"].items() if "_params" in state else ()
    return found | {name.removeprefix(block.prefix): item for name, item in listed if id(item) not in known}


def blocks_below(block: gluon.Block) -> Iterator[gluon.Block]:
    yield block
    for child in children(block).values():
        yield from blocks_below(child)


def parameters_below(block: gluon.Block) -> Iterator[gluon.Parameter]:
    return (parameter for member in blocks_below(block) for parameter in own_parameters(member).values())


def contents(block: gluon.Block) -> Iterator[tuple[str, object]]:
    attributes = [pair for pair in list(vars(block).items()) if pair[0] not in _BOOKKEEPING]
    return plain_contents(attributes, gluon.Block, gluon.Parameter, nd.NDArray, symbol.Symbol)


class GluonModelScan(ModelScan):
    _children, _contents = staticmethod(children), staticmethod(contents)

    def __init__(self, evidence: Evidence, registry: Registry, graphs: Graphs) -> None:
        super().__init__(evidence, registry)
        self._graphs = graphs

    def _is_evaluating(self, module: gluon.Block) -> bool:
        found = (self._registry.weights.at(weight.key) for weight in self._owners.get(module) or ())
        return {variable.predicting for variable in found if variable is not None} - {None} == {True}

    def note_modes(self) -> None:
        pairs = self._registry.weights.items()
        self._trained = {variable.loaded_by for variable, weight in pairs if weight.held or weight.record.moved}
        super().note_modes()

    def _is_fixed(self, weight: Weight, always_evaluating: bool) -> bool:
        """A block has no `eval()`. One that was loaded, and is left out whole while others train, is as fixed."""
        variable = self._registry.weights.at(weight.key)
        if variable is None or variable.loaded_by is None or not self._trained:
            return always_evaluating
        return variable.loaded_by not in self._trained or bool(variable.predicting)

    def _named_object(self, tensor: Variable) -> int:
        return tensor.named

    def _visit_members(self, module: gluon.Block, place: Place, roots: set[int]) -> int:
        count, listed = 0, set(map(id, module.params.values()))
        for name, parameter in own_parameters(module).items():
            if variables.is_weight(parameter):
                below = place.below(name)
                below = below if id(parameter) in listed else below._replace(registration="unlisted")
                count += self._claim(variables.of_parameter(parameter), module, below)
            elif name.endswith("_mean"):
                self._evidence.models[place.model].running_statistics = True
        return count + sum(self._visit(child, place.below(name), roots) for name, child in children(module).items())

    def _visit_attribute(self, item: Any, module: gluon.Block, place: Place) -> int:
        registry = self._registry
        if isinstance(item, gluon.Parameter) and variables.is_weight(item) and "[" in place.path.rpartition(".")[2]:
            return self._claim(variables.of_parameter(item), module, place._replace(registration="unlisted"))
        if isinstance(item, gluon.Parameter | gluon.Block):
            return 0
        placement, drawn = registry.placements.get(item.handle), registry.drawn.get(item.handle)
        where = placement[0] if placement else drawn
        known = variables.find(item)
        if isinstance(item, symbol.Symbol):
            if where is None or item.list_inputs() or not self._graphs.is_drawn(item):
                return 0
            variable, place = variables.of_bare(item), place._replace(registration="redrawn")
            self._graphs.drawn[item.name] = variable
        elif known is not None and known.requires_grad:
            weight = registry.weights.get(known)
            if known.parameter is not None or weight is None or weight.passing:
                return 0
            variable, place = known, place._replace(registration="tensor")
        elif drawn is not None and item.ndim >= 2:
            variable, place = variables.of_bare(item), place._replace(registration="random")
        else:
            return 0
        registry.add(variable, where)
        return self._claim(variable, module, place)
