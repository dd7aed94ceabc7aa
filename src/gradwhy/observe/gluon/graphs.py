"""The graph of a hybridized block or a SymbolBlock, and the line that made each of its nodes."""

import itertools
import json
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

from mxnet import gluon, symbol

from gradwhy.observe.gluon import measure, ops
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.registry import Registry
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack, Position
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.weak import WeakIdMap

MAX_LOOSE_NODES = 100_000


class Within(CallStack):
    """The frames inside a block. The rest of the stack differs from call to call."""


class Node(NamedTuple):
    name: str
    op: str  # empty for an input
    inputs: list[int]
    where: CallStack | None
    stored: bool  # its line only loaded it, or is not known
    exponent: float | None

    def called_from(self, call: CallStack) -> CallStack:
        return CallStack(self.where.stack + call.stack) if isinstance(self.where, Within) else self.where or call


class Graph(NamedTuple):
    nodes: list[Node]
    heads: list[int]
    inputs: list[str]  # in the order in which the cached op takes them
    dropped: dict[str, CallStack]  # inputs that only went into results that are not in the graph, and the last of those


class _Made(NamedTuple):
    name: str
    where: CallStack
    inputs: list[str]


def _nodes(graph: symbol.Symbol) -> tuple[list[Any], list[int]]:
    document = json.loads(graph.tojson())
    return document["nodes"], [head[0] for head in document["heads"]]


def where_of_op(name: str, registry: Registry) -> CallStack:
    """An activation that a stock layer runs is changed where that layer was built."""
    for frame in sites.frames() if name not in vocabulary.LAYERS else ():
        if sites.kind_of(frame.f_code.co_filename) != sites.FRAMEWORK:
            break
        if frame.f_code is measure.BLOCK_CALL:
            block = frame.f_locals["self"]
            built = None if isinstance(block, gluon.loss.Loss) else registry.modules.get(block)
            if built is not None and built.site() is not None and built.library is None:
                return built
            break
    return sites.here()


class Graphs:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._building: list[tuple[list[Position], list[_Made]]] = []  # with the line that calls the block
        self._built: WeakIdMap[list[_Made]] = WeakIdMap()  # by block
        self._loose: dict[str, tuple[CallStack, bool]] = {}  # made outside `hybrid_forward`, or loaded
        self._graphs: WeakIdMap[tuple[Any, Graph]] = WeakIdMap()
        self.drawn: weakref.WeakValueDictionary[str, Variable] = weakref.WeakValueDictionary()

    def begin(self, block: gluon.HybridBlock, *_: object) -> object:
        if block._cached_graph:
            return None
        self._building.append((sites.here().stack[:1], []))
        return block

    def end(self, block: gluon.HybridBlock, *_: object) -> None:
        self._built[block] = self._building.pop()[1]

    def made(self, handle: int, args: Any, kwargs: Any, keys: list[str], values: Any, name: str, *_: object) -> None:
        op = ops.plain_name(ops.operator_at(handle), dict(zip(keys, values, strict=True)))
        where = where_of_op(op, self._registry)
        if self._building:
            inputs = [value.name for value in (*(args or ()), *(kwargs or {}).values())]
            caller, made = self._building[-1]
            inner = list(itertools.takewhile(lambda position: position not in caller, where.stack))
            made.append(_Made(name, Within(inner) if len(inner) < len(where.stack) else where, inputs))
        elif len(self._loose) < MAX_LOOSE_NODES:
            self._loose[name] = where, False

    def loaded(self, _: object, graph: symbol.Symbol, error: BaseException | None) -> None:
        if error is None:
            self._loose.update(dict.fromkeys((node["name"] for node in _nodes(graph)[0]), (sites.here(), True)))

    def is_drawn(self, value: symbol.Symbol) -> bool:
        return any(ops.plain_name(node["op"], {}) in vocabulary.RANDOM for node in _nodes(value)[0])

    def of(self, block: gluon.HybridBlock) -> Graph:
        source = block._cached_graph[1]
        known = self._graphs.get(block)
        if known is None or known[0] is not source:
            known = self._graphs[block] = source, self._read(block, source)
        return known[1]

    def _read(self, block: gluon.HybridBlock, source: symbol.Symbol) -> Graph:
        found, heads = _nodes(source)
        lines: defaultdict[str, list[CallStack]] = defaultdict(list)  # a shared child repeats its names
        present, sources, dropped = {node["name"] for node in found}, dict[str, set[str]](), dict[str, CallStack]()
        for made in self._built.get(block) or ():
            lines[made.name].append(made.where)
            if made.name not in present:
                sources[made.name] = {name for given in made.inputs for name in sources.get(given, [given])} - present
                dropped |= dict.fromkeys(sources[made.name], made.where)
        built = self._registry.modules.get(block) if isinstance(block, gluon.SymbolBlock) else None
        nodes = []
        for node in found:
            name = node["name"]
            where, stored = (lines[name].pop(0), False) if lines.get(name) else self._loose.get(name, (built, True))
            op = "" if node["op"] == "null" else ops.plain_name(node["op"], node.get("attrs", {}))
            exponent = ops.exponent_of(node["op"], node.get("attrs", {}))
            nodes.append(Node(name, op, [entry[0] for entry in node["inputs"]], where, stored, exponent))
        return Graph(nodes, heads, source.list_inputs(), dropped)
