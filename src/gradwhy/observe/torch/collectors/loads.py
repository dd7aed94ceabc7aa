"""Follows values into the weights, and notes the loads that leave weights as they were."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwhy.evidence import Site
from gradwhy.evidence.loads import Loads, Mismatch
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import private
from gradwhy.observe.torch.calls import Call, OpHooks
from gradwhy.observe.torch.collectors import keys
from gradwhy.observe.torch.collectors.heads import NewHeads
from gradwhy.observe.torch.collectors.origins import Load, Origin, Origins, is_untouched
from gradwhy.observe.torch.collectors.resets import Resets
from gradwhy.observe.torch.collectors.twins import Twins
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.weak import WeakIdMap

MAX_RECORDS = 16
ROUTINE = 4  # complete loads into one module, after which more are not looked into: a target network's, for one
ALIASES = ("data", "detach", "view", "view_as", "t", "T", "getitem", "narrow", "select")
COPIES = ("copy", "data", "set", "setitem")

Tensors = dict[str, Tensor]


class _File(NamedTuple):
    site: Site | None
    shapes: keys.Shapes
    time: int


class _Loading(NamedTuple):
    module: nn.Module
    state: object
    own: set[str]  # keys whose tensor is the very weight that it is loaded into


class LoadsCollector(Collector):
    def __init__(self, loop: Loop, op_hooks: OpHooks) -> None:
        self._loop = loop
        self._loads = loop.evidence.loads = Loads()
        self._origins: Origins = Origins()
        self._mismatches: dict[Hashable, Mismatch] = {}
        self._landed: WeakIdMap[int] = WeakIdMap()  # by a checkpoint's memory, when a load last used it
        self._spare: WeakIdMap[list[Mismatch]] = WeakIdMap()  # and the loads that could not
        self._file: _File | None = None
        self._in_load = False
        self._repeats: WeakIdMap[int] = WeakIdMap()  # by module, complete loads in a row
        self._resets = Resets(loop, self._loads, self._origins)
        self._heads = NewHeads(loop, self._loads, self._origins)
        self._twins = Twins(
            loop, self._loads, self._origins, lambda: file.site if (file := self._unused_file()) else None
        )
        op_hooks.after(vocabulary.OVERWRITES | {"data", "setitem"}, self._written)
        op_hooks.after(vocabulary.LAYERS, self._layer_ran)

    def install(self) -> None:
        guard = self._loop.guard
        guard.wrap(nn.Module, "load_state_dict", self._loading, self._loaded)
        guard.wrap(nn.Module, "__setstate__", after=self._copied)
        guard.wrap(torch, "load", after=self._read)
        guard.patches.set(torch.serialization, "load", torch.load)  # pickle finds a function by its home module
        self._twins.install()

    def after_backward(self, backward: Backward) -> None:
        self._resets.judge()
        if backward.loss is not None:
            self._heads.examine(backward.loss, backward.ops)
            self._twins.survey()
            self._twins.examine(backward.loss, backward.ops)

    def optimizer_built(self) -> None:
        self._heads.ask_for_trace()

    def bring_up_to_date(self, final: bool) -> None:
        self._twins.bring_up_to_date(final)

    # Loading

    def _read(self, _: object, result: object, error: BaseException | None) -> None:
        tensors = max([keys.tensors_of(result), *keys.entries_of(result).values()], key=len)
        if any(key.endswith("weight") for key in tensors):
            self._file = _File(sites.here().site(), keys.shapes_of(tensors), self._loop.evidence.time)

    def _unused_file(self) -> _File | None:
        """A checkpoint that has been read, with no load and no training since."""
        return self._file if self._file and self._file.time == self._loop.evidence.time else None

    def _copied(self, args: tuple[Any, ...], *_: object) -> None:
        for tensor in private.own_parameters(args[0]).values():
            if tensor is not None and (weight := self._loop.registry.weights.get(tensor)) is not None:
                self._origins.setdefault(weight, Origin("copied"))

    def _loading(self, *args: Any, **kwargs: Any) -> _Loading:
        state = argument(args, kwargs, 1, "state_dict")
        self._in_load = True
        if self._is_routine(args[0]):
            return _Loading(args[0], state, set())
        given = keys.tensors_of(state)
        return _Loading(args[0], state, {name for name, tensor in _named(args[0]) if _is_same(tensor, given.get(name))})

    def _is_routine(self, module: nn.Module) -> bool:
        return (self._repeats.get(module) or 0) >= ROUTINE

    def _loaded(self, loading: _Loading, result: Any, error: BaseException | None) -> None:
        self._in_load = False
        complete = error is None and not loading.own and not getattr(result, "missing_keys", None)
        if complete and self._is_routine(loading.module):
            self._file = None
            return
        self._repeats[loading.module] = (self._repeats.get(loading.module) or 0) + 1 if complete else 0
        named, given = dict(_named(loading.module)), keys.tensors_of(loading.state)
        if error is None:  # a hook may have renamed keys, so torch's own account counts
            missing, unexpected = set(getattr(result, "missing_keys", ())), getattr(result, "unexpected_keys", ())
        else:
            shapes = keys.shapes_of(given)
            missing = {name for name, shape in keys.shapes_of(named).items() if shapes.get(name) != shape}
            unexpected = [key for key in given if key not in named]
        filled = {name: tensor for name, tensor in named.items() if name not in missing and name not in loading.own}
        if len(filled) < len(named) and issubclass(type(loading.state), dict):
            spare = {key: given[key] for key in unexpected if key in given}
            self._note_mismatch(named, filled, spare, loading.state, raised=error is not None)
        if filled:
            self._note_filled(filled, given)

    def _note_filled(self, filled: Tensors, given: Tensors) -> None:
        loop, where = self._loop, sites.here()
        weights = [loop.registry.add(tensor) for tensor in filled.values()]
        first_time = any(not weight.record.reached and not self._is_loaded(weight) for weight in weights)
        self._replace(weights, Origin("loaded", Load(where)))
        for name in filled:
            self._note_landed(given.get(name))
        self._loads.any_matched, self._file = True, None
        if first_time:
            loop.wake(CallStack(where.stack))  # only a trace shows an initialiser at work

    def _is_loaded(self, weight: Weight) -> bool:
        return (origin := self._origins.get(weight)) is not None and origin.kind == "loaded"

    def _replace(self, weights: list[Weight], origin: Origin) -> None:
        """They have been given other values, which makes up for a load that missed them since they last trained."""
        for weight in weights:
            self._origins[weight] = origin
        for record in self._loads.mismatches:
            if mended := {weight.record.id for weight in weights if weight.reached_time <= record.time}:
                record.missed = [number for number in record.missed if number not in mended]
                record.same_shape = [number for number in record.same_shape if number not in mended]

    def _note_mismatch(self, named: Tensors, filled: Tensors, spare: Tensors, state: object, raised: bool) -> None:
        where, add, time = sites.here(), self._loop.registry.add, self._loop.evidence.time
        entries = {} if filled or spare else keys.entries_of(state)
        inside = max(entries, key=lambda key: len(named.keys() & entries[key]), default="")
        spare, done = entries.get(inside, spare), set(map(id, filled.values()))
        unused, read_at = keys.shapes_of(spare), None
        left = {name: tensor for name, tensor in named.items() if id(tensor) not in done}
        if not (unused or filled) and where.library is None and (file := self._unused_file()):
            # A filter that keeps the keys that the model has may have let none through.
            unused, read_at = {key: shape for key, shape in file.shapes.items() if key not in named}, file.site
            left = {name: tensor for name, tensor in left.items() if is_untouched(self._origins, add(tensor))}
        missed, place = keys.shapes_of(left), (where.path, len(named), next(iter(named)))
        if not (unused and missed) or (place not in self._mismatches and len(self._mismatches) >= MAX_RECORDS):
            return
        renaming = keys.best_renaming(unused, missed)
        memories = [memory for memory in map(keys.memory, spare.values()) if memory is not None]

        def numbers(names: Iterable[str]) -> list[int]:
            return list(dict.fromkeys(add(named[name]).record.id for name in names))

        record = self._mismatches[place] = Mismatch(
            where.site(),
            time,
            weights=len(named),
            keys=len(unused) if inside or read_at else len(keys.tensors_of(state)),
            matched=len(filled),
            unused=len(unused),
            missed=numbers(missed),
            same_shape=numbers(keys.same_shape(unused, missed, renaming)),
            landed=sum(self._landed.get(memory) == time for memory in memories),
            first_matched=next(iter(named)) in filled,
            key=keys.shown(next(iter(unused))),
            name=keys.shown(next(iter(missed))),
            renaming=renaming,
            inside=keys.shown(inside),
            raised=raised,
            read_at=read_at,
        )
        self._loads.mismatches = list(self._mismatches.values())
        for memory in memories:
            self._spare[memory] = [*(self._spare.get(memory) or [])[-MAX_RECORDS:], record]

    def _note_landed(self, tensor: Tensor | None) -> None:
        if (memory := keys.memory(tensor)) is not None:
            time = self._landed[memory] = self._loop.evidence.time
            for record in self._spare.pop(memory) or ():
                record.landed += record.time == time

    # Traced ops

    def _layer_ran(self, call: Call, *_: object) -> None:
        for tensor, source in zip(call.tensors, call.sources, strict=True):
            if source is not None and source.weight is not None:
                if (origin := self._origins.get(source.weight)) is not None and origin.load is not None:
                    origin.load.used = True
                self._twins.layer_ran(tensor, source.weight)
                break

    def _written(self, call: Call, *_: object) -> None:
        if call.target is None or self._in_load or not call.sources or not (weight := _weight_behind(call.sources[0])):
            return
        if (tensor := self._loop.registry.weights.at(weight.key)) is None:
            return
        whole = call.target.numel() == tensor.numel() and call.spec.name != "setitem"
        by_initialiser = call.caller is not None and call.caller.f_code.co_filename == nn.init.__file__
        if call.spec.name in vocabulary.RANDOM or by_initialiser:
            if whole:
                self._resets.drawn(tensor, weight)
                self._repeats.clear()
        elif call.spec.name in COPIES and len(call.tensors) > 1 and (whole or not self._is_loaded(weight)):
            if not any(source and source.reads & self._loop.lineage.bit(weight) for source in call.sources[1:]):
                self._replace([weight], Origin("copied"))


def _named(module: nn.Module, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """As `named_parameters`, which a subclass may override, and with a tied weight under each of its names."""
    yield from ((prefix + name, t) for name, t in private.own_parameters(module).items() if t is not None)
    for name, child in private.own_children(module).items():
        if child is not None and id(child) not in above:
            yield from _named(child, f"{prefix}{name}.", (*above, id(module)))


def _is_same(tensor: Tensor, other: Tensor | None) -> bool:
    memory = keys.memory(tensor)
    return other is not None and memory is not None and memory is keys.memory(other)


def _weight_behind(op: Op | None) -> Weight | None:
    while op is not None and op.weight is None and op.name in ALIASES and op.parents:
        op = op.parents[0]
    return op.weight if op else None
