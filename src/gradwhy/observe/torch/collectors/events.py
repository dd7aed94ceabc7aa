"""The event log: rare acts that are noted with their lines, whether or not a trace is on."""

import difflib
import functools
import inspect
import os
import threading
from types import FrameType
from typing import Any, TypeGuard

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from gradwhy.evidence import Attempt, Evidence, Site
from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.source import lookup, sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import private
from gradwhy.observe.torch.models import parameters_below
from gradwhy.observe.torch.ops import is_scalers
from gradwhy.observe.trace.dataflow import Gap

_NO_GRAD = torch.no_grad.__enter__.__code__
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__)


def resembles_freeze(value: object, attribute: str) -> TypeGuard[bool]:
    return type(value) is bool and _resembles_requires_grad(attribute)


@functools.cache
def _resembles_requires_grad(attribute: str) -> bool:
    return attribute == "trainable" or difflib.SequenceMatcher(None, attribute, "requires_grad").ratio() > 0.8


class _Switch(threading.local):
    """Each thread has a grad mode of its own."""

    disabler: tuple[CallStack, Any, str] | None = None
    block: object = None  # the user's `with torch.no_grad()`, if that was the last to switch


class Events:
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._evidence = evidence
        self._registry = registry
        self._switch = _Switch()
        self._thawing_lines: set[tuple[int, int]] = set()
        self._decorators: dict[int, Site | None] = {}

    def module_attribute_set(self, module: nn.Module, name: str, value: object) -> None:
        if isinstance(value, nn.Module | nn.Parameter):
            self._registry.place(value)
            if (weight := self._registry.weights.get(value)) is not None and weight.in_forward and not weight.listed:
                weight.name(f"{type(module).__name__}.{name}")  # it may be gone before it can be named
        elif isinstance(value, Tensor):
            if next(sites.frames()).f_code.co_name == "__init__":
                self._registry.place(value)
        elif resembles_freeze(value, name):
            where = sites.here()
            # A module's own flag may well be one that its own code acts on.
            if where.library is None and not sites.in_method_of(module):
                attempt = Attempt(name, value, "module", where.site())
                for tensor in parameters_below(module):
                    self._registry.add(tensor).note_attempt(attempt)

    def parameter_attribute_set(self, tensor: Tensor, name: str, value: object) -> None:
        weight = self._registry.add(tensor)
        if name == "requires_grad":
            self.trainability_set(tensor, weight)
        elif type(value) is bool and sites.here().library is None:
            weight.note_attempt(Attempt(name, value, "parameter", sites.here().site()))

    def trainability_set(self, tensor: Tensor, weight: Weight) -> None:
        if tensor.requires_grad and weight.held and self._evidence.time:
            self._note_thaw(was_frozen=weight.frozen_where is not None)
        self._registry.note_trainability(tensor, weight)

    def _note_thaw(self, was_frozen: bool) -> None:
        where = sites.here()
        if was_frozen:
            self._thawing_lines.add(where.key)
            self._evidence.idle_unfreeze = None
        elif where.library is not None and where.key not in self._thawing_lines and _library_call() == "unfreeze":
            self._evidence.idle_unfreeze = where.site()

    def loading(self, module: nn.Module) -> None:
        for tensor in parameters_below(module) if self._evidence.time else ():
            self._registry.add(tensor).record.reloads += 1

    def is_nothing_new(self, switcher: FrameType) -> bool:
        """Whether it is a scaler's own `no_grad`, or that on the line that switched last, as when an agent acts."""
        block = None
        if switcher.f_code is _NO_GRAD and (frame := switcher.f_back) and (caller := frame.f_back):
            if is_scalers(frame):
                return True
            code = frame.f_code
            if sites.known_kind(code.co_filename) == sites.USER:
                block = code, frame.f_lasti, caller.f_code, caller.f_lasti
                if block == self._switch.block:
                    return True
        self._switch.block = block
        return False

    def gradients_disabled(self) -> None:
        """Called just before they go from on to off."""
        decorated, op = None, "no_grad"
        for frame in sites.frames():
            code = frame.f_code
            if code.co_name == "__exit__":
                return  # the end of an `enable_grad` block gives back what an outer line took
            if sites.kind_of(code.co_filename) != sites.FRAMEWORK:
                break
            if code.co_filename.startswith(_DISTRIBUTIONS):
                op = "sample"
            elif code.co_name == "decorate_context":
                decorated = getattr(inspect.unwrap(frame.f_locals.get("func") or int), "__code__", None)
        self._switch.disabler = sites.here(), decorated, op

    def disabled_at(self) -> Site | None:
        if self._switch.disabler is None:
            return None
        where, decorated, _ = self._switch.disabler
        site = where.site()
        if decorated is None or (kind := sites.kind_of(decorated.co_filename)) > sites.LIBRARY:
            return site
        if id(decorated) not in self._decorators:
            self._decorators[id(decorated)] = lookup.decorator_site(decorated, "grad", "inference")
        if (decorator := self._decorators[id(decorated)]) is None:
            return site
        return decorator if kind == sites.USER or site is None else replace(site, library=decorator)

    def disabled_gap(self) -> Gap:
        if private.in_custom_function():
            frames = sites.frames()
            apply = next((frame for frame in frames if frame.f_code.co_qualname == "Function.apply"), None)
            name = getattr(apply.f_locals.get("cls"), "__name__", "") if apply else ""
            callers = [frame for frame in frames if sites.kind_of(frame.f_code.co_filename) == sites.USER]
            site = sites.resolve((callers[0].f_code, callers[0].f_lasti)) if callers else None
            return Gap("disabled", "checkpoint" if "Checkpoint" in name else name, site)
        if self._switch.disabler is not None and self._switch.disabler[2] == "sample":
            return Gap("discrete", "sample", self.disabled_at())
        return Gap("disabled", "no_grad", self.disabled_at())


def _library_call() -> str:
    """The name of the library's function that the user's line called."""
    name = ""
    for frame in sites.frames():
        if (kind := sites.kind_of(frame.f_code.co_filename)) == sites.USER:
            break
        name = frame.f_code.co_name if kind == sites.LIBRARY else name
    return name
