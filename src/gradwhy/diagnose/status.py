"""Each parameter's state at the end of the run."""

from gradwhy.diagnose.case import DRAWN, Case
from gradwhy.evidence import Parameter
from gradwhy.findings import WORST_FIRST, ParameterStatus, Status


def is_redundant(p: Parameter) -> bool:
    return p.cancels.hits > 0 and p.cancels.hits >= 0.9 * p.cancels.looks


def is_derived(p: Parameter) -> bool:
    """One write may be a checkpoint being loaded, unless the model is also run without a graph, as a target is."""
    return not p.moved and p.written >= (1 if any(blocker.kind == "disabled" for blocker in p.blockers) else 2)


def of(case: Case, p: Parameter) -> Status:
    if p.non_finite:
        return "non-finite"
    if not p.trainable and p.standing not in DRAWN:
        if p.coasted_frozen and p.coasting.count:
            return "decay-only"
        if p.moved and p.frozen_step >= case.evidence.steps - 1 and p.id not in case.stopped:
            return "learning"  # frozen for a GAN's other half, or for export
        return "derived" if is_derived(p) else "frozen"
    if p.id in case.stopped:
        return (
            "decay-only" if p.coasting.count or (p.moved and p.largest_move > 1e-5 and p.gradient < 1e-10) else "stuck"
        )
    if is_redundant(p) or p.id in case.negligible:
        return "redundant"
    if p.moved:
        return "learning"
    if is_derived(p):
        return "derived"
    if p.coasting.count:
        return "decay-only"
    return "stuck" if case.should_learn(p) else "frozen"


def merge(statuses: list[ParameterStatus]) -> list[ParameterStatus]:
    """When ranks disagree, the state that needs attention wins."""
    merged: dict[str, ParameterStatus] = {}
    for entry in statuses:
        known = merged.setdefault(entry.name, entry)
        states = {known.status, entry.status}
        learns_somewhere = entry.sharded and "learning" in states and "non-finite" not in states
        known.status = "learning" if learns_somewhere else min(states, key=WORST_FIRST.index)
    return list(merged.values())
