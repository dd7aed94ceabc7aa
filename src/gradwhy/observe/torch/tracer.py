"""What each traced op means: for the dataflow, for the weights that it writes, and for their aliases."""

import math
import os
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradwhy.evidence import Attempt
from gradwhy.observe import sites
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import ops, private, probes
from gradwhy.observe.torch.aliases import Aliases
from gradwhy.observe.torch.dataflow import Gap, Op
from gradwhy.observe.torch.events import Events
from gradwhy.observe.torch.lineage import Lineage
from gradwhy.observe.torch.pulse import Pulse
from gradwhy.observe.torch.registry import Registry, Weight

MAX_OPERANDS = 4096
CONSTRUCTORS = ("__init__", "reset_parameters")
_LAYERS_FOLDER = os.path.dirname(nn.modules.__file__)


class Call(NamedTuple):
    spec: ops.Spec
    args: tuple[Any, ...]
    tensors: list[Tensor]
    sources: list[Op | None]
    target: Tensor | None  # what it writes to
    first_node: int
    caller: FrameType | None


def tensors_in(values: Any, depth: int = 3) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif depth > 1 and isinstance(value, list | tuple) and len(value) <= MAX_OPERANDS:
            found += tensors_in(value, depth - 1)
    return found


class Tracer:
    def __init__(self, registry: Registry, lineage: Lineage, events: Events, pulse: Pulse, aliases: Aliases) -> None:
        self._registry = registry
        self._lineage = lineage
        self._events = events
        self._pulse = pulse
        self._aliases = aliases
        self.in_step = False

    def before(
        self, spec: ops.Spec, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
    ) -> list[Call]:
        """Inputs are looked up first, because an in-place op changes them."""
        rows = [args]
        if spec.each and args:
            rows = [tuple(a[i] if isinstance(a, list | tuple) else a for a in args) for i in range(len(args[0]))]
        return [call for row in rows if (call := self._prepare(spec, row, kwargs, caller))]

    def after(self, calls: list[Call], result: Any) -> None:
        for index, call in enumerate(calls):
            self._finish(call, result[index] if call.spec.each and result else result)

    def _prepare(
        self, spec: ops.Spec, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
    ) -> Call | None:
        name = spec.name
        tensors = [] if name in ops.SHAPE_ONLY else tensors_in((*args, *kwargs.values()))
        if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
            return None
        if name in ops.FIRST_ONLY:
            del tensors[1:]
        elif name == "new_tensor":
            del tensors[:1]
        target = tensors[0] if tensors and (spec.writes or kwargs.get("inplace")) else kwargs.get("out")
        sources = [self._lineage.source(tensor) for tensor in tensors]
        if len(tensors) > 1 and not self.in_step:
            self._aliases.meet(name, tensors[0], tensors[1], target is not None)
        target = target if isinstance(target, Tensor) else None
        return Call(spec, args, tensors, sources, target, private.next_sequence_number(), caller)

    def _finish(self, call: Call, result: Any) -> None:
        name, tensors = call.spec.name, call.tensors
        if name == "grad" and tensors:
            self._gradient(call, result)
        elif name == "requires_grad":
            self._requires_grad(call)
        elif name == "register_hook":
            if (weight := self._registry.weights.get(tensors[0])) is not None:
                weight.hooked_where = sites.here()
        elif name in ops.EXITS and tensors:
            if (source := call.sources[0]) is not None:
                self._lineage.exit(name, tensors[0], source, None)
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
        replaced = name in ops.OVERWRITES or call.spec.assigns
        if past and replaced and not (output.requires_grad or past.is_gradient_of):
            parents = parents[1:]
        parents += lineage.outside_operands(name, call.args)
        self._note_drawn(call, output)
        unread = name in ops.UNINITIALISED or (not parents and private.is_view(output) and output.numel() > 1 << 20)
        total = None if unread else probes.total(output)
        op = None
        if parents or (total is not None and not math.isfinite(total)):
            op = lineage.new(name, self._where(call), parents)
            op.numel, op.total, op.graph = output.numel(), total, probes.node_of(output) is not None
            op.weighted = any(s is None and t.numel() > 1 for t, s in zip(call.tensors, call.sources, strict=True))
            if total is not None and not math.isfinite(total) and not written:
                unknown = [tensor for tensor, source in zip(call.tensors, call.sources, strict=True) if source is None]
                op.bad_input = any(not math.isfinite(probes.total(tensor) or 0.0) for tensor in unknown)
            op.rewrap = name in ops.CONSTRUCTORS
            op.in_function = private.in_custom_function()
            if not op.graph:
                op.cut(self._gap(name, output))
            elif name in ops.FLAT:
                op.cut(Gap("zero", name))
            self._note_roles(call, op)
            self._note_update(call, op, past)
        lineage.record(output, op, call.first_node, written)
        if not written and probes.is_trainable_leaf(output):
            lineage.new_leaf(output)

    def _gap(self, name: str, output: Tensor) -> Gap:
        if not torch.is_grad_enabled() and not (name in ops.CUTS and private.in_custom_function()):
            return self._events.disabled_gap()
        if name in ops.CUTS or (output.is_floating_point() and "." in name):  # an extension has a qualified name
            return Gap("cut", name)
        return Gap("discrete", str(output.dtype).removeprefix("torch.") if name in ("to", "type") else name)

    def _where(self, call: Call) -> Where:
        """An activation inside `nn.Sequential` is changed where it was built; no line of the user's calls it."""
        frame = call.caller
        if frame is not None and call.spec.name not in ops.LAYERS and _in_torch_layer(frame):
            outer = frame.f_back
            while outer is not None and outer.f_code.co_name != "forward" and _in_torch_layer(outer):
                outer = outer.f_back
            if outer is not None and outer.f_code.co_qualname == "Sequential.forward":
                built = self._registry.modules.get(frame.f_locals.get("self"))
                if built is not None and built.stack and built.library is None:
                    return built
        return sites.here()

    def _note_roles(self, call: Call, op: Op) -> None:
        """Tell data that asks for a gradient, such as a PINN's coordinates, from a weight."""
        for source in call.sources:
            if source is not None and source.weight is not None:
                source.weight.record.read = True
        name, data = call.spec.name, []
        if name in ops.LAYERS:
            op.layered, op.raw = True, 0
            data = call.sources[:1] if name != "addmm" and len(call.sources) > 1 and call.sources[1] else []
        elif name.endswith("_loss") and call.sources[0] and call.sources[0].layered:
            data = call.sources[1:2]
        for source in data:
            if source is not None and source.raw and not source.layered:
                for weight in self._lineage.weights_in(source.raw):
                    weight.record.input_like = not weight.record.declared

    def _note_update(self, call: Call, op: Op, past: Op | None) -> None:
        """Follow gradients into hand-written updates."""
        name = op.name
        if past is not None and (owner := past.is_gradient_of) is not None:
            op.is_gradient_of = owner
            if op.total == 0:
                self._pulse.clearing(op.where)
            elif any(tensor.numel() > 1 for tensor in call.tensors[1:]):
                owner.external = True
        elif len(op.parents) == 1 and name in ops.RESCALES:
            op.update_of = op.parents[0].update_of
            op.is_gradient_of = op.parents[0].is_gradient_of if name in ("data", "detach") else None
        if name in ops.UPDATES and op.gradient_of and not op.is_gradient_of:
            for parent in op.parents:
                mask = parent.reads if parent.weight is None else self._lineage.bit(parent.weight)
                if not parent.gradient_of and mask.bit_count() == 1 and mask & op.gradient_of:
                    op.update_of = next(self._lineage.weights_in(mask))
                    op.update_of.record.copy_updated_at = op.site()

    def _note_drawn(self, call: Call, output: Tensor) -> None:
        drawn, name = self._registry.drawn, call.spec.name
        if name in ops.RANDOM:
            where = sites.here()
            if where.stack and where.library is None and where.within(*CONSTRUCTORS) and probes.address(output):
                drawn[output.untyped_storage()] = where
        elif drawn and name in ops.RESCALES and call.tensors and all(map(probes.address, [output, call.tensors[0]])):
            if all(other.numel() == 1 for other in call.tensors[1:]):
                if (origin := drawn.get(call.tensors[0].untyped_storage())) is not None:
                    drawn[output.untyped_storage()] = origin

    def _gradient(self, call: Call, result: Any) -> None:
        weight = self._registry.weights.get(call.tensors[0])
        if weight is None:
            return
        weight.gradient_read = True
        if call.spec.assigns:
            self._pulse.gradient_assigned(weight, call.args[1])
        elif isinstance(result, Tensor) and call.sources[0] is not None:
            op = self._lineage.new("grad", sites.here(), call.sources[:1])
            op.graph = result.grad_fn is not None
            if not op.graph:
                op.cut(Gap("cut", "grad"))
            op.gradient_of, op.is_gradient_of, op.raw = self._lineage.bit(weight), weight, 0
            op.numel, op.total = result.numel(), probes.largest(result)
            self._lineage.values[result] = op

    def _requires_grad(self, call: Call) -> None:
        tensor = call.tensors[0]
        weight = self._registry.weights.get(tensor)
        if weight is not None:
            self._events.trainability_set(tensor, weight)
        elif tensor.requires_grad and probes.node_of(tensor) is None:
            self._lineage.new_leaf(tensor)
        elif call.spec.assigns and (owner := self._aliases.owner(tensor)) is not None:
            owner.record.attempt = Attempt("requires_grad", False, "alias", sites.here().site())

    def _write_to_weight(self, call: Call, target: Tensor) -> bool:
        weight = self._registry.weights.get(target)
        if weight is None or not target.is_leaf:
            weight = self._aliases.written_through(target)
        if weight is None or weight.record.standing == "random":
            return False
        weight.updates += 1
        sources = [source for source in call.sources[1:] if source is not None]
        if call.spec.assigns and self._aliases.owner(call.tensors[-1]) is weight:
            return True  # the last third of `p.data -= x`
        if any(source.gradient_of for source in sources):
            self._hand_update(weight, sources)
        elif not self.in_step or call.spec.name.startswith("clamp"):  # in a hook on the step
            self._other_write(call, target, weight, sources)
        return True

    def _hand_update(self, weight: Weight, sources: list[Op]) -> None:
        weight.record.updated_at = sites.here().site()
        op = next(source for source in sources if source.gradient_of)
        while op.is_gradient_of is None and any(parent.gradient_of for parent in op.parents):
            op = next(parent for parent in reversed(op.parents) if parent.gradient_of)
        if op.is_gradient_of is weight and not self.in_step:
            self._pulse.updated_by_hand(weight, empty=op.total == 0)

    def _other_write(self, call: Call, target: Tensor, weight: Weight, sources: list[Op]) -> None:
        name, record, where = call.spec.name, weight.record, sites.here()
        if name in ("zero", "constant", "fill", "copy", "data", "mul") and probes.largest(target) == 0:
            record.zeroed_at = where.site()
        if name == "data" and not record.reached and target.dtype in (torch.float16, torch.bfloat16):
            record.converted_at = where.site()
        self._lineage.overwrite(weight, sources, where)
        if not record.reached:
            return
        replaces = name in ops.OVERWRITES or name in ("data", "setitem")
        record.written_at, record.write_op = where.site(), name
        record.write_keeps_value = not replaces or _reads_now(sources, weight)
        if replaces and record.write_keeps_value:
            record.write_op = sources[0].name
        weight.redrawn |= name in ops.RANDOM and target.shape == record.shape

    def gradients_returned(self, outputs: list[Tensor], inputs: list[Tensor], results: Any) -> None:
        """`autograd.grad` is an op too: without `create_graph` its results are constants."""
        lineage = self._lineage
        parents = [source for output in outputs if (source := lineage.source(output)) is not None]
        for tensor, result in zip(inputs, results, strict=False):
            if isinstance(result, Tensor):
                op = lineage.new("autograd.grad", sites.here(), parents)
                op.graph = result.grad_fn is not None
                if not op.graph:
                    op.cut(Gap("cut", "autograd.grad"))
                op.numel, op.total = result.numel(), probes.total(result)
                if (weight := self._registry.weights.get(tensor)) is not None and not weight.record.input_like:
                    op.gradient_of = lineage.bit(weight)
                if weight is not None:
                    weight.gradient_read = True
                lineage.values[result] = op


def _reads_now(sources: list[Op], weight: Weight) -> bool:
    """Whether a value was computed from the weight as it is, and not from a copy of some steps ago."""
    waiting, seen = list(sources), set()
    while waiting:
        op = waiting.pop()
        if op.weight is weight:
            return True
        if op.time >= weight.reached_time and op.serial not in seen:
            seen.add(op.serial)
            waiting += op.parents
    return False


def _in_torch_layer(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LAYERS_FOLDER)
