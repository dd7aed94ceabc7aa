"""The fourth link: a gradient arrives that is neither zero nor NaN."""

from collections.abc import Iterator

from gradwhy.diagnose import divergence, status
from gradwhy.diagnose.context import Context
from gradwhy.diagnose.rules import terms
from gradwhy.diagnose.rules.graph import blocked_finding, by_blocker
from gradwhy.evidence import Blocker, Origin, Parameter, Streak
from gradwhy.findings import Finding, Level

VANISHED = 1e-5  # of the largest gradient in the same backward
BARELY_MOVES = 1e-5  # of the largest element, in a step
BELOW_EPSILON = 1e-10  # Adam divides by at least 1e-8
_BOUNDS = ("clamp", "min", "max", "hardtanh")


def non_finite(context: Context) -> Iterator[Finding]:
    if found := [p for p in context.open() if p.non_finite]:
        yield _non_finite_finding(context, found, "it spreads to {}")
    elif found := [p for p in context.open() if p.overflow.holds and not _is_left_to_scaler(context, p)]:
        note = "the weights are still finite, but every gradient since has been spoilt"
        yield _non_finite_finding(context, found, "it spreads to {}", note)


def _is_left_to_scaler(context: Context, p: Parameter) -> bool:
    """It overflows on purpose, unless the loss itself is the cause, or other code hides that from it."""
    skips = [holder.skipped for holder in context.holders(p)]
    is_hidden = any(each.samples for each in skips) and all(each.until < p.overflow.since for each in skips)
    return _is_scaled(context) and _origin(context).phase in ("backward", "unknown") and not is_hidden


def ends_on_bad_loss(context: Context, bad: Streak) -> Iterator[Finding]:
    """A step was taken on it. A script that checks the loss and skips that step has come to no harm."""
    if bad.count and bad.unusual and context.evidence.steps > bad.since_step and not _is_scaled(context):
        if found := [p for p in context.open() if p.moved and p.backward == context.evidence.last_backward]:
            yield _non_finite_finding(context, found, "the loss of {} is not finite from then on")


def _is_scaled(context: Context) -> bool:
    return context.evidence.scaled or any(optimizer.scaler_site for optimizer in context.evidence.optimizers)


def _origin(context: Context) -> Origin:
    return context.evidence.origin or Origin(
        "unknown", "", context.evidence.last_backward, context.evidence.steps, False
    )


def _non_finite_finding(context: Context, found: list[Parameter], effect: str, *notes: str) -> Finding:
    origin = _origin(context)
    subject = context.words.op(origin.op)
    in_general = "lower the learning rate, normalise the inputs, or clip the gradients"
    fix = context.words.safe_forms.get(origin.op, in_general)
    if origin.op in ("setitem", "tensor", "full", "fill", "masked_fill", "where"):
        message, fix = "this line puts in NaN or infinity", "use a finite value, or take those elements out before use"
    elif origin.phase == "input":
        message, fix = f"{subject} is given NaN or infinity", context.words.check_data
    elif origin.phase == "masked":
        message = f"{subject} is given NaN or infinity, which gets past the mask on its result into the gradient"
        fix = f"take those elements out before {subject}, or fill them with `nan_to_num` first"
    elif origin.phase == "step":
        message = "the step turns finite gradients into NaN or infinity"
        half = found[0].dtype == "float16"
        fix = context.words.half_overflows if half else fix
    elif origin.phase == "unknown":
        message = "NaN or infinity appears"
    else:
        message = f"{'the backward of ' if origin.phase == 'backward' else ''}{subject} makes NaN or infinity"
    if not origin.exact:
        doubt = "the op was not seen" if origin.phase == "unknown" else "this is the likely op"
        notes += (f"that step was not traced, so {doubt}; `--trace-from {origin.step}` will show it",)
    context.explained.update(p.id for p in context.parameters if p.moved)  # whatever they show now follows from it
    finding = context.finding(
        "non-finite",
        "error",
        found,
        origin.site,
        f"{message} at step {origin.step}, and {effect.format(context.share(found))}",
        fix,
        label="first seen here",
        related=origin.related,
        notes=list(notes),
        since=origin.step,
        sure=False,  # a rate finder diverges on purpose, and then puts the weights back
    )
    return divergence.name_it(context, finding)


def vanishing(context: Context) -> Iterator[Finding]:
    faint = [p for p in context.open() if context.should_learn(p) and p.relative_gradient and p.fed + p.unchanged.hits]
    faint = [p for p in faint if p.relative_gradient < VANISHED or p.gradient < BELOW_EPSILON]
    unheard = terms.unheard(context)
    faint = [p for p in faint if not (status.is_redundant(p) or p.id in unheard)]
    still = [p for p in faint if p.largest_move < BARELY_MOVES or (p.gradient < BELOW_EPSILON and context.decays(p))]
    if not any(len(p.shape) > 1 for p in still):
        context.excuse(still)  # a shift or scale that the next layer takes out again
        return
    models = {p.model for p in still}
    found = [p for p in faint if p.model in models]
    deepest = min(still, key=lambda p: p.relative_gradient)
    blocker = next((b for p in [deepest, *still] if (b := context.blocker(p, ("shrunk",))) is not None), None)
    # Further down it has underflowed to zero, and further up it is too small to change a float32.
    found += [p for p in context.open() if p.model in models and _fades_too(context, p, blocker) and p not in found]
    yield context.finding(
        "vanishing-gradient",
        "warning" if context.too_early or deepest.gradient > BELOW_EPSILON else "error",
        sorted(found, key=lambda p: p.id),
        blocker.site if blocker and blocker.site else deepest.backward,
        f"the gradient fades to {deepest.gradient:.0e} on its way back, so {context.share(found)} can hardly move",
        "add up logarithms, as `log_softmax` gives them, instead of multiplying small numbers"
        if blocker and blocker.op in ("prod", "cumprod", "exp", "mul")
        else "add residual connections or normalisation, and prefer ReLU or GELU to sigmoid and tanh in a deep stack",
        label=f"{context.words.op(blocker.op)} shrinks it most" if blocker and blocker.site else "",
        notes=[f"the largest gradient in the model is {max(p.gradient for p in context.parameters):.0e}"],
        sure=False,
    )


def _fades_too(context: Context, p: Parameter, blocker: Blocker | None) -> bool:
    if p.zero.count and not p.moved:
        killer = context.blocker(p, ("zero",))
        return killer is None or killer.arrives < 1e-20 or (blocker is not None and killer.site == blocker.site)
    return p.fed > 0 and p.largest_move < BARELY_MOVES and p.relative_gradient < 1e-2 and not status.is_redundant(p)


def zero(context: Context) -> Iterator[Finding]:
    pairs, unexplained, stalled = [], [], []
    for p in context.open():
        if not (context.should_learn(p) and context.holds(p.zero)) or status.is_redundant(p) or p.no_gradient.holds:
            continue
        cancels = p.net_gradient.at_most(status.CANCELLED)
        if cancels.hits and cancels.until >= p.zero.since:
            continue
        blocker = context.blocker(p, ("zero",), p.zero.since)
        origin = context.evidence.origin
        spoilt = (
            origin is not None and p.zero.since_step >= origin.step and any(q.non_finite for q in context.parameters)
        )
        if spoilt and not (blocker and blocker.flat):
            continue  # `abs` and `clamp` have slope 0 at NaN
        if not p.zero.always and not (blocker and blocker.flat) and _settled(context, p, blocker):
            continue
        if blocker is None:
            unexplained.append(p)
        elif blocker.zero_operand is not None:
            stalled.append((p, blocker))
        else:
            pairs.append((p, blocker))
    for blocker, found in by_blocker(pairs):
        level: Level = "error" if blocker.flat else "note" if context.too_early else "warning"
        if level == "warning" and (len(found) > 1 or found[0].zero.always) and blocker.op != "mul":
            level = "error"
        since = min(p.zero.since_step for p in found)
        if since and not blocker.flat and any(f.code == "inert-loss-term" for f in context.findings):
            level = "note"  # such as an expert that is no longer chosen, for want of a balancing term
        finding = blocked_finding(context, blocker, found, level, since)
        finding.sure = blocker.flat
        yield finding if blocker.flat or not finding.since else divergence.name_it(context, finding)
    yield from _zero_start(context, stalled)
    if unexplained:
        note, fix = context.unseen(unexplained[0].zero.since_step)
        yield context.finding(
            "zero-gradient",
            "note" if context.too_early else "warning",
            unexplained,
            unexplained[0].backward,
            f"the gradient of {context.share(unexplained)} is exactly zero, and the cause was not seen",
            fix,
            notes=[note],
        )


def _settled(context: Context, p: Parameter, blocker: Blocker | None) -> bool:
    """It learned, and then its hinge was met, its loss reached 0, or a learned scalar came to rest at its bound."""
    at_bound = blocker is not None and blocker.op.startswith(_BOUNDS) and set(p.shape) <= {1}
    return p.satisfied or context.converged or at_bound


def _zero_start(context: Context, stalled: list[tuple[Parameter, Blocker]]) -> Iterator[Finding]:
    """Weights that wait for an all-zero one. That is harmless if it has a gradient itself, as LoRA's B has."""
    known = context.evidence.parameters
    waiting = {p.id for p, _ in stalled}
    deadlocked = []
    for p, blocker in stalled:
        operand = known.get(blocker.zero_operand or -1)
        if operand is not None and (operand.id in waiting or not operand.trainable or operand.zero.always):
            deadlocked.append((p, blocker, operand))
        elif operand is not None and operand.id in context.stopped:
            context.stopped.add(p.id)  # by that parameter's own fault
    if deadlocked:
        found = [p for p, _, _ in deadlocked]
        _, blocker, operand = deadlocked[0]
        yield context.finding(
            "zero-gradient",
            "error",
            found,
            operand.zeroed_at or operand.built or blocker.site,
            f"weights that start at zero block each other's gradient, so {context.share(found)} cannot learn",
            "start them at small random values; of two factors in a row, only one may be zero",
            label=f"`{context.names.get(operand.id, 'this')}` is all zero",
            related=[(blocker.site, "the gradient is multiplied by those zeros here")],
        )
