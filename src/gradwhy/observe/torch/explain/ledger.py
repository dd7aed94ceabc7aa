"""Books the shares over several backward passes, so that what is listed for a parameter sums to its `.grad`."""

from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from gradwhy import words
from gradwhy.config import matches
from gradwhy.evidence import BackwardPart, Explanation, Site
from gradwhy.observe import names
from gradwhy.observe.common.passes import Passes
from gradwhy.observe.common.probes import Fingerprint
from gradwhy.observe.common.tables import Piece
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import private, probes
from gradwhy.observe.torch.survey import WRAPPERS, contents


class Ledger:
    def __init__(self, keep: tuple[str, ...], explanation: Explanation) -> None:
        self.keep = keep
        self.explanation = explanation
        self.names: dict[str, Tensor] = {}
        self.modules: list[nn.Module] = []
        self.terms: dict[str, list[Piece]] = {}
        self.calls: dict[str, list[Piece]] = {}
        self.blanks: dict[str, Tensor] = {}  # a zero of each kept parameter's shape, which takes no memory
        self.known: list[str] = []
        self._by_id: dict[int, str] = {}
        self._passes = Passes(explanation)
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

    def _name_modules(self, candidates: list[tuple[str, object]], leaves: list[Tensor]) -> None:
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
            if any(matches(name, glob) for glob in self.keep):
                self.blanks[name] = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    def before_backward(self, where: Where, leaves: list[Tensor]) -> bool:
        """Returns whether this is the first backward in this update from its line and into these leaves."""
        self._path = where.path, frozenset(self._by_id.get(id(leaf)) for leaf in leaves)
        if self._value is not None and (now := probes.fingerprint(self.names[self._witness])):
            if not now.same(self._value):  # an update by hand
                self._passes.use(set(self.names))
        empty = self._note_clearing()
        self._passes.forget_if_over(self._path, fates=("used",))
        for name in self.blanks:
            for book in (self.terms, self.calls):
                if name in empty:
                    book.pop(name, None)
                elif name not in book and (gradient := self.names[name].grad) is not None:
                    book[name] = [Piece("already in .grad", None, Tensor.detach(gradient).clone())]
        grads = {name: tensor.grad for name, tensor in self.names.items()}
        self._versions = {name: (grad, 0 if grad is None else private.version(grad)) for name, grad in grads.items()}
        return not self._passes.has_path(self._path)

    def _note_clearing(self) -> set[str]:
        empty = {name for name, tensor in self.names.items() if tensor.grad is None or probes.largest(tensor.grad) == 0}
        self._passes.lose(empty)
        return empty

    def stepping(self, optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if not any(map(callable, (*args[1:], *kwargs.values()))):
            self._note_clearing()
            held = (self._by_id.get(id(tensor)) for group in optimizer.param_groups for tensor in group["params"])
            self._passes.use({name for name in held if name})
            self._value = None

    def add_terms(self, terms: list[tuple[str, Site | None, dict[str, Tensor]]]) -> None:
        """Every parameter lists every term, except the turns of a loop that have nothing to do with it."""
        repeats = Counter(site for _, site, _ in terms)
        for name in self.blanks if terms else ():
            reached = {site for _, site, gradients in terms if name in gradients}
            if not reached:
                continue
            for label, site, gradients in terms:
                if name in gradients or site is None or repeats[site] == 1:
                    self.terms.setdefault(name, []).append(Piece(label, site, gradients.get(name)))

    def add_calls(self, name: str, pieces: list[Piece]) -> None:
        if self.keeps(name):
            self.calls.setdefault(name, []).extend(pieces)

    def after_backward(self, part: BackwardPart, totals: dict[str, Tensor], missing: list[str]) -> None:
        reached, changed = set(), []
        for name, (old, version) in self._versions.items():
            gradient = self.names[name].grad
            if gradient is not None and (gradient is not old or private.version(gradient) != version):
                reached.add(name)
                if old is None and name in totals and not _close(Tensor.detach(gradient), [totals[name]]):
                    changed.append(name)
                for book in (self.terms, self.calls) if self.keeps(name) else ():
                    _balance(book.setdefault(name, []), Tensor.detach(gradient), missing)
        self._versions = {}
        if changed and not (missing or self._passes):
            named = words.first_few(changed, 1)
            self.explanation.note(f"hooks, or averaging over ranks, then changed the gradient of {named}")
        fed = {name for name in reached if probes.largest(self.names[name].grad) != 0}  # type: ignore[arg-type]
        self._passes.add(part, self._path, fed)
        self._witness = min(fed, key=lambda name: (self.names[name].numel(), name), default="")
        self._value = probes.fingerprint(self.names[self._witness]) if fed else None


def _close(actual: Tensor, parts: list[Tensor]) -> bool:
    """Within the rounding of the largest part."""
    if probes.plain(actual) is None:
        return True
    difference = actual.to_dense().clone()
    for part in parts:
        difference -= part
    tolerance = 1e-4 if actual.dtype in (torch.float32, torch.complex64) else 30 * torch.finfo(actual.dtype).eps
    return not probes.norm(difference) > max(tolerance, 1e-11) * sum(map(probes.norm, parts))


def _balance(pieces: list[Piece], actual: Tensor, missing: list[str]) -> None:
    parts = [piece.gradient for piece in pieces if piece.gradient is not None]
    if not _close(actual, parts):
        rest = actual.to_dense().clone()
        for part in parts:
            rest -= part
        small = probes.norm(rest) < 0.02 * probes.norm(actual)  # as under autocast
        cause = f"through {missing[0]}" if missing else "rounding or hooks" if small else "hooks, or other ranks"
        pieces.append(Piece(f"the rest: {cause}", None, rest))


def _children(module: object) -> dict[str, nn.Module]:
    assert isinstance(module, nn.Module)
    found = {name: child for name, child in private.own_children(module).items() if child is not None}
    return found | {name: item for name, item in contents(module) if isinstance(item, nn.Module) and "[" in name}


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    found = [(name, tensor) for name, tensor in private.own_parameters(module).items() if tensor is not None]
    return found + [(name, item) for name, item in contents(module) if isinstance(item, Tensor) and item.requires_grad]


def _walk(name: str, root: object) -> list[tuple[str, nn.Module]]:
    assert isinstance(root, nn.Module)
    found, seen, waiting = [], {id(root)}, [(name, root)]
    while waiting:
        path, module = waiting.pop()
        found.append((path, module))
        children = [(key, child) for key, child in _children(module).items() if id(child) not in seen]
        seen.update(id(child) for _, child in children)
        wraps = type(module).__name__ in WRAPPERS
        waiting += [(path if wraps else f"{path}.{key}", child) for key, child in reversed(children)]
    return found
