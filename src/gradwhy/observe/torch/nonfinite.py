"""Notice a NaN or an infinity at once, and find its op in torch's graph even if the step was not traced."""

import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from gradwhy.evidence import Evidence, Mark, Origin, Site
from gradwhy.observe.common.dataflow import Op
from gradwhy.observe.common.nonfinite import NonFinite, is_bad, traced_origin
from gradwhy.observe.common.pulse import Pair
from gradwhy.observe.common.readings import Readings
from gradwhy.observe.common.registry import Weight
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import ops, private, probes
from gradwhy.observe.torch.graph import BackwardTrace
from gradwhy.observe.torch.lineage import leaves_below, nodes_below

MAX_SHAPES = 8


class TorchNonFinite(NonFinite):
    def __init__(self, evidence: Evidence, readings: Readings) -> None:
        super().__init__(evidence)
        self._readings = readings
        # The last traced graph of each backward. An untraced one of the same shape was made by the same lines.
        self._shapes: dict[Hashable, tuple[list[str], list[tuple[str, Where | None]]]] = {}
        self.canaries: dict[Hashable, Weight] = {}
        self._found = False

    def before_backward(self, roots: list[Tensor], loss: Op | None, where: Where, looking: bool) -> None:
        self._found = False
        if not looking:
            self.check_later([root for root in roots if not probes.on_host(root)], where, self._evidence.steps)
        if not any((looking or probes.on_host(root)) and is_bad(self._readings.largest(root)) for root in roots):
            return
        self._found = True
        if not self.ongoing:
            origin = traced_origin(loss) if loss is not None else None
            self._set(origin or self._untraced_origin(roots, where))

    def check_later(self, losses: list[Tensor], where: Where, first_step: int) -> None:
        """A device is not waited for. The graph is gone by the next look, but the step is known, for `--trace-from`."""
        if losses:
            sizes = self._readings.ask("largest", losses)

            def check() -> None:
                late = next((index for index, size in enumerate(sizes) if is_bad(size.value)), None)
                if late is not None and not self.ongoing:
                    self._evidence.origin = Origin("unknown", "", where.site(), first_step + late, exact=False)
                    self.ongoing = True

            self._readings.then(check)

    def after_backward(
        self, roots: list[Tensor], reached: list[Pair], trace: BackwardTrace | None, where: Where, looking: bool
    ) -> bool:
        """Returns whether this is the first backward of a row that is not finite."""
        if trace is not None:
            self._remember(trace, reached, where)
        if self._readings.pending and not self._found:
            return False  # the next loss will tell
        if looking:
            broken = any(is_bad(weight.gradient) for _, weight in reached)
        else:  # NaN spreads towards the input, so one gradient from there tells for all
            canary = self.canaries.get(where.path)
            tensor = next((tensor for tensor, weight in reached if weight is canary and probes.on_host(tensor)), None)
            broken = tensor is not None and tensor.grad is not None and is_bad(probes.total(tensor.grad))
        onset = (broken or self._found) and not self.ongoing
        if onset and not self._found:
            node = trace.first_non_finite() if trace is not None else None
            if trace is not None and node is not None:
                self._set(Origin("backward", trace.op_name(node), trace.site(node), 0))
            else:
                self._set(self._suspects(roots, where))
        self.ongoing = broken or self._found
        return onset

    def _remember(self, trace: BackwardTrace, reached: list[Pair], where: Where) -> None:
        if len(self._shapes) == MAX_SHAPES:
            self._shapes.clear()
            self.canaries.clear()
        self._shapes[where.path] = trace.names, [(op.name, op.where) if op else ("", None) for op in trace.ops]
        earliest = sorted((pair for pair in reached if pair[1].held or pair[1].record.moved), key=_age)[:3]
        if earliest:
            self.canaries[where.path] = min(earliest, key=lambda pair: pair[0].numel())[1]

    def _known_nodes(self, roots: list[Tensor], where: Where) -> list[tuple[Any, str, Site | None]]:
        nodes = nodes_below([root.grad_fn for root in roots])
        names, places = self._shapes.get(where.path, ([], []))
        if names != [node.name().rpartition("::")[2] for node in nodes]:
            return []
        known = [(node, name, at.site()) for node, (name, at) in zip(nodes, places, strict=True) if at]
        return sorted(known, key=lambda item: private.sequence_number(item[0]))

    def _untraced_origin(self, roots: list[Tensor], where: Where) -> Origin:
        """The graph still holds what each op saved, and that shows the first one to leave its domain."""
        for node, name, site in self._known_nodes(roots, where):
            try:
                saved = private.saved_tensors(node)
            except RuntimeError:  # freed, or changed in place: the user's own backward will say so
                break
            saved = {key: value.detach() if isinstance(value, Tensor) else value for key, value in saved.items()}
            inputs = [value for key, value in saved.items() if isinstance(value, Tensor) and "result" not in key]
            if any(math.isnan(probes.total(value) or 0.0) for value in inputs):
                return Origin("input", name, site, 0, exact=False)
            if isinstance(result := saved.get("result"), Tensor) and math.isnan(probes.total(result) or 0.0):
                return Origin("forward", name, site, 0, exact=node.name() in ops.HAZARDS)
            test = ops.HAZARDS.get(node.name())
            if test is not None and saved and all(value is not None for value in saved.values()) and test(saved).any():
                return Origin("forward", name, site, 0)
        return Origin("unknown", "", where.site(), 0, exact=False)

    def _suspects(self, roots: list[Tensor], where: Where) -> Origin:
        """After backward only the graph's shape is left. The op is one with a steep spot, above the spoilt weights."""
        suspects = {}
        for node, name, site in self._known_nodes(roots, where):
            squares = node.name() == "PowBackward0" and site is not None and site.text.endswith(("2", "(2)"))
            if node.name() in ops.STEEP_NODES and site is not None and not squares:
                gradients = [leaf.grad for leaf in leaves_below(node) if leaf.grad is not None]
                if any(is_bad(probes.total(gradient)) for gradient in gradients):
                    suspects[site] = name
        if not suspects:
            return Origin("unknown", "", where.site(), 0, exact=False)
        *others, last = suspects
        related = [Mark(site, "or here") for site in others[-3:]]
        return Origin("backward", suspects[last], last, 0, exact=False, related=related)


def _age(pair: Pair) -> int:
    return pair[1].record.id
