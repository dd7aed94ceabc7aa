"""Models that are one affine map, and activations whose result is dropped."""

import dis
import functools
from collections.abc import Hashable
from types import CodeType

from torch import nn

from gradwhy.evidence import Site
from gradwhy.evidence.structure import DroppedActivation, Layer, Stack, Structure
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.torch import private
from gradwhy.observe.torch.calls import Call, OpHooks
from gradwhy.observe.torch.models import parameters_below
from gradwhy.observe.trace import affine, vocabulary
from gradwhy.observe.trace.dataflow import Op

MAX_RECORDS = 8
MAX_LINES = 64
ACTIVATIONS = vocabulary.names(
    """relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish softplus softsign tanh hardtanh hardswish
    hardsigmoid sigmoid threshold clamp clamp_min sin"""
)


class StructureCollector(Collector):
    def __init__(self, loop: Loop, op_hooks: OpHooks) -> None:
        self._loop = loop
        self._structure = loop.evidence.structure = Structure()
        self._activations: list[tuple[Op, bool]] = []  # since the last backward, and whether each was in place
        self._lines: list[Hashable] = []  # of each stack's loss and backward
        self._nonlinear: set[Hashable] = set()  # those of other losses
        op_hooks.after(ACTIVATIONS, self._activated)

    def _activated(self, call: Call, _: object, op: Op | None) -> None:
        if op is not None and op.layered and op.parents and (op.joined or call.target is not None):
            self._activations.append((op, call.target is not None))

    def before_backward(self, backward: Backward) -> None:
        activations, self._activations = self._activations, []
        if backward.loss is None:
            return
        ops, used = backward.ops, set(backward.ops)
        unused = [(op, in_place) for op, in_place in activations if op not in used]
        for op, in_place in unused:
            if not in_place and op.parents[0] in used:
                self._note_dropped(op, ops)
        # One that was applied in place to a view has changed its base too, which the dataflow does not show.
        chain = None if any(in_place for _, in_place in unused) else affine.affine_chain(ops)
        lines = backward.where.key, backward.loss.where and backward.loss.where.key
        if chain is not None and len(chain) > 1:
            self._note_stack(chain, lines)
        elif chain is None and len(self._nonlinear) < MAX_LINES:
            self._nonlinear.add(lines)
        for stack, own in zip(self._structure.stacks, self._lines, strict=True):
            stack.baseline = own in self._nonlinear
        if chain is None and self._structure.stacks:
            read = {weight.record.id for weight in self._loop.lineage.weights_in(backward.loss.reads)}
            for stack in self._structure.stacks:
                stack.contradicted |= stack.layers[0].parameter in read

    def release(self) -> None:
        self._activations = []

    def _note_dropped(self, activation: Op, ops: list[Op]) -> None:
        source, records = activation.parents[0], self._structure.dropped
        layers = [op for op in ops if op.name in vocabulary.LAYERS]
        if not any(op.serial > source.serial and not source.reads & ~op.reads for op in layers):
            return
        site, where = activation.site(), activation.where
        record = next((known for known in records if known.site == site), None)
        if record is None and len(records) < MAX_RECORDS and where is not None:
            last = next((op for op in layers if op.serial <= source.serial and not op.reads & ~source.reads), source)
            own = [weight for parent in last.parents if not parent.layered for weight in self._weights(parent)]
            # A whole model may be called only for what its hooks take, and then the same call made the input.
            alone = bool(where.stack) and where.library is None and not (source.where and source.where.key == where.key)
            discarded = alone and _is_discarded(*where.stack[0])
            record = DroppedActivation(activation.name, site, [weight.record.id for weight in own], discarded)
            records.append(record)
        if record is not None:
            record.seen += 1

    def _weights(self, op: Op) -> list[Weight]:
        """A copy of a weight also reads its original."""
        return [op.weight] if op.weight else list(self._loop.lineage.weights_in(op.joined or op.reads))

    def _note_stack(self, chain: tuple[affine.Link, ...], lines: Hashable) -> None:
        stacks = self._structure.stacks
        weights = [max(self._weights(link.matrix), key=lambda weight: len(weight.record.shape)) for link in chain]
        numbers = [weight.record.id for weight in weights]
        stack = next((known for known in stacks if [layer.parameter for layer in known.layers] == numbers), None)
        if stack is None and len(stacks) < MAX_RECORDS:
            calls = [link.op.where.stack if link.op.where else [] for link in chain]
            layers = []
            for link, weight, call in zip(chain, weights, sites.telling_positions(calls), strict=True):
                listed = self._place_in_list(weight)
                called = sites.resolve(call) if call and calls[0] != calls[1] else link.op.site()
                inputs, outputs = _widths(link.op, link.matrix.shape or weight.record.shape)
                layers.append(Layer(link.op.name, weight.record.id, inputs, outputs, listed or called, bool(listed)))
            stacks.append(stack := Stack(layers))
            self._lines.append(lines)
        if stack is not None:
            stack.seen += 1

    def _place_in_list(self, weight: Weight) -> Site | None:
        """No line of the user's calls a layer of an `nn.Sequential`."""
        registry = self._loop.registry
        for module, _ in registry.modules.items():
            children = private.own_children(module).values() if issubclass(type(module), nn.Sequential) else ()
            for child in children:
                is_layer = child is not None and not private.own_children(child)
                if is_layer and any(id(tensor) == weight.key for tensor in parameters_below(child)):
                    built = registry.modules.get(child)
                    return built.site() if built else None
        return None


def _widths(op: Op, shape: tuple[int, ...]) -> tuple[int, int]:
    """What a layer takes and gives, from the shape of its weight."""
    if len(shape) < 2:
        return (shape[0] if shape else 1), 1
    if op.name in affine.DENSE:
        return (shape[0], shape[1]) if "transpose" in op.name else (shape[1], shape[0])
    return (shape[-2], shape[-1]) if op.shape[-1:] == shape[-1:] else (shape[-1], shape[-2])


@functools.lru_cache(maxsize=64)
def _is_discarded(code: CodeType, offset: int) -> bool:
    """Whether the interpreter throws away what the call at this offset returns."""
    running, *later = (step.opname for step in _from(code, offset))
    return later[running == "PRECALL" :][:1] == ["POP_TOP"]  # Python 3.11 may make a call one instruction early


def _from(code: CodeType, offset: int) -> list[dis.Instruction]:
    steps = list(dis.get_instructions(code))
    return steps[sum(step.offset <= offset for step in steps) - 1 :]
