"""What each traced op means: for the dataflow, for the weights that it writes, and for their aliases."""

import math
import os
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradwhy.evidence import Attempt
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import measure, nodes, ops, private
from gradwhy.observe.torch.calls import Call, OpHooks, operands_of, tensors_in
from gradwhy.observe.torch.collectors.aliases import Aliases
from gradwhy.observe.torch.collectors.events import Events
from gradwhy.observe.torch.collectors.replicas import Replicas
from gradwhy.observe.torch.lineage import TorchLineage
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Gap, Op
from gradwhy.observe.trace.effects import Effects
from gradwhy.observe.trace.lineage import PLAIN

CONSTRUCTORS = ("__init__", "reset_parameters")
_LAYERS_FOLDER = os.path.dirname(nn.modules.__file__)


class Tracer:
    def __init__(self, loop: Loop, lineage: TorchLineage, events: Events, aliases: Aliases, replicas: Replicas) -> None:
        self._loop = loop
        self._registry = loop.registry
        self._tracker = loop.tracker
        self._lineage = lineage
        self._events = events
        self._aliases = aliases
        self._replicas = replicas
        self._effects = Effects(lineage, loop.tracker)
        self.hooks = OpHooks()

    @property
    def in_step(self) -> bool:
        return bool(self._loop.active_steps)

    def before(
        self, spec: ops.Spec, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], caller: FrameType | None
    ) -> list[Call]:
        """Inputs are looked up first, because an in-place op changes them."""
        if not (spec.each and args):
            return [call] if (call := self._prepare(spec, args, kwargs, tensors, caller)) else []
        rows = [tuple(a[i] if isinstance(a, list | tuple) else a for a in args) for i in range(len(args[0]))]
        calls = (self._prepare(spec, row, kwargs, operands_of(spec, row, kwargs), caller) for row in rows)
        return [call for call in calls if call]

    def after(self, calls: list[Call], result: Any) -> None:
        for index, call in enumerate(calls):
            own = result[index] if call.spec.each and result else result
            self._finish(call, own)
            if hooks := self.hooks.by_name.get(call.spec.name):
                op = self._op_of(own if call.target is None else call.target)
                for hook in hooks:
                    hook(call, own, op)

    def _op_of(self, result: Any) -> Op | None:
        made = next(map(self._lineage.values.get, tensors_in((result,))), None)
        return None if made is PLAIN else made

    def _prepare(
        self, spec: ops.Spec, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], caller: FrameType | None
    ) -> Call | None:
        if any(map(nn.parameter.is_lazy, tensors)):
            return None
        target = tensors[0] if tensors and (spec.writes or kwargs.get("inplace")) else kwargs.get("out")
        sources = list(map(self._lineage.source, tensors))
        if len(tensors) > 1 and not self.in_step:
            self._aliases.meet(spec.name, tensors[0], tensors[1], target is not None)
        target = target if isinstance(target, Tensor) else None
        return Call(spec, args, kwargs, tensors, sources, target, nodes.next_number(), caller)

    def _finish(self, call: Call, result: Any) -> None:
        name, tensors = call.spec.name, call.tensors
        if name in ops.COLLECTIVES:
            self._replicas.note_collective(call.sources)
        if name == "grad" and tensors:
            self._gradient(call, result)
        elif name == "requires_grad":
            self._requires_grad(call)
        elif name == "register_hook":
            if (weight := self._registry.weights.get(tensors[0])) is not None:
                weight.hooked_where = sites.here()
        elif name in ops.EXITS and tensors:
            if (source := call.sources[0]) is not None:
                self._lineage.exit(name, source, tensors[0].numel(), measure.total(tensors[0]))
            if isinstance(result, np.ndarray):
                self._aliases.derive(tensors[0], result)
        elif call.target is not None:
            if not self._write_to_weight(call, call.target):
                self._output(call, call.target)
        else:
            for output in tensors_in((result,)):
                if not any(output is tensor for tensor in tensors):
                    self._output(call, output)
                    if name in ops.VIEWS and tensors:
                        self._aliases.derive(tensors[0], output)

    def _output(self, call: Call, output: Tensor) -> None:
        lineage, name = self._lineage, call.spec.name
        parents = [source for source in call.sources if source is not None]
        written = call.target is not None
        past = parents[0] if written and parents and call.sources[0] else None
        replaced = name in vocabulary.OVERWRITES or call.spec.assigns
        if past and replaced and not (output.requires_grad or past.is_gradient_of):
            parents = parents[1:]
        parents += lineage.outside_operands(name, call.args)
        self._note_drawn(call, output)
        data_set = not parents and private.is_view(output) and output.numel() > measure.SMALL
        unread = name in ops.UNINITIALISED or data_set or measure.is_mapped(output)
        total = None if unread else measure.total(output)
        op = None
        is_void = total == 0 and name in vocabulary.COMPARISONS and _is_one_tensor(call.tensors)
        if parents or is_void or (total is not None and not math.isfinite(total)):
            op = lineage.new(name, self._where(call), parents)
            op.numel, op.total, op.graph = output.numel(), total, nodes.node_of(output) is not None
            op.shape = () if output.is_nested else output.shape
            op.weighted = any(s is None and _is_data(t) for t, s in zip(call.tensors, call.sources, strict=True))
            op.discrete = not (op.graph or output.is_floating_point())
            op.detail = str(call.kwargs.get("mode", "")) if name == "grid_sample" else ""
            if total == 0:
                op.void = op if is_void else next((parent.void for parent in parents if parent.void), None)
            if total is not None and not math.isfinite(total) and not written:
                unknown = [tensor for tensor, source in zip(call.tensors, call.sources, strict=True) if source is None]
                op.bad_input = any(measure.is_mapped(t) or not math.isfinite(measure.total(t) or 0.0) for t in unknown)
            op.negates = name == "sub" and len(parents) == 1 and (call.sources[0] is None) != call.spec.swapped
            op.rewrap = name in ops.CONSTRUCTORS
            op.in_function = private.in_custom_function()
            if not op.graph:
                op.cut(self._gap(call, output))
                if name in vocabulary.LAYERS and (weight := next((p.weight for p in parents if p.weight), None)):
                    self._loop.ran_without_graph(weight)
            elif name in vocabulary.FLAT:
                op.cut(Gap("zero", name))
            self._effects.note_roles(op, call.sources)
            self._effects.note_update(op, past, bool(past) and any(other.numel() > 1 for other in call.tensors[1:]))
        lineage.record(output, op, call.first_node, written)
        if not written and measure.is_trainable_leaf(output):
            lineage.new_leaf(output)

    def _gap(self, call: Call, output: Tensor) -> Gap:
        name = "deepcopy" if call.caller and call.caller.f_code.co_name == "__deepcopy__" else call.spec.name
        if not torch.is_grad_enabled() and not (name in ops.CUTS and private.in_custom_function()):
            return self._events.disabled_gap()
        if name in ops.CUTS or (output.is_floating_point() and "." in name):  # an extension has a qualified name
            return Gap("cut", name)
        return Gap("discrete", str(output.dtype).removeprefix("torch.") if name in ("to", "type") else name)

    def _where(self, call: Call) -> CallStack:
        """An activation inside `nn.Sequential` is changed where it was built; no line of the user's calls it."""
        frame = call.caller
        if frame is not None and call.spec.name not in vocabulary.LAYERS and _in_torch_layer(frame):
            outer = frame.f_back
            while outer is not None and outer.f_code.co_name != "forward" and _in_torch_layer(outer):
                outer = outer.f_back
            if outer is not None and outer.f_code.co_qualname == "Sequential.forward":
                built = self._registry.modules.get(frame.f_locals.get("self"))
                if built is not None and built.stack and built.library is None:
                    return built
        return sites.here(frame)

    def _note_drawn(self, call: Call, output: Tensor) -> None:
        drawn, name, origin = self._registry.drawn, call.spec.name, None
        if name in vocabulary.RANDOM:
            where = sites.here()
            origin = where if where.stack and where.library is None and where.within(*CONSTRUCTORS) else None
        elif drawn and name in vocabulary.RESCALES and call.tensors:
            if all(other.numel() == 1 for other in call.tensors[1:]):
                origin = drawn.get(measure.storage(call.tensors[0]))
        if origin is not None and (storage := measure.storage(output)) is not None:
            drawn[storage] = origin

    def _gradient(self, call: Call, result: Any) -> None:
        weight = self._registry.weights.get(call.tensors[0])
        if weight is None:
            return
        weight.gradient_read |= not ops.is_scalers(call.caller)
        if call.spec.assigns:
            self._tracker.gradient_assigned(weight, call.args[1])
        elif isinstance(result, Tensor) and (leaf := call.sources[0]) is not None:
            measures = nodes.node_of(result) is not None, result.numel(), measure.largest(result)
            self._lineage.values[result] = self._effects.gradient_read(leaf, weight, *measures)

    def _requires_grad(self, call: Call) -> None:
        tensor = call.tensors[0]
        weight = self._registry.weights.get(tensor)
        if weight is not None:
            self._events.trainability_set(tensor, weight)
        elif tensor.requires_grad and nodes.node_of(tensor) is None:
            self._lineage.new_leaf(tensor)
        elif call.spec.assigns and (owner := self._aliases.owner(tensor)) is not None:
            owner.note_attempt(Attempt("requires_grad", False, "alias", sites.here().site()))

    def _write_to_weight(self, call: Call, target: Tensor) -> bool:
        weight = self._registry.weights.get(target)
        if weight is None or not target.is_leaf:
            weight = self._aliases.written_through(target)
        if weight is None or weight.record.registration == "random":
            return False
        weight.updates += 1
        sources = [source for source in call.sources[1:] if source is not None]
        if call.spec.assigns and self._aliases.owner(call.tensors[-1]) is weight:
            return True  # the last third of `p.data -= x`
        if any(source.gradient_of for source in sources):
            self._effects.hand_update(weight, sources, self.in_step)
        elif not self.in_step or call.spec.name.startswith("clamp"):  # in a hook on the step
            self._other_write(call, target, weight, sources)
        return True

    def _other_write(self, call: Call, target: Tensor, weight: Weight, sources: list[Op]) -> None:
        name, record = call.spec.name, weight.record
        if name in ("zero", "constant", "fill", "copy", "data", "mul") and measure.is_zero(target):
            record.zeroed_at = sites.here().site()
        if name == "data" and not record.reached and target.dtype in (torch.float16, torch.bfloat16):
            record.converted_at = sites.here().site()
        self._effects.other_write(name, weight, sources, whole=target.shape == record.shape)

    def gradients_returned(self, outputs: list[Tensor], inputs: list[Tensor], results: Any) -> None:
        parents = [source for output in outputs if (source := self._lineage.source(output)) is not None]
        for tensor, result in zip(inputs, results, strict=False):
            if isinstance(result, Tensor):
                if (weight := self._registry.weights.get(tensor)) is not None:
                    weight.gradient_read = True
                measures = nodes.node_of(result) is not None, result.numel(), measure.total(result)
                self._lineage.values[result] = self._effects.gradient_returned(parents, weight, *measures)


def _is_data(tensor: Tensor) -> bool:
    """More than one number, also if that has been expanded."""
    return tensor.numel() > 1 and (tensor.is_nested or tensor.layout is not torch.strided or any(tensor.stride()))


def _is_one_tensor(tensors: list[Tensor]) -> bool:
    """Two operands without a graph that are views of the very same elements."""
    values = [measure.plain(t) for t in tensors if t.layout is torch.strided and not t.requires_grad]
    places = [(v.data_ptr(), v.shape, v.stride()) for v in values if v is not None and v.numel() > 1]
    return len(tensors) == len(places) == 2 and places[0] == places[1]


def _in_torch_layer(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LAYERS_FOLDER)
