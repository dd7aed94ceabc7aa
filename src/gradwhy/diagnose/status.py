"""Each parameter's state at the end of the run."""

from gradwhy.diagnose.context import DRAWN, Context
from gradwhy.evidence import Parameter
from gradwhy.findings import WORST_FIRST, ParameterStatus, Status

CANCELLED = 1e-3  # of the largest part; rounding noise is far below it, and a real sum far above


def is_redundant(p: Parameter) -> bool:
    streaks = (ratio.at_most(CANCELLED) for ratio in (p.net_gradient, p.net_gradient_in_step) if ratio.streaks)
    return any(streak.hits > 0 and streak.hits >= 0.9 * streak.samples for streak in streaks)


def is_derived(p: Parameter) -> bool:
    """One write may be a checkpoint being loaded, unless the model is also run without a graph, as a target is."""
    return not p.moved and p.written >= (1 if any(blocker.kind == "disabled" for blocker in p.blockers) else 2)


def of(context: Context, p: Parameter) -> Status:
    if p.non_finite:
        return "non-finite"
    if not p.trainable and p.registration not in DRAWN:
        if p.moved_while_frozen and p.moved_without_gradient.count:
            return "decay-only"
        if (p.moved or is_redundant(p)) and p.frozen_step >= context.evidence.steps - 1 and p.id not in context.stopped:
            return "learning" if p.moved else "redundant"  # frozen for a GAN's other half, or for export
        return "derived" if is_derived(p) else "frozen"
    if p.id in context.stopped:
        decays = p.moved_without_gradient.count or (p.moved and p.largest_move > 1e-5 and p.gradient < 1e-10)
        return "decay-only" if decays else "stuck"
    if is_redundant(p) or p.id in context.negligible:
        return "redundant"
    if p.moved:
        return "learning"
    if p.id in context.unobserved:
        return "not-observed"
    if is_derived(p):
        return "derived"
    if p.moved_without_gradient.count:
        return "decay-only"
    return "stuck" if context.should_learn(p) else "frozen"


def merge(statuses: list[ParameterStatus]) -> list[ParameterStatus]:
    """When ranks disagree, the state that needs attention wins."""
    merged: dict[str, ParameterStatus] = {}
    for entry in statuses:
        known = merged.setdefault(entry.name, entry)
        states = {known.status, entry.status}
        learns_somewhere = entry.sharded and "learning" in states and "non-finite" not in states
        known.status = "learning" if learns_somewhere else min(states, key=WORST_FIRST.index)
    return list(merged.values())
