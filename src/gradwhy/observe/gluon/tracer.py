"""What each traced op means for the dataflow, whether it ran by itself or as a node of a cached graph."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mxnet import autograd, context, gluon, nd

from gradwhy.evidence import Blocker
from gradwhy.observe.gluon import arrays, measure, monitor, ops, variables
from gradwhy.observe.gluon.arrays import Array, arrays_in
from gradwhy.observe.gluon.collectors.aliases import Aliases
from gradwhy.observe.gluon.collectors.events import Events
from gradwhy.observe.gluon.graphs import Graphs, where_of_op
from gradwhy.observe.gluon.store_race import StoreRace
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import MEMORY, Gap, Op
from gradwhy.observe.trace.effects import Effects
from gradwhy.observe.trace.lineage import PLAIN
from gradwhy.observe.weak import WeakIdMap

NOISE = 1e-3  # MKL-DNN's logarithm of 1, and its gradient, are not quite 0
MAX_UNREAD = 1000
BACKWARD_OUTPUT = re.compile(r"(.+)_backward_(\d+|output)")
_FIRST_OUTPUT = re.compile(r"(.+)_(output0?|0)")

Arrays = Sequence[Array]
Sources = list[Op | None]  # of an op's operands; None for one that no weight had a part in


@dataclass
class Detail:
    """What following a backward needs to know about a recorded op."""

    inputs: Sources
    constant: bool = False  # all of its result is one value
    node: str = ""
    zero: Array | None = None  # the leaf of its probe


@dataclass
class Summary:
    total: float | None = None
    numel: int = 1
    constant: bool = False
    dimensions: int = 2
    largest: float = math.inf


def summary_of(array: Array) -> Summary:
    values = measure.values_of(array)
    if values is None:
        return Summary(numel=arrays.size(array))
    low, high = float(values.min()), float(values.max())
    return Summary(measure.total_of(values), values.size, values.size > 1 and low == high, values.ndim, max(-low, high))


class Tracer:
    def __init__(self, loop: Loop, events: Events, aliases: Aliases, graphs: Graphs, race: StoreRace) -> None:
        self._loop, self._registry, self._lineage = loop, loop.registry, loop.lineage
        self._events, self._aliases, self._graphs, self._race = events, aliases, graphs, race
        self._effects = Effects(loop.lineage, loop.tracker)
        self.allowance = self.traced = 0
        self.probing = False  # costs memory and time, so only while a gradient is zero, faint or not finite
        self._has_convolutions = False
        self.made_at: WeakIdMap[CallStack] = WeakIdMap()  # arrays that no weight had a part in, and may become one
        self.depth = 0  # of calls whose inner ops are no business of the trace's
        self._passed: WeakIdMap[bool] = WeakIdMap()
        self.details: dict[Op, Detail] = {}
        # From inside cached ops. Nodes can share a name, as those of a block that is called twice do.
        self._heard_forward: defaultdict[str, deque[Summary]] = defaultdict(deque)
        self.heard_backward: dict[tuple[str, int], float] = {}
        self._unread: deque[tuple[Op, Array, list[Array]]] = deque(maxlen=MAX_UNREAD)
        self.on_backward_output: Callable[[str, Array], None] = lambda name, array: None

    def next_backward(self) -> None:
        oldest = self._loop.evidence.time - MEMORY if self.allowance else math.inf
        self.details = {op: detail for op, detail in self.details.items() if op.time > oldest}
        self._heard_forward, self.heard_backward = defaultdict(deque), {}
        self._unread.clear()
        if not self.allowance:
            monitor.leave(self.hear)

    def source(self, array: Array) -> Op | None:
        """The op that made an array, or None if no weight had a part in it."""
        lineage, variable = self._lineage, variables.find(array)
        if variable is not None and not (self._passed.get(array.handle)):
            if autograd.is_recording():
                variable.predicting = variable.predicting is not False and not autograd.is_training()
            return lineage.leaf(variable, self._registry.add(variable))
        if (weight := self._gradient_owner(array)) is not None:
            leaf = lineage.leaf(self._registry.weights.at(weight.key), weight)
            return self._effects.gradient_read(leaf, weight, False, arrays.size(array), measure.largest(array))
        known = lineage.values.get(array.handle)
        if known is None:
            total = self._summary(array).total if lineage.has_exits else None
            known = lineage.values[array.handle] = lineage.guess(total, arrays.size(array), arrays=True) or PLAIN
        return None if known is PLAIN else known

    def _summary(self, array: Array) -> Summary:
        if self._race.trainers:
            return Summary(numel=arrays.size(array), dimensions=array.ndim)
        return summary_of(array)

    def _note_data(self, op: Op, output: Array | None, data: Iterable[Array]) -> None:
        """`data` are its operands that no weight had a part in."""
        if self._race.trainers and output is not None:
            self._unread.append((op, output.detach(), list(data)))
        elif not math.isfinite(op.total or 0.0):
            op.bad_input = any(not math.isfinite(summary_of(array).total or 0.0) for array in data)

    def read_late(self) -> None:
        """The results that could not be waited for during the race."""
        while self._unread:
            op, output, data = self._unread.popleft()
            summary = summary_of(output)
            op.total = summary.total
            if op in self.details:
                self.details[op].constant = summary.constant
            self._note_data(op, None, data)

    def _gradient_owner(self, array: Array) -> Weight | None:
        return self._events.weight_of(variables.find_by_gradient(array))

    def _op(self, name: str, where: CallStack | None, sources: Sources, summary: Summary) -> Op | None:
        self.allowance -= 1
        self.traced += 1
        self._has_convolutions |= name.startswith(("conv", "pooling"))
        sources = [] if name in ops.SHAPE_ONLY else sources[:1] if name in ops.FIRST_ONLY else sources
        parents = [source for source in sources if source is not None]
        if not parents and math.isfinite(summary.total or 0.0):
            return None
        op = self._lineage.new(name, where, parents)
        op.numel, op.total, op.graph = summary.numel, summary.total, autograd.is_recording()
        op.weighted = len(parents) < len(sources)
        if not op.graph:
            op.cut(self._events.disabled_gap() if op.joined else Gap("disabled", ""))
        elif name == "log_softmax" and summary.largest < NOISE:  # over one element
            op.cut(Gap("zero", name))
        elif (gap := ops.gap_of(name)) is not None:
            op.cut(gap)
        if op.graph:
            self.details[op] = Detail(sources, summary.constant)
        self._effects.note_roles(op, sources)
        self._lineage.note_made(op, could_be_loss=summary.dimensions < 2)
        return op

    # Eager ops

    def invoked(self, handle: int, inputs: Arrays, attributes: dict[str, Any], out: Any, result: Any) -> Any:
        """Returns what to pass on in the result's place."""
        name = ops.plain_name(ops.operator_at(handle), attributes)
        sources = [self.source(array) for array in inputs]
        if len(inputs) > 1 and name in vocabulary.COMPARISONS:
            self._aliases.compared(inputs[0], inputs[1])
        sources += self._from_number(name, attributes.get("scalar"))
        for output in arrays_in(result):
            if out is None or not self._write_to_weight("copy" if name == "clone" else name, output, sources):
                op = self._output(name, output, inputs, sources, written=out is not None)
                if op is not None:
                    op.exponent = ops.exponent_of(ops.operator_at(handle), attributes)
                    if output is result and out is None:
                        return self._probed(output, op)
        return result

    def _output(self, name: str, output: Array, inputs: Arrays, sources: Sources, written: bool = False) -> Op | None:
        summary, owner = self._summary(output), self._gradient_owner(output)
        past = self.source(output) if written and owner else None
        name = "sample" if name == "log_prob" and not arrays.is_float(output) else name  # the draw that comes with it
        where = where_of_op(name, self._registry)
        op = self._op(name, where, sources, summary)
        if op is None and not written:
            self.made_at[output.handle] = where
        if op is not None:
            unknown = (array for array, source in zip(inputs, sources, strict=False) if source is None)
            self._note_data(op, output, () if written else unknown)
            self._effects.note_update(op, past, mixes=False)
        elif owner is not None and summary.total == 0:
            self._loop.tracker.clearing()
        self._note_drawn(name, output, inputs)
        self._lineage.values[output.handle] = op or PLAIN
        return op

    def _probed(self, output: Array, op: Op) -> Array:
        # Around convolutions MKL-DNN keeps arrays in layouts of its own. A probe would change those, and so the bits.
        unsafe = output.ndim > 2 and self._has_convolutions
        if not (self.probing and op.joined) or unsafe or not arrays.can_probe(output):
            return output
        output, self.details[op].zero = arrays.probe(output)
        self._lineage.values[output.handle] = op
        return output

    def passed_on(self, array: Array, leaf: Op) -> Op:
        """A weight's stand-in, as the result of an op."""
        op = self._lineage.values[array.handle] = self._lineage.new("use", sites.here(), [leaf])
        op.graph, op.numel, self.details[op], self._passed[array.handle] = True, leaf.numel, Detail([leaf]), True
        return op

    def _from_number(self, name: str, value: object) -> Sources:
        """A Python number that may have come out of an array."""
        lineage = self._lineage
        if name in vocabulary.ARITHMETIC and lineage.has_exits and isinstance(value, float | np.floating):
            if not float(value).is_integer() and lineage.is_fresh(value):
                return [op] if (op := lineage.guess(float(value), 1, arrays=False)) else []
        return []

    def _note_drawn(self, name: str, output: Array, inputs: Arrays) -> None:
        drawn = self._registry.drawn
        if name in vocabulary.RANDOM:
            if (where := sites.here()).library is None and where.within("__init__"):
                drawn[output.handle] = where
        elif len(inputs) == 1 and name in vocabulary.RESCALES and (origin := drawn.get(inputs[0].handle)):
            drawn[output.handle] = origin

    def viewed(self, name: str, array: Array, result: object) -> None:
        """Reshaping and indexing may run no op."""
        for output in arrays_in(result):
            if self._lineage.values.get(output.handle) is None and output is not array:
                if name == "same" and (variable := variables.find(array)) is not None:
                    variables.stand_in(output, variable)
                elif name == "same":
                    self._lineage.values[output.handle] = self.source(array) or PLAIN
                else:
                    self._output(name, output, [array], [self.source(array)])

    def applied(self, name: str, inputs: Sequence[object], result: Any) -> Any:
        """A whole function counts as one op. Returns what to pass on in the result's place."""
        given = arrays_in(inputs)
        sources = [self.source(array) for array in given]
        for output in arrays_in(result):
            op = self._output(name, output, given, sources)
            if op is not None and output is result:
                return self._probed(output, op)
        return result

    def detached(self, array: Array, result: Array) -> None:
        source = self.source(array)
        op = self._lineage.values[result.handle] = self._cut("detach", source) if source else PLAIN
        if source is not None:
            op.update_of, op.is_gradient_of = source.update_of, source.is_gradient_of

    def _cut(self, name: str, source: Op) -> Op:
        op = self._lineage.new(name, sites.here(), [source])
        op.cut(Gap("cut", name))
        op.numel, op.total = source.numel, source.total
        return op

    def left(self, array: Array, values: Any) -> None:
        if (source := self.source(array)) is not None and values.dtype.kind == "f":
            name = "asscalar" if values.size == 1 else "asnumpy"
            self._lineage.exit(name, source, values.size, measure.total_of(values))

    def filled(self, array: Array) -> None:
        """From numpy."""
        if not self._write_to_weight("copy", array, []):
            self._lineage.values.pop(array.handle)
            self.made_at[array.handle] = sites.here()

    def becoming_leaf(self, array: Array, variable: Variable, past: Op | None) -> None:
        """`attach_grad` on a result starts a new graph there."""
        if past is not None:
            op = self._lineage.values[variable] = self._cut("attach_grad", past)
            op.update_of = past.update_of
        else:
            self._registry.add(variable, self.made_at.get(array.handle))
        self._lineage.new_leaf(variable)

    def gradients_returned(self, outputs: list[Array], inputs: list[Array], results: list[Array], graph: bool) -> None:
        parents = [source for output in outputs if (source := self.source(output)) is not None]
        for array, result in zip(inputs, results, strict=False):
            weight, summary = self._events.weight_of(variables.find(array)), summary_of(result)
            op = self._effects.gradient_returned(parents, weight, graph, summary.numel, summary.total)
            self._lineage.values[result.handle] = op

    def _write_to_weight(self, name: str, target: Array, sources: Sources) -> bool:
        weight = self._events.weight_of(variables.find(target))
        if weight is None or weight.record.registration == "random":
            return False
        weight.updates += 1
        others = [source for source in sources if source is not None and source.weight is not weight]
        if any(source.gradient_of for source in others):
            self._effects.hand_update(weight, others, in_step=False)
            return True
        if measure.largest(target) == 0:
            weight.record.zeroed_at = sites.here().site()
        self._aliases.written(weight, others)
        self._effects.other_write(name, weight, others, whole=True)
        return True

    # Cached ops

    def hear(self, name: str, array: Array) -> None:
        self._loop.guard.run(self._hear, name, array)

    def _hear(self, name: str, array: Array) -> None:
        if (match := BACKWARD_OUTPUT.fullmatch(name)) is not None:
            self.on_backward_output(name, array)
            key, size = (match[1], int(match[2]) if match[2].isdigit() else 0), measure.largest(array)
            if size is not None and not self.heard_backward.get(key, -1.0) >= size:
                self.heard_backward[key] = size
        elif self._loop.backward is None and (match := _FIRST_OUTPUT.fullmatch(name)) is not None:
            self._heard_forward[match[1]].append(summary_of(array))

    def before_cached(self, block: gluon.HybridBlock) -> nd.CachedOp:
        """Returns the cached op to call."""
        self._heard_forward.clear()
        if not autograd.is_recording() or self._race.refresh():
            return block._cached_op
        # A static twin doubles the memory, and lacks the state in which an RNN, or a GPU's Dropout, keeps its seed.
        stateless = not any(node.op in ops.STATEFUL for node in self._graphs.of(block).nodes)
        return monitor.listen(self.hear, block, static_too=self.probing and stateless and not context.num_gpus())

    def after_cached(self, block: gluon.HybridBlock, inputs: Arrays, result: object) -> None:
        graphs, outputs = self._graphs, arrays_in(result)
        graph, call = graphs.of(block), sites.here()
        given = dict(zip(graph.inputs, inputs, strict=True))
        results = dict(zip(graph.heads, outputs, strict=True))
        summaries = {head: self._summary(output) for head, output in results.items()}
        made: Sources = []
        for index, node in enumerate(graph.nodes):
            if (drawn := graphs.drawn.get(node.name)) is not None:
                made.append(self._lineage.leaf(drawn, self._registry.add(drawn)))
            elif not node.op:
                made.append(self.source(given[node.name]))
            else:
                heard = self._heard_forward.get(node.name)
                summary = heard.popleft() if heard else summaries.get(index) or Summary(numel=2)
                op = self._op(node.op, node.called_from(call), [made[entry] for entry in node.inputs], summary)
                if op is not None:
                    op.exponent = node.exponent
                    data = (given.get(graph.nodes[entry].name) for entry in node.inputs if made[entry] is None)
                    self._note_data(op, results.get(index), (array for array in data if array is not None))
                    if op.graph:
                        op.node, self.details[op].node = node.name if node.stored else "", node.name
                made.append(op)
        for head, output in zip(graph.heads, outputs, strict=True):
            self._lineage.values[output.handle] = made[head] or PLAIN
        for parameter in block.collect_params().values() if graph.dropped and autograd.is_recording() else ():
            weight = self._events.weight_of(variables.of_parameter(parameter))
            if weight is not None and parameter.name in graph.dropped and not weight.record.reaches_loss:
                blocker = Blocker("dropped", "", graph.dropped[parameter.name].site() or call.site(), exact=False)
                weight.block(blocker, self._loop.evidence.time)
