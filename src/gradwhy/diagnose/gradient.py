"""The fourth link: a gradient arrives that is neither zero nor NaN."""

from collections.abc import Iterator

from gradwhy.diagnose import status
from gradwhy.diagnose.case import Case
from gradwhy.diagnose.graph import blocked_finding, by_blocker
from gradwhy.evidence import Blocker, Origin, Parameter
from gradwhy.findings import Finding, Level

VANISHED = 1e-5  # of the largest gradient in the same backward
BARELY_MOVES = 1e-5  # of the largest element, in a step
BELOW_EPSILON = 1e-10  # Adam divides by at least 1e-8
_BOUNDS = ("clamp", "min", "max", "hardtanh")


def non_finite(case: Case) -> Iterator[Finding]:
    origin = case.evidence.origin or Origin("unknown", "", case.evidence.last_backward, case.evidence.steps, False)
    found = [p for p in case.open() if p.non_finite]
    notes = []
    if not found:
        # A gradient scaler overflows on purpose, unless the loss itself is the cause.
        scaled = any(optimizer.scaler_site for optimizer in case.evidence.optimizers)
        found = [
            p for p in case.open() if p.overflow.holds and not (scaled and origin.phase in ("backward", "unknown"))
        ]
        notes.append("the weights are still finite, but every gradient since has been spoilt")
    if not found:
        return
    subject = case.words.op(origin.op)
    fix = case.words.safe_form(origin.op) or "lower the learning rate, normalise the inputs, or clip the gradients"
    if origin.op in ("setitem", "tensor", "full", "fill", "masked_fill", "where"):
        message, fix = "this line puts in NaN or infinity", "use a finite value, or take those elements out before use"
    elif origin.phase == "input":
        message, fix = f"{subject} is given NaN or infinity", case.words.check_data
    elif origin.phase == "step":
        message = "the step turns finite gradients into NaN or infinity"
        half = found[0].dtype == "float16"
        fix = case.words.half_overflows if half else fix
    elif origin.phase == "unknown":
        message = "NaN or infinity appears"
    else:
        message = f"{'the backward of ' if origin.phase == 'backward' else ''}{subject} makes NaN or infinity"
    if not origin.exact:
        doubt = "the op was not seen" if origin.phase == "unknown" else "this is the likely op"
        notes.append(f"that step was not traced, so {doubt}; `--trace-from {origin.step}` will show it")
    yield case.finding(
        "non-finite",
        "error",
        found,
        origin.site,
        f"{message} at step {origin.step}, and it spreads to {case.share(found)}",
        fix,
        label="first seen here",
        related=origin.related,
        notes=notes,
        since=origin.step,
        sure=False,  # a rate finder diverges on purpose, and then puts the weights back
    )
    case.explained.update(p.id for p in case.parameters if p.moved)  # whatever they show now follows from it


def vanishing(case: Case) -> Iterator[Finding]:
    faint = [p for p in case.open() if case.should_learn(p) and p.relative_gradient and p.fed + p.still.hits]
    faint = [p for p in faint if p.relative_gradient < VANISHED or p.gradient < BELOW_EPSILON]
    faint = [p for p in faint if not status.is_redundant(p)]
    still = [p for p in faint if p.largest_move < BARELY_MOVES or _only_decays(case, p)]
    if not any(len(p.shape) > 1 for p in still):
        case.excuse(still)  # a shift or scale that the next layer takes out again
        return
    models = {p.model for p in still}
    found = [p for p in faint if p.model in models]
    deepest = min(still, key=lambda p: p.relative_gradient)
    blocker = next((b for p in [deepest, *still] if (b := case.blocker(p, ("shrunk",))) is not None), None)
    # Further down it has underflowed to zero, and further up it is too small to change a float32.
    found += [p for p in case.open() if p.model in models and _fades_too(case, p, blocker) and p not in found]
    yield case.finding(
        "vanishing-gradient",
        "warning" if case.too_early or deepest.gradient > BELOW_EPSILON else "error",
        sorted(found, key=lambda p: p.id),
        blocker.site if blocker and blocker.site else deepest.backward,
        f"the gradient fades to {deepest.gradient:.0e} on its way back, so {case.share(found)} can hardly move",
        "add up logarithms, as `log_softmax` gives them, instead of multiplying small numbers"
        if blocker and blocker.op in ("prod", "cumprod", "exp", "mul")
        else "add residual connections or normalisation, and prefer ReLU or GELU to sigmoid and tanh in a deep stack",
        label=f"{case.words.op(blocker.op)} shrinks it most" if blocker and blocker.site else "",
        notes=[f"the largest gradient in the model is {max(p.gradient for p in case.parameters):.0e}"],
        sure=False,
    )


def _only_decays(case: Case, p: Parameter) -> bool:
    groups = [group for holder in case.holders(p) for group in holder.groups if p.id in group.parameters]
    return p.gradient < BELOW_EPSILON and any(group.decays for group in groups)


def _fades_too(case: Case, p: Parameter, blocker: Blocker | None) -> bool:
    if p.zero.count and not p.moved:
        killer = case.blocker(p, ("zero",))
        return killer is None or killer.arrives < 1e-20 or (blocker is not None and killer.site == blocker.site)
    return p.fed > 0 and p.largest_move < BARELY_MOVES and p.relative_gradient < 1e-2 and not status.is_redundant(p)


def zero(case: Case) -> Iterator[Finding]:
    pairs, unexplained, stalled = [], [], []
    for p in case.open():
        if not (case.should_learn(p) and case.holds(p.zero)) or status.is_redundant(p) or p.dry.holds:
            continue
        if p.cancels.hits and p.cancels.until >= p.zero.since:
            continue
        blocker = case.blocker(p, ("zero",), p.zero.since)
        origin = case.evidence.origin
        spoilt = origin is not None and p.zero.since_step >= origin.step and any(q.non_finite for q in case.parameters)
        if spoilt and not (blocker and blocker.flat):
            continue  # `abs` and `clamp` have slope 0 at NaN
        if not p.zero.always and not (blocker and blocker.flat) and _settled(case, p, blocker):
            continue
        if blocker is None:
            unexplained.append(p)
        elif blocker.zero_operand is not None:
            stalled.append((p, blocker))
        else:
            pairs.append((p, blocker))
    for blocker, found in by_blocker(pairs):
        level: Level = "error" if blocker.flat else "note" if case.too_early else "warning"
        if level == "warning" and (len(found) > 1 or found[0].zero.always) and blocker.op != "mul":
            level = "error"
        finding = blocked_finding(case, blocker, found, level, min(p.zero.since_step for p in found))
        finding.sure = blocker.flat
        yield finding
    yield from _zero_start(case, stalled)
    if unexplained:
        note, fix = case.unseen(unexplained[0].zero.since_step)
        yield case.finding(
            "zero-gradient",
            "note" if case.too_early else "warning",
            unexplained,
            unexplained[0].backward,
            f"the gradient of {case.share(unexplained)} is exactly zero, and the cause was not seen",
            fix,
            notes=[note],
        )


def _settled(case: Case, p: Parameter, blocker: Blocker | None) -> bool:
    """It learned, and then its hinge was met, its loss reached 0, or a learned scalar came to rest at its bound."""
    at_bound = blocker is not None and blocker.op.startswith(_BOUNDS) and set(p.shape) <= {1}
    return p.satisfied or case.evidence.loss_converged or at_bound


def _zero_start(case: Case, stalled: list[tuple[Parameter, Blocker]]) -> Iterator[Finding]:
    """Weights that wait for an all-zero one. That is harmless if it has a gradient itself, as LoRA's B has."""
    known = case.evidence.parameters
    waiting = {p.id for p, _ in stalled}
    deadlocked = []
    for p, blocker in stalled:
        operand = known.get(blocker.zero_operand or -1)
        if operand is not None and (operand.id in waiting or not operand.trainable or operand.zero.always):
            deadlocked.append((p, blocker, operand))
        elif operand is not None and operand.id in case.stopped:
            case.stopped.add(p.id)  # by that parameter's own fault
    if deadlocked:
        found = [p for p, _, _ in deadlocked]
        _, blocker, operand = deadlocked[0]
        yield case.finding(
            "zero-gradient",
            "error",
            found,
            operand.zeroed_at or operand.built or blocker.site,
            f"weights that start at zero block each other's gradient, so {case.share(found)} cannot learn",
            "start them at small random values; of two factors in a row, only one may be zero",
            label=f"`{case.names.get(operand.id, 'this')}` is all zero",
            related=[(blocker.site, "the gradient is multiplied by those zeros here")],
        )
