"""Notice a NaN or an infinity at once, and find its op in torch's graph even if the step was not traced."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from gradwhy.evidence import Mark, Origin, Site, Streak
from gradwhy.observe.collector import Backward
from gradwhy.observe.collectors.nonfinite import NonFinite, is_bad, traced_origin
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import measure, ops, private
from gradwhy.observe.torch.graph import BackwardTrace
from gradwhy.observe.torch.nodes import leaves_below, model_graph
from gradwhy.observe.tracker import Pair

MAX_SHAPES = 8


class TorchNonFinite(NonFinite):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._bad_loss = loop.evidence.bad_loss = Streak()
        # The last traced graph of each backward. An untraced one of the same shape was made by the same lines.
        self._shapes: dict[Hashable, tuple[list[str], list[tuple[str, CallStack | None]]]] = {}
        self._sentinels: dict[Hashable, Weight] = {}
        self._found = False

    def before_backward(self, backward: Backward) -> None:
        roots, where, sampling = backward.roots, backward.where, self._tracker.sampling
        if not sampling:
            on_device = [root for root in roots if not measure.on_host(root)]
            self.check_later(on_device, where, [self._evidence.steps] * len(on_device))
        at_hand = [root for root in roots if sampling or measure.on_host(root)]
        self._found = any(is_bad(self._readings.largest(root)) for root in at_hand)
        if at_hand:
            self._bad_loss.note(self._found, self._evidence.time, self._evidence.steps)
        if self._found and not self._tracker.spoilt:
            origin = traced_origin(backward.loss) if backward.loss is not None else None
            self._set(origin or self._untraced_origin(roots, where))

    def note_finite_losses(self, count: int) -> None:
        """That the fast path has read."""
        self._bad_loss.samples += count

    def sentinels_to_read(self, paths: set[Hashable], optimizers: list[Any]) -> dict[Hashable, Weight]:
        """After each backward of a cycle on the fast path. For the others, the next loss or a skipped step tells."""
        skips_unseen = self._evidence.scaled and any(map(private.skips_by_itself, optimizers))
        sentinels = {path: self._sentinels[path] for path in paths if path in self._sentinels}
        lines = Counter(sentinels.values())
        return {
            path: weight
            for path, weight in sentinels.items()
            if lines[weight] > 1  # which of them it was would be lost
            or weight.gradient_read  # other code may take the NaN out
            or weight.born_non_finite
            or skips_unseen
            or not ops.SPREADING_NODES.issuperset(self._shapes[path][0])
        }

    def check_unread(self, where: CallStack) -> None:
        """When the fast path ends. A NaN ends it at once: the step hands it on to the next loss, or is skipped."""
        sentinel = self._sentinels.get(where.path)
        if sentinel is None or self._tracker.spoilt or (tensor := self._registry.weights.at(sentinel.key)) is None:
            return
        was_stepped = is_bad(measure.largest(tensor))
        if was_stepped or (tensor.grad is not None and is_bad(measure.largest(tensor.grad))):
            self._set(Origin("unknown", "", where.site(), 0, exact=False), self._evidence.steps - was_stepped)
            self._note_gradients(bad=True)

    def check_later(self, losses: list[Tensor], where: CallStack, steps: list[int]) -> None:
        """A device is not waited for. By the next sample the graph is gone, but the step is known."""
        if losses:
            sizes = self._readings.ask("largest", losses)

            def check() -> None:
                late = next((index for index, size in enumerate(sizes) if is_bad(size.value)), None)
                self._bad_loss.note(is_bad(sizes[-1].value), self._evidence.time, steps[late or 0])
                if late is not None and not self._tracker.spoilt:
                    self._set(Origin("unknown", "", where.site(), 0, exact=False), steps[late])
                    self._tracker.spoilt = True

            self._readings.then(check)

    def after_backward(self, backward: Backward) -> None:
        reached, where, trace = backward.reached, backward.where, backward.flow
        if isinstance(trace, BackwardTrace):
            self._remember(trace, reached, where)
        if self._readings.pending and not self._found:
            return  # the next loss will tell
        if self._tracker.sampling:
            broken = any(is_bad(weight.gradient) for _, weight in reached)
        else:  # NaN spreads towards the input, so one gradient from there tells for all
            sentinel = self._sentinels.get(where.path)
            tensor = next((t for t, weight in reached if weight is sentinel and measure.on_host(t)), None)
            broken = tensor is not None and tensor.grad is not None and is_bad(measure.total(tensor.grad))
        if broken and not (self._found or self._tracker.spoilt):
            node = trace.first_non_finite() if trace is not None else None
            if trace is not None and node is not None:
                op = trace.ops[node]
                given_bad = op is not None and (
                    op.bad_input or any(is_bad(p.total) and not p.reads for p in op.parents)
                )
                self._set(Origin("masked" if given_bad else "backward", trace.op_name(node), trace.site(node), 0))
            else:
                self._set(self._suspects(backward.roots, where))
        self._note_gradients(broken or self._found)

    def _remember(self, trace: BackwardTrace, reached: list[Pair], where: CallStack) -> None:
        if len(self._shapes) == MAX_SHAPES:
            self._shapes.clear()
            self._sentinels.clear()
        self._shapes[where.path] = trace.names, [(op.name, op.where) if op else ("", None) for op in trace.ops]
        trained = (pair for pair in reached if pair[1].held or pair[1].record.moved)
        earliest = sorted(trained, key=lambda pair: pair[1].record.id)[:3]
        if earliest:
            self._sentinels[where.path] = min(earliest, key=lambda pair: pair[0].numel())[1]

    def _known_nodes(self, roots: list[Tensor], where: CallStack) -> list[tuple[Any, str, Site | None]]:
        nodes = model_graph(roots)
        names, places = self._shapes.get(where.path, ([], []))
        if names != [node.name().rpartition("::")[2] for node in nodes]:
            return []
        known = [(node, name, at.site()) for node, (name, at) in zip(nodes, places, strict=True) if at]
        return sorted(known, key=lambda item: private.sequence_number(item[0]))

    def _untraced_origin(self, roots: list[Tensor], where: CallStack) -> Origin:
        """The graph still holds what each op saved, and that shows the first one to leave its domain."""
        for node, name, site in self._known_nodes(roots, where):
            try:
                saved = private.saved_tensors(node)
            except RuntimeError:  # freed, or changed in place: the user's own backward will say so
                break
            saved = {key: value.detach() if isinstance(value, Tensor) else value for key, value in saved.items()}
            inputs = [value for key, value in saved.items() if isinstance(value, Tensor) and "result" not in key]
            if any(math.isnan(measure.total(value) or 0.0) for value in inputs):
                return Origin("input", name, site, 0, exact=False)
            if isinstance(result := saved.get("result"), Tensor) and math.isnan(measure.total(result) or 0.0):
                return Origin("forward", name, site, 0, exact=node.name() in ops.HAZARDS)
            test = ops.HAZARDS.get(node.name())
            if test is not None and saved and all(value is not None for value in saved.values()) and test(saved).any():
                return Origin("forward", name, site, 0)
        return Origin("unknown", "", where.site(), 0, exact=False)

    def _suspects(self, roots: list[Tensor], where: CallStack) -> Origin:
        """After backward only the graph's shape is left. The op is one with a steep spot, above the spoilt weights."""
        suspects = {}
        for node, name, site in self._known_nodes(roots, where):
            smooth = node.name() == "PowBackward0" and private.exponent(node) >= 1
            if node.name() in ops.STEEP_NODES and site is not None and not smooth:
                gradients = [leaf.grad for leaf in leaves_below(node) if leaf.grad is not None]
                if any(is_bad(measure.total(gradient)) for gradient in gradients):
                    suspects[site] = name
        if not suspects:
            return Origin("unknown", "", where.site(), 0, exact=False)
        *others, last = suspects
        related = [Mark(site, "or here") for site in others[-3:]]
        return Origin("backward", suspects[last], last, 0, exact=False, related=related)
