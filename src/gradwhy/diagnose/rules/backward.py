"""The third link: backward runs."""

from collections.abc import Iterator

from gradwhy.diagnose.context import Context
from gradwhy.findings import Finding
from gradwhy.text import syntax, words


def _never_scattered(context: Context) -> Iterator[Finding]:
    """Backward computes the gradient of a gathered weight, and it does not come back to the shard."""
    starved = [p for p in context.open() if p.sharded and p.no_gradient.holds and not p.reached]
    if found := [p for p in starved if p.net_gradient.samples and context.holders(p)]:
        yield context.finding(
            "backward-missing",
            "error",
            found,
            context.holders(found[0])[-1].step_site,
            f"backward never hands its gradients to the shards, so {context.share(found)} cannot learn",
            "switch gradient syncing back on for the last backward before each step",
            label="this step finds no gradient",
        )


def backward_missing(context: Context) -> Iterator[Finding]:
    yield from _never_scattered(context)
    for optimizer in context.evidence.optimizers:
        found = [p for p in context.open(context.held_by(optimizer)) if p.trainable]
        unfed = optimizer.unfed
        if not found or optimizer in context.misbuilt or not context.holds(unfed):
            continue
        if not unfed.always and optimizer.waiting_loss is None:
            continue  # its phase of training is over, and the loop still steps it
        loss = optimizer.waiting_loss
        target = syntax.target(loss.source[: loss.end_column]) if loss else ""
        yield context.finding(
            "backward-missing",
            "error",
            found,
            optimizer.step_site,
            f"`{optimizer.name}` steps with no backward before it, so {context.share(found)} cannot learn",
            context.words.run_backward.format(target if target.isidentifier() else "loss"),
            label=f"no new gradient at {words.count(unfed.count, 'step')} in a row",
            related=[(loss, "this loss is still waiting for its backward")],
            since=unfed.first_step,
        )
