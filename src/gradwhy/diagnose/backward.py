"""The third link: backward runs."""

from collections.abc import Iterator

from gradwhy.diagnose import wording
from gradwhy.diagnose.case import Case
from gradwhy.findings import Finding


def backward_missing(case: Case) -> Iterator[Finding]:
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
            f"call `{target if target.isidentifier() else 'loss'}.backward()` before this step, after `zero_grad()`",
            label=f"no new gradient at {wording.plural(unfed.count, 'step')} in a row",
            related=[(loss, "this loss is still waiting for its backward")],
            since=0 if unfed.always else unfed.since_step,
        )
