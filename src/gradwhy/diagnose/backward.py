"""The third link: backward runs."""

from collections.abc import Iterator

from gradwhy import words
from gradwhy.diagnose.case import Case
from gradwhy.findings import Finding


def _never_scattered(case: Case) -> Iterator[Finding]:
    """Backward computes the gradient of a gathered weight, and it does not come back to the shard."""
    found = [
        p for p in case.open() if p.sharded and p.dry.holds and not p.reached and p.cancels.looks and case.holders(p)
    ]
    if found:
        yield case.finding(
            "backward-missing",
            "error",
            found,
            case.holders(found[0])[-1].step_site,
            f"backward never hands its gradients to the shards, so {case.share(found)} cannot learn",
            "switch gradient syncing back on for the last backward before each step",
            label="this step finds no gradient",
        )


def backward_missing(case: Case) -> Iterator[Finding]:
    yield from _never_scattered(case)
    for optimizer in case.evidence.optimizers:
        found = [p for p in case.open(case.held_by(optimizer)) if p.trainable]
        unfed = optimizer.unfed
        if not found or optimizer in case.misbuilt or not case.holds(unfed):
            continue
        if not unfed.always and optimizer.waiting_loss is None:
            continue  # its phase of training is over, and the loop still steps it
        loss = optimizer.waiting_loss
        target = loss.source.partition("=")[0].strip() if loss and "=" in loss.source else ""
        yield case.finding(
            "backward-missing",
            "error",
            found,
            optimizer.step_site,
            f"`{optimizer.name}` steps with no backward before it, so {case.share(found)} cannot learn",
            case.words.run_backward.format(target if target.isidentifier() else "loss"),
            label=f"no new gradient at {words.count(unfed.count, 'step')} in a row",
            related=[(loss, "this loss is still waiting for its backward")],
            since=0 if unfed.always else unfed.since_step,
        )
