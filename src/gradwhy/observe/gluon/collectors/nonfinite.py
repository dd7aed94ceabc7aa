"""Notice a NaN or an infinity within a step of its birth, and name its op, or the likely ones."""

import math
from collections.abc import Hashable
from typing import Literal

from gradwhy.evidence import Mark, Origin
from gradwhy.observe.collector import Backward
from gradwhy.observe.collectors.nonfinite import NonFinite, is_bad, traced_origin
from gradwhy.observe.gluon import measure, ops
from gradwhy.observe.gluon.variables import Gradient
from gradwhy.observe.loop import Loop
from gradwhy.observe.trace.dataflow import Op

MAX_LINES = 8


class GluonNonFinite(NonFinite):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._hazards: dict[Hashable, list[Op]] = {}  # of the last traced loss of each backward
        self._unread: list[Gradient] = []
        self._unread_step = 0
        self._found = self._late = False

    def before_backward(self, backward: Backward) -> None:
        """Between looks, one gradient is read a backward late: by then the engine has it, so nothing is waited for."""
        if backward.loss is not None:
            if len(self._hazards) == MAX_LINES:
                self._hazards.clear()
            below = backward.ops
            self._hazards[backward.where.path] = [_bare(op) for op in below if _is_hazard(op)]
        unread, self._unread = self._unread, []
        self._late = any(is_bad(measure.largest(row)) for row in unread)
        roots = backward.roots if self._tracker.sampling else []
        self._found = self._late or any(is_bad(measure.largest(root)) for root in roots)
        if self._found and not self._tracker.spoilt:
            origin = traced_origin(backward.loss) if backward.loss is not None and not self._late else None
            origin = origin or self._likely("forward", self._hazards.get(backward.where.path, []), backward)
            self._set(origin, self._unread_step if self._late else None)

    def after_backward(self, backward: Backward) -> None:
        broken = any(is_bad(weight.gradient) for _, weight in backward.reached)
        if broken and not (self._found or self._tracker.spoilt):
            self._set(self._behind_a_finite_loss(backward))
        self._note_gradients(broken or self._found)
        if not self._tracker.sampling and backward.reached and not backward.returns:
            # NaN spreads towards the input, so the first weight tells for all, even if a ReLU hid it from the loss.
            gradient = min(backward.reached, key=lambda pair: pair[1].record.id)[0].gradient
            self._unread, self._unread_step = gradient.first_row, self._evidence.steps  # a row meets every input

    def _behind_a_finite_loss(self, backward: Backward) -> Origin:
        flow = backward.flow
        below = backward.ops
        spoilt = next((op for op in below if math.isnan(op.total or 0.0)), None)
        if spoilt is not None and (origin := traced_origin(spoilt)) is not None:
            return origin
        steep = [op for op in self._hazards.get(backward.where.path, []) if op.name in ops.STEEP and op.graph]
        node = flow.first_non_finite() if flow is not None else None
        if flow is not None and node is not None and (flow.op_name(node) in ops.STEEP or not steep):
            return Origin("backward", flow.op_name(node), flow.site(node), 0)
        return self._likely("backward", steep, backward)

    def _likely(self, phase: Literal["forward", "backward"], suspects: list[Op], backward: Backward) -> Origin:
        found = {site: op.name for op in suspects if (site := op.site())}
        exact = backward.traced and not self._late  # tracing it again would show no more
        if not found:
            return Origin("unknown", "", backward.where.site(), 0, exact)
        first, *others = sorted(found, key=lambda site: found[site] in ("div", "pow"))
        return Origin(phase, found[first], first, 0, exact, [Mark(site, "or here") for site in others[:3]])


def _is_hazard(op: Op) -> bool:
    """A whole power, such as a square, has a value and a slope everywhere."""
    whole_power = op.exponent is not None and op.exponent >= 0 and op.exponent.is_integer()
    return op.name in ops.HAZARDS | ops.STEEP and not whole_power


def _bare(op: Op) -> Op:
    """Without the dataflow behind it."""
    bare = Op(op.name, op.where, (), op.time)
    bare.graph = bool(op.joined)
    return bare
