"""Notice a NaN or an infinity within a step of its birth, and name its op, or the likely ones."""

from collections.abc import Hashable
from typing import Literal

from gradwhy.evidence import Evidence, Mark, Origin
from gradwhy.observe.common.clock import Pass
from gradwhy.observe.common.dataflow import Op, ancestry
from gradwhy.observe.common.nonfinite import NonFinite, is_bad, traced_origin
from gradwhy.observe.gluon import ops, probes
from gradwhy.observe.gluon.arrays import Array
from gradwhy.observe.gluon.flow import GluonFlow

MAX_LINES = 8


class GluonNonFinite(NonFinite):
    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._hazards: dict[Hashable, list[Op]] = {}  # of the last traced loss of each backward
        self._unread: list[Array] = []
        self._found = False

    def before_backward(self, backward: Pass, looking: bool) -> None:
        """Between looks, a loss is read one backward late: by then the engine has it, so nothing is waited for."""
        if backward.loss is not None:
            if len(self._hazards) == MAX_LINES:
                self._hazards.clear()
            below = ancestry([backward.loss], self._evidence.time)
            self._hazards[backward.where.path] = [_bare(op) for op in below if op.name in ops.HAZARDS | ops.STEEP]
        losses = backward.roots if looking else self._unread
        self._unread = [] if looking else [root.detach() for root in backward.roots]
        self._found = any(is_bad(probes.largest(loss)) for loss in losses)
        if self._found and not self.ongoing:
            origin = traced_origin(backward.loss) if backward.loss is not None else None
            self._set(origin or self._likely("forward", self._hazards.get(backward.where.path, []), backward))

    def after_backward(self, backward: Pass, flow: GluonFlow | None) -> bool:
        """Returns whether this is the first backward of a row that is not finite."""
        broken = any(is_bad(weight.gradient) for _, weight in backward.reached)
        onset = (broken or self._found) and not self.ongoing
        if onset and not self._found:
            steep = [op for op in self._hazards.get(backward.where.path, []) if op.name in ops.STEEP]
            node = flow.first_non_finite() if flow is not None else None
            if flow is not None and node is not None and (flow.op_name(node) in ops.STEEP or not steep):
                self._set(Origin("backward", flow.op_name(node), flow.site(node), 0))
            else:
                self._set(self._likely("backward", steep, backward))
        self.ongoing = broken or self._found
        return onset

    def _likely(self, phase: Literal["forward", "backward"], suspects: list[Op], backward: Pass) -> Origin:
        found = {site: op.name for op in suspects if (site := op.site()) and not site.text.endswith("2")}
        if not found:
            return Origin("unknown", "", backward.where.site(), 0, exact=False)
        first, *others = sorted(found, key=lambda site: found[site] in ("div", "pow"))
        return Origin(
            phase, found[first], first, 0, exact=False, related=[Mark(site, "or here") for site in others[:3]]
        )


def _bare(op: Op) -> Op:
    """Without the dataflow behind it."""
    return Op(op.name, op.where, (), op.time)
