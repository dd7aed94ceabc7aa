"""The fourth link: a gradient arrives that is neither zero nor NaN, and is still there at the step."""

from collections.abc import Iterator

from gradwhy.diagnose import status, wording
from gradwhy.diagnose.case import Case, grouped
from gradwhy.diagnose.graph import blocked_finding, by_blocker
from gradwhy.evidence import Blocker, Origin, Parameter, Site
from gradwhy.findings import Finding, Level

VANISHED = 1e-5  # of the largest gradient in the same backward
BARELY_MOVES = 1e-5  # of the largest element, in a step
BELOW_EPSILON = 1e-10  # Adam divides by at least 1e-8
_BOUNDS = ("clamp", "min", "max", "hardtanh")
_SAFE_FORMS = {
    "log": "keep its input above 0: use `F.logsigmoid`, `F.log_softmax` or a `..._with_logits` loss, or add 1e-8",
    "sqrt": "its slope is infinite at 0, and it is NaN below: use `(x + 1e-8).sqrt()`",
    "pow": "a fractional power has an infinite slope at 0, and is NaN below: add 1e-8 to the base",
    "div": "the divisor reaches 0: add 1e-8 to it, or `clamp(min=1e-8)` it",
    "exp": "it overflows: subtract the maximum first, or use `logsumexp`, `softmax` or `softplus`",
    "acos": "its slope is infinite at -1 and 1: clamp its input to `(-1 + 1e-6, 1 - 1e-6)`",
    "mean": "the mean of no elements is NaN: skip the term when its selection is empty",
    "softmax": "a row that is masked everywhere has no softmax: mask with a large finite number instead",
}
_CLIPPING = {
    "empty": (
        "clipping is given no parameters, so it clips nothing",
        "pass `model.parameters()` afresh or keep a `list(...)`: a generator is used up by its first reader",
    ),
    "no-gradient": ("clipping runs when there are no gradients to clip", "move it between `backward()` and `step()`"),
    "after-step": ("clipping runs after the step has used the gradients", "move it between `backward()` and `step()`"),
}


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
    subject = wording.op(origin.op)
    fix = _SAFE_FORMS.get(origin.op) or "lower the learning rate, normalise the inputs, or clip the gradients"
    if origin.op in ("setitem", "tensor", "full", "fill", "masked_fill", "where"):
        message, fix = "this line puts in NaN or infinity", "use a finite value, or take those elements out before use"
    elif origin.phase == "input":
        message, fix = f"{subject} is given NaN or infinity", "check the data with `torch.isfinite`, and mend it there"
    elif origin.phase == "step":
        message = "the step turns finite gradients into NaN or infinity"
        half = found[0].dtype == "float16"
        fix = "keep the weights in float32 and use `torch.autocast`: `eps` is 0 in float16" if half else fix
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


def _step_site(case: Case, p: Parameter) -> Site | None:
    return next((holder.step_site for holder in reversed(case.holders(p)) if holder.step_site), p.updated_at)


def _misbuilt(case: Case, p: Parameter) -> bool:
    return any(holder is wrong for holder in case.holders(p) for wrong in case.misbuilt)


def cleared(case: Case) -> Iterator[Finding]:
    emptied = [p for p in case.open() if case.holds(p.cleared) and not _misbuilt(case, p)]
    for site, found in grouped(emptied, lambda p: p.cleared_at).items():
        step = _step_site(case, found[0])
        yield case.finding(
            "grad-cleared",
            "error",
            found,
            site or step,
            f"gradients are cleared between backward and the step, so {case.share(found)} cannot learn",
            f"move `{wording.code(site, 'zero_grad()')}` before the backward, or after the step",
            label=f"a gradient of {max(p.gradient for p in found):.1e} is thrown away here",
            related=[(found[0].backward, "backward fills them here"), (step, "this step finds none")],
            since=0 if found[0].cleared.always else found[0].cleared.since_step,
        )


def partly_cleared(case: Case) -> Iterator[Finding]:
    def mostly(p: Parameter) -> bool:
        return p.partly_cleared.hits >= 0.8 * p.partly_cleared.looks and p.partly_cleared.hits > (p.batches_lost < 4)

    losing = [p for p in case.open() if mostly(p) and not _misbuilt(case, p)]
    for site, found in grouped(losing, lambda p: p.cleared_at).items():
        step, batches = _step_site(case, found[0]), max(p.batches_lost for p in found)
        if case.evidence.steps == 1 and not case.cut_short:
            message = f"the optimizer steps once in {batches + 1} batches, so all but the last are wasted"
            fix = "indent the step into the loop, after the backward"
            yield case.finding("step-missing", "error", found, step, message, fix, label="this is outside the loop")
            continue
        yield case.finding(
            "grad-cleared",
            "error",
            found,
            site or step,
            f"gradients are cleared while they accumulate, so a step loses {batches} of its {batches + 1} batches",
            f"call `{wording.code(site, 'zero_grad()')}` only right after the step; or step after every batch",
            stuck=False,
            label="this throws away gradients that no step has used",
            related=[(step, "this step sees the last batch alone")],
        )


def accumulating(case: Case) -> Iterator[Finding]:
    def mostly(p: Parameter) -> bool:
        return p.carried.holds or p.carried.hits >= max(0.7 * p.carried.looks, 2)

    carrying = [p for p in case.open() if mostly(p) and _step_site(case, p) and not _misbuilt(case, p)]
    for site, found in grouped(carrying, lambda p: _step_site(case, p)).items():
        holders = case.holders(found[0])
        clear = f"call `{holders[-1].name}.zero_grad()`" if holders else "set each `.grad` to `None`"
        yield case.finding(
            "grad-accumulating",
            "error",
            found,
            site or found[0].backward,
            "gradients are not cleared between steps, so each step applies the old ones again",
            f"{clear} once in every step, before the backward",
            stuck=False,
            label="uses the sum of this gradient and the earlier ones",
            related=[(found[0].backward, "backward adds to what is there")],
        )


def clipping(case: Case) -> Iterator[Finding]:
    if not case.anything_moved:
        return
    for clip in case.evidence.clippings:
        if clip.idle.count >= max(clip.idle.looks - 1, 2):  # a generator may still be good for the first call
            message, fix = _CLIPPING[clip.reason]
            label = f"{wording.plural(clip.idle.count, 'call')} with nothing to clip"
            yield case.finding("clipping-ineffective", "error", [], clip.site, message, fix, stuck=False, label=label)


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
        label=f"{wording.op(blocker.op)} shrinks it most" if blocker and blocker.site else "",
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
        level = (
            "error"
            if level == "warning" and (len(found) > 1 or found[0].zero.always) and blocker.op != "mul"
            else level
        )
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
