"""Walk the living modules: name each weight, and find those that a model uses without knowing them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gradwhy.evidence import Evidence, Model, Standing
from gradwhy.observe import names
from gradwhy.observe.common.probes import Tensor
from gradwhy.observe.common.registry import Registry, Weight
from gradwhy.observe.sites import Where
from gradwhy.observe.weak import WeakIdMap

NAMING_TRIES = 3


class Place(NamedTuple):
    model: int
    path: str = ""
    standing: Standing = "registered"
    replicated: bool = False
    placement: tuple[Where, int] | None = None
    container: Where | None = None  # where the outermost module in a plain container was built

    def below(self, name: str) -> "Place":
        return self._replace(path=f"{self.path}.{name}" if self.path and name else self.path or name)


class Survey(ABC):
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._evidence = evidence
        self._registry = registry
        self._roots: WeakIdMap[int] = WeakIdMap()
        self._tries: dict[int, int] = {}
        self._found: set[int] = set()
        self._owners: WeakIdMap[list[Weight]] = WeakIdMap()

    @abstractmethod
    def _children(self, module: Any) -> dict[str, Any]: ...

    @abstractmethod
    def _contents(self, module: Any) -> Iterable[tuple[str, object]]:
        """The modules and tensors that it holds outside the framework's books."""

    @abstractmethod
    def _visit_members(self, module: Any, place: Place, roots: set[int]) -> int:
        """Claim its registered parameters, and visit its children."""

    @abstractmethod
    def _visit_attribute(self, item: object, module: Any, place: Place) -> int: ...

    @abstractmethod
    def _is_evaluating(self, module: Any) -> bool: ...

    def _named_object(self, tensor: Tensor) -> int:
        """The id of what a variable of the user's would hold."""
        return id(tensor)

    def refresh(self) -> None:
        registry = self._registry
        registry.changed = False
        modules = [module for module, _ in registry.modules.items()]
        inner = {id(child) for module in modules for child in self._children(module).values()}
        roots = [module for module in modules if id(module) not in inner]
        root_ids = {id(root) for root in roots}
        hidden = {id(item) for module in modules for _, item in self._contents(module) if id(item) in root_ids}
        roots.sort(key=lambda root: id(root) in hidden)  # a module in a list is met through its holder first

        self._found = set()
        self._owners.clear()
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
        for tensor, weight in registry.weights.items():
            record = weight.record
            record.retired = id(tensor) not in self._found and record.model is not None
            if weight.listed and record.model is None and not record.path:
                free[self._named_object(tensor)] = weight
        self._name(models, free)
        registry.changed = False

    def note_modes(self) -> None:
        for module, weights in self._owners.items():
            evaluating = self._is_evaluating(module)
            for weight in weights:
                if weight.record.reached:
                    weight.record.evaluating = evaluating and (weight.record.evaluating or weight.record.reached == 1)

    def _name(self, models: dict[int, int], free: dict[int, Weight]) -> None:
        models = {key: number for key, number in models.items() if self._tries.get(number, 0) < NAMING_TRIES}
        free = {key: weight for key, weight in free.items() if not weight.in_forward or weight.held}
        if not (models or free):
            return
        found = names.find({*models, *free})
        for key, number in models.items():
            model = self._evidence.models[number]
            model.name = found.get(key) or names.assigned_name(model.built) or model.name
            self._tries[number] = NAMING_TRIES if key in found else self._tries.get(number, 0) + 1
        for key, weight in free.items():
            weight.record.path = found.get(key) or names.assigned_name(weight.record.built) or "tensor"

    def _visit(self, module: Any, place: Place, roots: set[int]) -> int:
        """Returns the number of weights found."""
        if id(module) in self._found:
            return 0
        self._found.add(id(module))
        registry = self._registry
        place = self._placed(module, place)
        if place.path and (where := registry.modules.get(module)) and (site := where.site()):
            self._evidence.models[place.model].modules[place.path] = site

        count = self._visit_members(module, place, roots)
        for name, item in self._contents(module):
            below = place.below(name)
            if id(item) in roots:
                container = place.container or registry.modules.get(item)
                count += self._visit(item, below._replace(standing="container", container=container), roots)
            else:
                count += self._visit_attribute(item, module, below)
        return count

    def _claim(self, tensor: Tensor, module: Any, place: Place) -> int:
        registry = self._registry
        if (sharded := registry.stand_ins.get(tensor)) is not None:
            tensor = registry.weights.at(sharded.key)
        weight = registry.add(tensor, registry.modules.get(module))
        record = weight.record
        if id(tensor) in self._found and (record.standing == "registered" or place.standing != "registered"):
            return 0
        self._found.add(id(tensor))
        place = self._placed(tensor, place)
        record.model, record.path, record.standing = place.model, place.path, place.standing
        if weight.in_forward and not weight.held and not weight.rewrapped and place.standing == "registered":
            record.standing = "temporary"
        record.replicated = place.replicated
        if place.placement and place.placement[1] < record.id:  # put straight into a module that was there already
            record.placed = weight.where.site()
        elif place.placement:
            record.placed, record.order = place.placement[0].site(), place.placement[1]
        registry.publish(tensor, weight)
        if place.container:
            record.built = place.container.site()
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
