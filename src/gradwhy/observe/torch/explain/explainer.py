"""Watches the forward pass lightly, and takes each backward apart just before it runs."""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwhy.evidence import BackwardPart, Site, TermPart
from gradwhy.observe.explain import shares, tables
from gradwhy.observe.explain.tables import Piece
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import measure, memory, mode, private, swaps
from gradwhy.observe.torch.calls import tensors_in
from gradwhy.observe.torch.explain import obstacles, replay, terms, uses
from gradwhy.observe.torch.explain.gradient_shares import GradientShares
from gradwhy.observe.torch.explain.origins import Origins
from gradwhy.observe.torch.explain.replay import Seed
from gradwhy.observe.torch.guard import Guard
from gradwhy.observe.torch.nodes import edge_of, is_custom, nodes_below

MAX_OPS = 1_000_000


class NestedBackwardError(RuntimeError):
    pass


@dataclass
class _Pass:
    """A backward in progress."""

    part: BackwardPart
    wanted: set[int] | None
    totals: dict[str, Tensor] = field(default_factory=dict)
    squares: dict[str, float] = field(default_factory=dict)
    calls: dict[str, list[uses.Use]] = field(default_factory=dict)
    sums: dict[str, list[tables.Sums]] = field(default_factory=dict)
    pieces: dict[str, list[Tensor | None]] = field(default_factory=dict)
    handles: list[Any] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


class Explainer(shares.Explainer):
    shares: GradientShares

    def __init__(self, keep: tuple[str, ...]) -> None:
        sites.add_framework(os.path.dirname(torch.__file__))
        super().__init__(GradientShares(keep))
        self.guard = Guard(self._fail)
        self._origins = Origins()
        self._mode = mode.TraceMode(self.guard, self._origins, self._fail)
        self._pass: _Pass | None = None
        self._replaying = False

    def start(self) -> None:
        guard = self.guard
        swaps.allow()
        mode.hide(self._mode, guard, self._place)
        mode.hide_from_existing(self._mode)
        guard.wrap(Tensor, "backward", partial(self._before, "self", "gradient", 4), self._after, self._nested)
        before = partial(self._before, "tensors", "grad_tensors", 5)
        guard.wrap(torch.autograd, "backward", before, self._after, self._nested)
        stepping = guard.hook(lambda *args: self.shares.stepping(*args))
        guard.patches.on_undo(register_optimizer_step_pre_hook(stepping).remove)
        self._mode.allowance = MAX_OPS
        self._place()

    def stop(self) -> None:
        self.guard.open = False
        self._mode.allowance = 0
        self._mode.place(False)
        self.guard.patches.undo()
        self._origins.clear()
        self.shares.release()

    def begin_again(self) -> None:
        super().begin_again()
        self._mode.allowance = MAX_OPS

    def _place(self) -> None:
        if not private.in_autograd_engine():
            self._mode.place(self.guard.open and self._pass is None and not self._mode.compiled_depth)

    def _fail(self, error: Exception) -> None:
        self.explanation.note_failure(error)
        self.guard.open, self._mode.allowance = False, 0
        for handle in self._pass.handles if self._pass else ():
            handle.remove()
        self._pass = None

    def _nested(self) -> bool:
        if self._replaying:  # it would add to `.grad`
            raise NestedBackwardError("a custom Function runs a backward of its own")
        return self._pass is not None

    def _before(self, roots_name: str, seeds_name: str, inputs_index: int, /, *args: Any, **kwargs: Any) -> Any:
        roots = tensors_in([argument(args, kwargs, 0, roots_name)])
        given, inputs = argument(args, kwargs, 1, seeds_name), argument(args, kwargs, inputs_index, "inputs")
        seeds = _seeds(roots, list(given) if isinstance(given, list | tuple) else [given] * len(roots))
        self.before_backward()
        if not seeds or not self.guard.open:
            return None  # torch will say what is wrong
        where = sites.here()
        wanted = {id(tensor) for tensor in tensors_in([inputs])} if isinstance(inputs, Tensor | list | tuple) else None
        nodes = nodes_below([edge[0] for edge, _ in seeds])
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        self.shares.find_names(leaves)
        first_of_its_line = self.shares.before_backward(where, leaves)
        current = self._pass = _Pass(BackwardPart(where.site()), wanted)
        self._place()
        if not self.explanation.memory:
            self.explanation.memory = memory.holders(nodes, self._site_of)
        self._split_terms(current, nodes, seeds, where, first_of_its_line)
        self._hook_uses(current, nodes)
        if all(self._origins.of(node) is None for node in nodes) and not current.missing:
            self.explanation.note("the forward pass ran before explaining began, so terms and uses have no lines")
        return current

    def _site_of(self, node: Any) -> Site | None:
        origin = self._origins.of(node)
        return origin.where.site() if origin else None

    def _named(self, current: _Pass, gradients: Iterator[tuple[Tensor, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for leaf, gradient in gradients:
            if (name := self.shares.name_of(leaf)) and (current.wanted is None or id(leaf) in current.wanted):
                yield name, gradient

    def _split_terms(self, current: _Pass, nodes: list[Any], seeds: list[Seed], where: CallStack, first: bool) -> None:
        blocked, recomputes = obstacles.find(nodes, self._origins, self.shares.modules)
        current.missing += dict.fromkeys(blocked.values())
        opaque = set(blocked)
        try:
            with self._undisturbed(recomputes or any(map(is_custom, nodes))):
                current.totals = dict(self._named(current, replay.replay(seeds, opaque)))
                names = (name for name in self.shares.names if name in current.totals)  # in the model's order
                current.squares = {name: _sums(current.totals[name], None).square for name in names}
                current.part.norm = math.sqrt(sum(current.squares.values())) if not opaque else None
                if first or self.shares.keep:
                    parts = [term for seed in seeds for term in terms.split(seed, self._origins, where)]
                    current.part.terms = self._measure_terms(current, parts, opaque)
        except Exception as error:  # from a backward that cannot run twice, or from memory running out
            current.missing.append(f"a graph that could not be run twice ({str(error).partition('.')[0][:100]})")
            current.totals, current.squares, current.part.terms = {}, {}, []
        for obstacle in current.missing:
            self.explanation.note(f"what comes through {obstacle} is not split by term, nor by its uses in there")

    @contextlib.contextmanager
    def _undisturbed(self, runs_python: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if runs_python:
                devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
                stack.enter_context(torch.random.fork_rng(devices))
                buffers = (buffer for module in self.shares.modules for buffer in private.own_buffers(module).values())
                stack.enter_context(replay.values_kept([buffer for buffer in buffers if buffer is not None]))
            self._replaying = True
            stack.callback(setattr, self, "_replaying", False)
            yield

    def _measure_terms(self, current: _Pass, found: list[terms.Term], opaque: set[Any]) -> list[TermPart]:
        def gradients(chosen: list[terms.Term]) -> Iterator[tuple[str, Tensor]]:
            if len(chosen) == len(found):
                return iter(current.totals.items())
            return self._named(current, replay.replay([term.seed for term in chosen if term.seed], opaque))

        parts, pieces = [], defaultdict(list)
        for group in tables.folded([term.site or index for index, term in enumerate(found)]):
            first, members = found[group[0]], [found[index] for index in group]
            sums: dict[str, tables.Sums] = {}
            for name, gradient in gradients(members):
                sums[name] = _sums(gradient, current.totals.get(name))
                if len(group) == 1 and self.shares.keeps(name):
                    pieces[group[0]].append((name, gradient))
            for index in group if len(group) > 1 and self.shares.keep else ():
                pieces[index] = [pair for pair in gradients([found[index]]) if self.shares.keeps(pair[0])]
            part = tables.term_part(first.label, first.site, sums, current.squares)
            part.count, part.reduction, part.has_graph = len(group), first.reduction, first.seed is not None
            parts.append(part)
        self.shares.add_terms([(term.label, term.site, dict(pieces[index])) for index, term in enumerate(found)])
        return parts

    def _hook_uses(self, current: _Pass, nodes: list[Any]) -> None:
        """The user's own backward delivers these, so they can be had where a replay cannot go."""
        targets: defaultdict[Any, list[tuple[int, str, int, torch.dtype]]] = defaultdict(list)
        remaining: dict[tuple[str, int], int] = {}
        for leaf, found in uses.find(nodes, self._origins).items():
            name = self.shares.name_of(leaf.variable)
            wanted = current.wanted is None or id(leaf.variable) in current.wanted
            if name and wanted and (len(found) > 1 or self.shares.keeps(name)):
                current.calls[name], current.pieces[name] = found, [None] * len(found)
                current.sums[name] = [tables.Sums() for _ in found]
                for index, use in enumerate(found):
                    remaining[name, index] = len(use.edges)
                    for node, slot in use.edges:
                        targets[node].append((slot, name, index, leaf.variable.dtype))

        def arrived(wanted: list[tuple[int, str, int, torch.dtype]], sent: tuple[Any, ...], _: object) -> None:
            for slot, name, index, dtype in wanted:
                pieces = current.pieces[name]
                if sent[slot] is not None:
                    gradient = Tensor.detach(sent[slot]).to(dtype)
                    # The engine goes on to add into the tensor that it was sent.
                    known = pieces[index]
                    pieces[index] = gradient.clone() if known is None else known + gradient
                remaining[name, index] -= 1
                if not remaining[name, index] and (piece := pieces[index]) is not None:
                    current.sums[name][index] = _sums(piece, current.totals.get(name))
                    pieces[index] = piece if self.shares.keeps(name) else None

        for node, edges in targets.items():
            current.handles.append(node.register_hook(self.guard.hook(partial(arrived, edges))))

    def _after(self, current: _Pass, _: object, error: BaseException | None) -> None:
        for handle in current.handles:
            handle.remove()
        self._pass = None
        self._place()
        if error is not None:
            return
        alike: defaultdict[tuple[Any, ...], dict[str, list[tables.Sums]]] = defaultdict(dict)
        for name in (name for name in self.shares.names if name in current.calls):
            labels = tuple(use[:2] for use in current.calls[name])
            if self.shares.keeps(name):
                pieces = zip(labels, current.pieces[name], strict=True)
                self.shares.calls.setdefault(name, []).extend(Piece(*label, gradient) for label, gradient in pieces)
            if len(labels) > 1:
                alike[labels][name] = current.sums[name]
        current.part.shared = [tables.shared_use(key, sums, current.squares) for key, sums in alike.items()]
        self.shares.after_backward(current.part, current.totals, current.missing)
        self.after_backward()


def _sums(gradient: Tensor, total: Tensor | None) -> tables.Sums:
    norm = measure.norm(private.local_shard(gradient))
    own, whole = (None, None) if total is None else (measure.plain(each.to_dense()) for each in (gradient, total))
    if own is None or whole is None or own.shape != whole.shape:
        return tables.Sums(norm * norm, math.nan)
    dtype = torch.promote_types(own.dtype, torch.float32)
    return tables.Sums(norm * norm, torch.dot(own.reshape(-1).to(dtype), whole.reshape(-1).to(dtype)).item())


def _seeds(roots: list[Tensor], given: list[Any]) -> list[Seed]:
    seeds = []
    for root, gradient in zip(roots, given, strict=False):
        valid = root.numel() == 1 if gradient is None else isinstance(gradient, Tensor) and gradient.shape == root.shape
        if not (root.requires_grad and valid) or measure.plain(root) is None:
            return []
        seed = torch.ones_like(root) if gradient is None else Tensor.detach(gradient).to(root.dtype)
        seeds.append((edge_of(root), seed))
    return seeds if len(seeds) == len(roots) else []
