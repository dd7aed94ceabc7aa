"""DeepSpeed's ZeRO takes each gradient away during backward, and steps shards of flat copies, a group at a time."""

import weakref
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from gradwhy.observe.observer import BaseObserver
from gradwhy.observe.registry import Home
from gradwhy.observe.torch import homes
from gradwhy.observe.torch.collectors.curves import TorchCurves
from gradwhy.observe.torch.collectors.scalers import ScalerCollector
from gradwhy.observe.torch.models import parameters_below
from gradwhy.observe.weak import WeakIdMap

ENGINE_MODULE = "deepspeed.runtime.engine"


class _Whole:
    """The optimizer as the user built it: its groups, with the model's own parameters in them."""

    def __init__(self, inner: Any, members: list[list[Tensor]]) -> None:
        self.algorithm = inner
        self._members = members
        self.read_groups()

    def read_groups(self) -> None:
        groups = zip(self.algorithm.param_groups, self._members, strict=False)
        self.param_groups = [{**group, "params": members} for group, members in groups]

    @property
    def state(self) -> Any:
        return self.algorithm.state


class DeepSpeed:
    def __init__(self, observer: BaseObserver, scalers: ScalerCollector, curves: TorchCurves) -> None:
        self._curves = curves
        self._scalers = scalers
        self._observer = observer
        self._wholes: WeakIdMap[_Whole | bool] = WeakIdMap()  # by DeepSpeed's optimizer; False if it is not ZeRO's
        self._patched: set[type] = set()
        self._stepping: _Whole | None = None
        self._begun = self._building = False

    def install(self) -> None:
        def imported(module: ModuleType) -> None:
            self._observer.guard.wrap(module.DeepSpeedEngine, "__init__", self._before_building, self._after_building)
            self._observer.guard.wrap(module.DeepSpeedEngine, "forward", self._adopt)
            self._observer.guard.wrap(module.DeepSpeedEngine, "backward", self._before_backward)

        self._patched.clear()
        self._observer.guard.patches.after_import(ENGINE_MODULE, imported)

    def _before_building(self, *_: object, **__: object) -> bool:
        """It steps the optimizer once, only to make its state."""
        self._building = True
        return True

    def _after_building(self, *_: object) -> None:
        self._building = False

    def _before_backward(self, engine: Any, loss: object = None, *_: object, **__: object) -> None:
        self._adopt(engine)
        if isinstance(loss, Tensor):
            self._curves.stands_for(loss)  # it is about to be scaled

    def _adopt(self, engine: Any, *_: object, **__: object) -> None:
        """At its first use, so that it is also found if it was built before watching began."""
        observer, outer = self._observer, engine.optimizer
        if not hasattr(outer, "optimizer"):
            return
        if type(outer) not in self._patched:
            self._patched.add(type(outer))
            observer.guard.wrap(type(outer), "step", self._before_step, self._after_step)
        if self._wholes.get(outer) is not None:
            return
        if engine.fp16_enabled():
            self._scalers.note_scaling()
        members = _members(outer)
        whole = self._wholes[outer] = bool(members) and _Whole(outer.optimizer, members)
        if not isinstance(whole, _Whole):
            return  # plain master copies, which are found as any others are
        held = {id(tensor): tensor for group in members for tensor in group}
        partitioned = {id(tensor): tensor for tensor in parameters_below(engine) if hasattr(tensor, "ds_tensor")}
        for key, tensor in (partitioned | held).items():
            shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
            values = partial(_shard, weakref.ref(outer), weakref.ref(tensor), key in held)
            weight = observer.registry.add(tensor)
            homes.settle(tensor, weight, Home(values, homes.nothing, shape, sharded=True))
            weight.taken = key in held
        observer.optimizers.replace(outer.optimizer, whole)

    def _before_step(self, outer: Any, *_: object, **__: object) -> _Whole | None:
        whole = self._wholes.get(outer)
        if not isinstance(whole, _Whole) or self._stepping is not None:
            return None
        whole.read_groups()
        self._stepping, self._begun = whole, False
        return whole

    def takes_step(self) -> bool:
        """Whether this step is a part of one of DeepSpeed's. The first part begins that; on overflow none comes."""
        if self._stepping is not None and not self._begun:
            self._begun = True
            self._observer.stepping.before_step(self._stepping, (), {})
        return self.is_stepping

    @property
    def is_stepping(self) -> bool:
        return self._building or self._stepping is not None

    def _after_step(self, whole: _Whole, _: object, error: BaseException | None) -> None:
        stepping, self._stepping = self._observer.stepping, None
        if self._begun and error is None:
            stepping.after_step(whole)
        if error is None and self._observer.evidence.scaled:
            self._scalers.note_step(whole, stepped=self._begun)


def _members(outer: Any) -> list[list[Tensor]]:
    """The user's parameters in each group. None, for an optimizer or a version whose shards we cannot find."""
    if hasattr(outer, "grad_position") and hasattr(outer, "sub_group_to_group_id"):  # stage 3
        members: list[list[Tensor]] = [[] for _ in outer.optimizer.param_groups]
        for index, tensors in enumerate(outer.fp16_groups):
            members[outer.sub_group_to_group_id[index]] += tensors
        return members
    groups = getattr(outer, "bit16_groups", None) or getattr(outer, "bf16_groups", [])
    return [list(group) for group in groups] if all(hasattr(p, "_hp_mapping") for g in groups for p in g) else []


def _shard(optimizer: "weakref.ref[Any]", parameter: "weakref.ref[Any]", held: bool) -> Tensor:
    """This rank's part, in full precision. DeepSpeed's own getters would gather it, or fetch it from a disk."""
    outer, tensor = optimizer(), parameter()
    if outer is None or tensor is None:
        return homes.nothing()
    if not held:
        return Tensor.detach(tensor.ds_tensor)
    if not hasattr(tensor, "ds_tensor"):
        return homes.nothing() if tensor._hp_mapping is None else Tensor.detach(tensor._hp_mapping.get_hp_fragment())
    group, start, count = outer.grad_position[outer.get_param_id(tensor)]
    flat = outer.fp32_partitioned_groups_flat[group]
    return homes.nothing() if flat is None else Tensor.detach(flat)[start : start + count]
