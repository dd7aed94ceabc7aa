"""Names the parameters, and books their shares as `.grad` is filled, used and cleared."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from gradwhy.evidence import BackwardPart, Site
from gradwhy.observe.explain.shares import BaseShares
from gradwhy.observe.explain.tables import Piece
from gradwhy.observe.measure import Fingerprint
from gradwhy.observe.source import names
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import measure, private
from gradwhy.observe.torch.models import WRAPPERS, contents
from gradwhy.text import words


class GradientShares(BaseShares):
    def __init__(self, keep: tuple[str, ...]) -> None:
        super().__init__(keep)
        self.names: dict[str, Tensor] = {}
        self.modules: list[nn.Module] = []
        self.blanks: dict[str, Tensor] = {}  # a zero of each kept parameter's shape, which takes no memory
        self._by_id: dict[int, str] = {}
        self._path: Hashable = None
        self._versions: dict[str, tuple[Tensor | None, int]] = {}
        self._value: Fingerprint | None = None
        self._witness = ""

    def keeps(self, name: str) -> bool:
        return name in self.blanks

    def gradient_of(self, name: str, piece: Piece) -> Tensor:
        return self.blanks[name].clone() if piece.gradient is None else piece.gradient

    def name_of(self, tensor: Tensor) -> str | None:
        return self._by_id.get(id(tensor))

    def release(self) -> None:
        self.names, self.modules, self._by_id, self._versions = {}, [], {}, {}

    def find_names(self, leaves: list[Tensor]) -> None:
        if all(id(leaf) in self._by_id or not isinstance(leaf, nn.Parameter) for leaf in leaves) and self._by_id:
            return
        variables = list(names.variables())
        self._name_modules([(name, value) for name, value in variables if issubclass(type(value), nn.Module)], leaves)
        wanted = {id(leaf) for leaf in leaves}
        for name, value in variables:
            if id(value) in wanted and isinstance(value, Tensor):
                self._enter(name, value)
        if any(id(leaf) not in self._by_id and isinstance(leaf, nn.Parameter) for leaf in leaves):  # inside a library
            everything = names.instances_of(nn.Module)
            self._name_modules([(type(module).__name__, module) for module in everything], leaves)

    def _name_modules(self, candidates: list[tuple[str, Any]], leaves: list[Tensor]) -> None:
        inner = {id(child) for _, module in candidates for child in _children(module).values()}
        trees = [_walk(name, module) for name, module in candidates if id(module) not in inner]
        in_graph = {id(leaf) for leaf in leaves} - self._by_id.keys()
        for tree in sorted(trees, key=len, reverse=True):
            tensors = [(f"{path}.{key}", value) for path, module in tree for key, value in _tensors(module)]
            if any(id(tensor) in in_graph and id(tensor) not in self._by_id for _, tensor in tensors):
                self.modules += [module for _, module in tree]
                for name, tensor in tensors:
                    self._enter(name, tensor)

    def _enter(self, name: str, tensor: Tensor) -> None:
        if id(tensor) not in self._by_id and tensor.is_leaf and not nn.parameter.is_lazy(tensor):
            name = name if name not in self.names else f"{name}#{len(self.names)}"
            self._by_id[id(tensor)], self.names[name] = name, tensor
            self.known.append(name)
            if super().keeps(name):
                self.blanks[name] = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    def before_backward(self, where: CallStack, leaves: list[Tensor]) -> bool:
        """Returns whether this is the first backward in this update from its line and into these leaves."""
        self._path = where.path, frozenset(self._by_id.get(id(leaf)) for leaf in leaves)
        if self._value is not None and (now := measure.fingerprint(self.names[self._witness])):
            if not now.same(self._value):  # an update by hand
                self._use(set(self.names))
        empty = self._note_clearing()
        self._forget_if_over(self._path, fates=("used",))
        for name in self.blanks:
            for book in (self.terms, self.calls):
                if name in empty:
                    book.pop(name, None)
                elif name not in book and (gradient := self.names[name].grad) is not None:
                    book[name] = [Piece("already in .grad", None, Tensor.detach(gradient).clone())]
        grads = {name: tensor.grad for name, tensor in self.names.items()}
        self._versions = {name: (grad, 0 if grad is None else private.version(grad)) for name, grad in grads.items()}
        return all(booked.path != self._path for booked in self._booked)

    def _note_clearing(self) -> set[str]:
        empty = {name for name, p in self.names.items() if p.grad is None or measure.largest(p.grad) == 0}
        self._lose(empty)
        return empty

    def stepping(self, optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if not any(map(callable, (*args[1:], *kwargs.values()))):
            self._note_clearing()
            held = (self._by_id.get(id(tensor)) for group in optimizer.param_groups for tensor in group["params"])
            self._use({name for name in held if name})
            self._value = None

    def add_terms(self, terms: list[tuple[str, Site | None, dict[str, Tensor]]]) -> None:
        """Every parameter lists every term, except the turns of a loop that have nothing to do with it."""
        repeats = Counter(site for _, site, _ in terms)
        for name in self.blanks:
            if not any(name in gradients for *_, gradients in terms):
                continue
            for label, site, gradients in terms:
                if name in gradients or site is None or repeats[site] == 1:
                    self.terms.setdefault(name, []).append(Piece(label, site, gradients.get(name)))

    def after_backward(self, part: BackwardPart, totals: dict[str, Tensor], missing: list[str]) -> None:
        reached, changed = set(), []
        for name, (old, version) in self._versions.items():
            gradient = self.names[name].grad
            if gradient is not None and (gradient is not old or private.version(gradient) != version):
                reached.add(name)
                if old is None and name in totals and _rest(Tensor.detach(gradient), [totals[name]]) is not None:
                    changed.append(name)
                for book in (self.terms, self.calls) if self.keeps(name) else ():
                    _balance(book.setdefault(name, []), Tensor.detach(gradient), missing)
        self._versions = {}
        if changed and not (missing or self._booked):
            named = words.first_few(changed, 1)
            self.explanation.note(f"hooks, or averaging over ranks, then changed the gradient of {named}")
        fed = {name for name in reached if measure.largest(self.names[name].grad) != 0}  # type: ignore[arg-type]
        self._add_pass(part, self._path, fed)
        self._witness = min(fed, key=lambda name: (self.names[name].numel(), name), default="")
        self._value = measure.fingerprint(self.names[self._witness]) if fed else None


def _rest(actual: Tensor, parts: list[Tensor]) -> Tensor | None:
    """What the parts leave unexplained, if that is more than the rounding of the largest."""
    if measure.plain(actual) is None:
        return None
    rest = actual.to_dense().clone()
    for part in parts:
        rest -= part
    tolerance = 1e-4 if actual.dtype in (torch.float32, torch.complex64) else 30 * torch.finfo(actual.dtype).eps
    return rest if measure.norm(rest) > max(tolerance, 1e-11) * sum(map(measure.norm, parts)) else None


def _balance(pieces: list[Piece], actual: Tensor, missing: list[str]) -> None:
    if (rest := _rest(actual, [piece.gradient for piece in pieces if piece.gradient is not None])) is not None:
        small = measure.norm(rest) < 0.02 * measure.norm(actual)  # as under autocast
        cause = f"through {missing[0]}" if missing else "rounding or hooks" if small else "hooks, or other ranks"
        pieces.append(Piece(f"the rest: {cause}", None, rest))


def _children(module: nn.Module) -> dict[str, nn.Module]:
    found = {name: child for name, child in private.own_children(module).items() if child is not None}
    return found | {name: item for name, item in contents(module) if isinstance(item, nn.Module) and "[" in name}


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    found = [(name, tensor) for name, tensor in private.own_parameters(module).items() if tensor is not None]
    return found + [(name, item) for name, item in contents(module) if isinstance(item, Tensor) and item.requires_grad]


def _walk(name: str, root: nn.Module) -> list[tuple[str, nn.Module]]:
    found, seen, waiting = [], {id(root)}, [(name, root)]
    while waiting:
        path, module = waiting.pop()
        found.append((path, module))
        children = [(key, child) for key, child in _children(module).items() if id(child) not in seen]
        seen.update(id(child) for _, child in children)
        wraps = type(module).__name__ in WRAPPERS
        waiting += [(path if wraps else f"{path}.{key}", child) for key, child in reversed(children)]
    return found
