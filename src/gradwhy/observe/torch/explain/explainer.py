"""Watches the forward pass lightly, and takes each backward apart just before it runs."""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwhy.evidence import BackwardPart, Explanation, Site, TermPart
from gradwhy.observe import sites
from gradwhy.observe.common import tables
from gradwhy.observe.common.tables import Piece
from gradwhy.observe.patches import argument
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import memory, mode, private, probes
from gradwhy.observe.torch.explain import measures, obstacles, replay, terms, uses
from gradwhy.observe.torch.explain.ledger import Ledger
from gradwhy.observe.torch.explain.origins import Origins
from gradwhy.observe.torch.guard import Guard
from gradwhy.observe.torch.lineage import nodes_below
from gradwhy.observe.torch.tracer import tensors_in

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


class Explainer:
    def __init__(self, keep: tuple[str, ...]) -> None:
        sites.add_framework(os.path.dirname(torch.__file__))
        self.explanation = Explanation()
        self.ledger = Ledger(keep, self.explanation)
        self.before_backward: Callable[[], None] = lambda: None
        self.after_backward: Callable[[], None] = lambda: None
        self.guard = Guard(self._fail)
        self._origins = Origins()
        self._mode = mode.TraceMode(self.guard, self._origins, self._fail)
        self._pass: _Pass | None = None
        self._replaying = False

    def start(self) -> None:
        guard = self.guard
        if lost := next((ability for ability in (private.OBSERVE, private.EXPLAIN) if ability in private.LOST), None):
            self.explanation.note(private.loss_of(lost))
            return
        mode.hide(self._mode, guard, self._place)
        mode.hide_from_existing(self._mode)
        for owner, roots, seeds, inputs in (
            (Tensor, "self", "gradient", 4),
            (torch.autograd, "tensors", "grad_tensors", 5),
        ):
            watched = guard.around(
                owner.backward, partial(self._before, roots, seeds, inputs), self._after, self._nested
            )
            guard.patches.set(owner, "backward", watched)
        guard.patches.on_undo(
            register_optimizer_step_pre_hook(guard.hook(lambda *args: self.ledger.stepping(*args))).remove
        )
        self._mode.allowance = MAX_OPS
        self._place()

    def stop(self) -> None:
        self.guard.open = False
        self._mode.allowance = 0
        self._mode.place(False)
        self.guard.patches.undo()
        self._origins.clear()
        self.ledger.release()

    def begin_again(self) -> None:
        self.explanation = Explanation()
        self.ledger = Ledger(self.ledger.keep, self.explanation)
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
        self.ledger.find_names(leaves)
        first_of_its_line = self.ledger.before_backward(where, leaves)
        current = self._pass = _Pass(BackwardPart(where.site()), wanted)
        self._place()
        if not self.explanation.memory:
            self.explanation.memory = memory.holders(nodes, self._site_of)
        self._split_by_term(current, nodes, roots, seeds, where, first_of_its_line)
        self._hook_uses(current, nodes)
        if all(self._origins.of(node) is None for node in nodes) and not current.missing:
            self.explanation.note("the forward pass ran before explaining began, so terms and uses have no lines")
        return current

    def _site_of(self, node: Any) -> Site | None:
        origin = self._origins.of(node)
        return origin.where.site() if origin else None

    def _named(self, current: _Pass, gradients: Iterator[tuple[Tensor, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for leaf, gradient in gradients:
            if (name := self.ledger.name_of(leaf)) and (current.wanted is None or id(leaf) in current.wanted):
                yield name, gradient

    def _split_by_term(
        self, current: _Pass, nodes: list[Any], roots: list[Tensor], seeds: list[replay.Seed], where: Where, first: bool
    ) -> None:
        found = obstacles.find(nodes, self._origins, self.ledger.modules)
        current.missing += dict.fromkeys(found.opaque.values())
        opaque = set(found.opaque)
        try:
            with self._undisturbed(found.recomputes or any(map(replay.is_custom, nodes))):
                current.totals = dict(self._named(current, replay.replay(seeds, opaque)))
                names = (name for name in self.ledger.names if name in current.totals)  # in the model's order
                current.squares = {name: measures.measure(current.totals[name], None).square for name in names}
                current.part.norm = math.sqrt(sum(current.squares.values())) if not opaque else None
                if first or self.ledger.keep:
                    parts = [
                        t
                        for root, (_, seed) in zip(roots, seeds, strict=True)
                        for t in terms.split(root, seed, self._origins, where)
                    ]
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
                buffers = [b for m in self.ledger.modules for b in private.own_buffers(m).values() if b is not None]
                stack.enter_context(replay.values_kept(buffers))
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
                sums[name] = measures.measure(gradient, current.totals.get(name))
                if len(group) == 1 and self.ledger.keeps(name):
                    pieces[group[0]].append((name, gradient))
            for index in group if len(group) > 1 and self.ledger.keep else ():
                pieces[index] = [pair for pair in gradients([found[index]]) if self.ledger.keeps(pair[0])]
            part = tables.term_part(first.label, first.site, sums, current.squares)
            part.count, part.reduction, part.has_graph = len(group), first.reduction, first.seed is not None
            parts.append(part)
        self.ledger.add_terms([(term.label, term.site, dict(pieces[index])) for index, term in enumerate(found)])
        return parts

    def _hook_uses(self, current: _Pass, nodes: list[Any]) -> None:
        """The user's own backward delivers these, so they can be had where a replay cannot go."""
        targets: defaultdict[Any, list[tuple[int, str, int, torch.dtype]]] = defaultdict(list)
        for leaf, found in uses.find(nodes, self._origins).items():
            name = self.ledger.name_of(leaf.variable)
            wanted = current.wanted is None or id(leaf.variable) in current.wanted
            if name and wanted and (len(found) > 1 or self.ledger.keeps(name)):
                current.calls[name], current.pieces[name] = found, [None] * len(found)
                current.sums[name] = [tables.Sums() for _ in found]
                for index, use in enumerate(found):
                    for node, slot in use.edges:
                        targets[node].append((slot, name, index, leaf.variable.dtype))
        remaining = {
            (name, index): len(use.edges) for name, found in current.calls.items() for index, use in enumerate(found)
        }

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
                    current.sums[name][index] = measures.measure(piece, current.totals.get(name))
                    pieces[index] = piece if self.ledger.keeps(name) else None

        current.handles = [
            node.register_hook(self.guard.hook(partial(arrived, wanted))) for node, wanted in targets.items()
        ]

    def _after(self, current: _Pass, _: object, error: BaseException | None) -> None:
        for handle in current.handles:
            handle.remove()
        self._pass = None
        self._place()
        if error is not None:
            return
        alike: defaultdict[tuple[Any, ...], dict[str, list[tables.Sums]]] = defaultdict(dict)
        for name in (name for name in self.ledger.names if name in current.calls):
            found = current.calls[name]
            pieces = zip(found, current.pieces[name], strict=True)
            self.ledger.add_calls(name, [Piece(use.label, use.site, gradient) for use, gradient in pieces])
            if len(found) > 1:
                alike[tuple((use.label, use.site) for use in found)][name] = current.sums[name]
        current.part.shared = [tables.shared_use(list(key), sums, current.squares) for key, sums in alike.items()]
        self.ledger.after_backward(current.part, current.totals, current.missing)
        self.after_backward()


def _seeds(roots: list[Tensor], given: list[Any]) -> list[replay.Seed]:
    seeds = []
    for root, gradient in zip(roots, given, strict=False):
        valid = root.numel() == 1 if gradient is None else isinstance(gradient, Tensor) and gradient.shape == root.shape
        if not (root.requires_grad and valid) or probes.plain(root) is None:
            return []
        seed = torch.ones_like(root) if gradient is None else Tensor.detach(gradient).to(root.dtype)
        seeds.append((private.edge_of(root), seed))
    return seeds if len(seeds) == len(roots) else []
