"""Walk the living modules: name each weight, and find those that a model uses without knowing them."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gradwhy.evidence import Evidence, Model
from gradwhy.observe.measure import Tensor
from gradwhy.observe.registry import Place, Registry, Weight
from gradwhy.observe.source import lookup, names, sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.weak import WeakIdMap

NAMING_TRIES = 3
MODELS_AWAKE = 8  # a sweep that keeps its finished models must not pay for each of them at every step
IDLE_PASSES = 16
MODELS_KEPT = 64  # before those whose weights are all forgotten are dropped

LineOf = Callable[[str], CallStack]  # where a module's attribute was assigned


class ModelScan(ABC):
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._evidence = evidence
        self._registry = registry
        self._roots: WeakIdMap[int] = WeakIdMap()
        self._tries: dict[int, int] = {}
        self._models_kept = MODELS_KEPT
        self._optimizers = 0  # how many there were at the last refresh
        self._found: set[int] = set()
        self._owners: WeakIdMap[list[Weight]] = WeakIdMap()
        self._modules: defaultdict[int, list[int]] = defaultdict(list)  # by model
        self._cells: dict[int, int] = {}  # the notebook cell in which each model got its name

    @abstractmethod
    def _children(self, module: Any, /) -> dict[str, Any]: ...

    @abstractmethod
    def _contents(self, module: Any, /) -> Iterable[tuple[str, object]]:
        """The modules and tensors that it holds outside the framework's books."""

    @abstractmethod
    def _visit_members(self, module: Any, place: Place, roots: set[int]) -> int:
        """Claim its registered parameters, and visit its children."""

    @abstractmethod
    def _visit_attribute(self, item: object, module: Any, place: Place) -> int: ...

    @abstractmethod
    def _is_evaluating(self, module: Any) -> bool: ...

    def _unwrapped(self, module: Any) -> Any:
        return module

    def _named_object(self, tensor: Tensor) -> int:
        """The id of what a variable of the user's would hold."""
        return id(tensor)

    def _outermost(self, modules: list[Any]) -> list[Any]:
        inner = {id(child) for module in modules for child in self._children(module).values()}
        return [module for module in modules if id(module) not in inner]

    def adopt(self, kind: type, found: list[Any]) -> Iterator[tuple[Any, LineOf]]:
        """The modules among these that were built before watching began, each before those that it holds."""
        modules = [item for item in found if isinstance(item, kind) and self._registry.modules.get(item) is None]
        roots = self._outermost(modules)
        variables = names.find(set(map(id, roots)))
        for root in sorted(roots, key=lambda root: id(root) not in variables):
            yield from self._adopt(kind, root, lookup.variable(variables.get(id(root))))

    def _adopt(self, kind: type, module: Any, where: CallStack) -> Iterator[tuple[Any, LineOf]]:
        if isinstance(module, kind) and self._registry.modules.get(module) is None:
            self._registry.modules[module] = where
            line_of = functools.partial(lookup.attribute, type(module), where)
            yield module, line_of
            for name, item in [*self._children(module).items(), *self._contents(module)]:
                yield from self._adopt(kind, item, line_of(name))

    def refresh(self) -> None:
        registry = self._registry
        modules = [module for module, _ in registry.modules.items()]
        roots = self._outermost(modules)
        root_ids = {id(root) for root in roots}
        holders = modules if len(roots) > 1 else ()
        hidden = {id(item) for module in holders for _, item in self._contents(module) if id(item) in root_ids}
        roots.sort(key=lambda root: id(root) in hidden)  # a module in a list is met through its holder first

        self._found = set()
        self._owners.clear()
        self._modules.clear()
        models = {}
        for root in roots:
            if id(root) not in self._found:
                number = self._roots.get(root) or registry.next_number()
                where = registry.modules.get(root)
                model = self._evidence.models.get(number) or Model(type(root).__name__, where.site() if where else None)
                self._evidence.models[number] = model
                if self._visit(root, Place(number), root_ids):
                    self._roots[root] = number
                    models[id(root)] = number
                else:
                    del self._evidence.models[number]

        free = {}
        members: defaultdict[int, list[Weight]] = defaultdict(list)
        for tensor, weight in registry.weights.items():
            record = weight.record
            record.retired = id(tensor) not in self._found and record.model is not None
            if weight.listed and record.model is None and not record.path:
                free[self._named_object(tensor)] = weight
            elif record.model is not None:
                members[record.model].append(weight)
        newcomer = any(number not in self._tries for number in models.values())
        self._name(models, free)
        if newcomer or self._optimizers != len(self._evidence.optimizers):
            self._optimizers = len(self._evidence.optimizers)
            self._rest_finished({number: members[number] for number in models.values()})
        if len(self._evidence.models) > self._models_kept:  # a loop may build one at every step
            used = {record.model for record in self._evidence.parameters.values()}
            self._evidence.models = {number: model for number, model in self._evidence.models.items() if number in used}
            self._models_kept = max(MODELS_KEPT, 2 * len(self._evidence.models))
        registry.changed = False

    def _rest_finished(self, models: dict[int, list[Weight]]) -> None:
        def last_used(number: int) -> int:
            return max((max(w.active_time, w.reached_time, w.stepped_time) for w in models[number]), default=0)

        for number in sorted(models, key=last_used)[:-MODELS_AWAKE]:
            waiting = any(weight.held and not weight.stepped_time for weight in models[number])
            if last_used(number) < self._evidence.time - IDLE_PASSES and not waiting:
                self._registry.rest(number, self._modules[number], models[number])

    def note_modes(self) -> None:
        for module, weights in self._owners.items():
            evaluating = self._is_evaluating(module)
            for weight in weights:
                if weight.record.reached:
                    always = evaluating and (weight.record.evaluating or weight.record.reached == 1)
                    weight.record.evaluating = self._is_fixed(weight, always)

    def _is_fixed(self, weight: Weight, always_evaluating: bool) -> bool:
        return always_evaluating

    def _name(self, models: dict[int, int], free: dict[int, Weight]) -> None:
        models = {key: number for key, number in models.items() if self._tries.get(number, 0) < NAMING_TRIES}
        free = {key: weight for key, weight in free.items() if not weight.in_forward or weight.held}
        if not (models or free):
            return
        inner = {key: id(self._unwrapped(self._registry.modules.at(key))) for key in models}
        found = names.find({*models, *free, *inner.values()})
        for key in models:  # a library may keep its wrapper to itself
            if inner[key] in found and "." in found.get(key, "."):
                found[key] = found[inner[key]]
        for key, number in models.items():
            model = self._evidence.models[number]
            model.name = found.get(key) or names.assigned_name(model.built) or model.name
            self._tries[number] = NAMING_TRIES if key in found else self._tries.get(number, 0) + 1
            if key in found and (cell := getattr(sites.shell(), "execution_count", None)) is not None:
                self._cells[number] = cell
                self._note_replaced(number)
        for key, weight in free.items():
            weight.name(found.get(key) or names.assigned_name(weight.record.built) or "tensor")

    def _note_replaced(self, new: int) -> None:
        """A cell that is run again gives its variable a new model. The old one is over, unless another names it."""
        models, cells = self._evidence.models, self._cells
        earlier = [n for n in cells if n in models and models[n].name == models[new].name and cells[n] < cells[new]]
        alive = {number: id(root) for root, number in self._roots.items() if number in earlier}
        found = names.find(set(alive.values())) if alive else {}
        for number in earlier:
            name = found.get(alive.get(number, 0), "")
            models[number].name = name or models[number].name
            models[number].replaced_by = None if name else new

    def _visit(self, module: Any, place: Place, roots: set[int]) -> int:
        """Returns the number of weights found."""
        if id(module) in self._found:
            return 0
        self._found.add(id(module))
        self._modules[place.model].append(id(module))
        registry = self._registry
        place = self._placed(module, place)
        if place.path and (where := registry.modules.get(module)) and (site := where.site()):
            self._evidence.models[place.model].modules[place.path] = site

        count = self._visit_members(module, place, roots)
        for name, item in self._contents(module):
            below = place.below(name)
            if id(item) in roots:
                container = place.container or registry.modules.get(item)
                count += self._visit(item, below._replace(registration="container", container=container), roots)
            else:
                count += self._visit_attribute(item, module, below)
        return count

    def _claim(self, tensor: Tensor, module: Any, place: Place) -> int:
        registry = self._registry
        if (sharded := registry.stand_ins.get(tensor)) is not None:
            tensor = registry.weights.at(sharded.key)
        weight = registry.add(tensor, registry.modules.get(module))
        record = weight.record
        if weight.stands_for:
            return 0
        if id(tensor) in self._found and (record.registration == "registered" or place.registration != "registered"):
            return 0
        self._found.add(id(tensor))
        registry.assign(tensor, weight, self._placed(tensor, place))
        self._owners[module] = [*(self._owners.get(module) or []), weight]
        return 1

    def _placed(self, value: object, place: Place) -> Place:
        placement = self._registry.placements.get(value)
        newer = placement and (place.placement is None or placement[1] > place.placement[1])
        return place._replace(placement=placement) if newer else place


def plain_contents(attributes: Iterable[tuple[str, object]], *kinds: type) -> Iterator[tuple[str, object]]:
    """What is of these kinds among the attributes, and in their lists and dicts, two deep."""
    for attribute, value in attributes:
        items = names.items(attribute, value)
        deeper = [pair for name, item in items for pair in names.items(name, item)]
        for name, item in [(attribute, value), *items, *deeper]:
            if issubclass(type(item), kinds):
                yield name, item
