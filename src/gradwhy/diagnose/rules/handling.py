"""The rest of the fourth link: the gradient is still there at the step, whole, and alone."""

from collections.abc import Iterable, Iterator

from gradwhy.diagnose import wording
from gradwhy.diagnose.context import Context, grouped
from gradwhy.evidence import Clipping, Parameter, Site, Streak
from gradwhy.findings import Finding
from gradwhy.text import words

_CLIPPING = {
    "empty": "clipping is given no parameters, so it clips nothing",
    "no-gradient": "clipping runs when there are no gradients to clip",
    "after-step": "clipping runs after the step has used the gradients",
}


def _step_site(context: Context, p: Parameter) -> Site | None:
    return next((holder.step_site for holder in reversed(context.holders(p)) if holder.step_site), p.updated_at)


def _well_held(context: Context, parameters: Iterable[Parameter]) -> list[Parameter]:
    """Without those of an optimizer that has been reported for holding the wrong tensors."""
    wrong = set(map(id, context.misbuilt))
    return [p for p in parameters if wrong.isdisjoint(map(id, context.holders(p)))]


def cleared(context: Context) -> Iterator[Finding]:
    emptied = [p for p in _well_held(context, context.open()) if context.holds(p.cleared)]
    for site, found in grouped(emptied, lambda p: p.cleared_at).items():
        step = _step_site(context, found[0])
        yield context.finding(
            "grad-cleared",
            "error",
            found,
            site or step,
            f"gradients are cleared between backward and the step, so {context.share(found)} cannot learn",
            f"move `{wording.code(site, 'zero_grad()')}` before the backward, or after the step",
            label=f"a gradient of {max(p.gradient for p in found):.1e} is thrown away here",
            related=[(found[0].backward, "backward fills them here"), (step, "this step finds none")],
            since=found[0].cleared.first_step,
        )


def _mostly_lost(p: Parameter, losing: Streak) -> bool:
    began_late = losing.holds and losing.count >= 5
    return began_late or (losing.hits >= 0.8 * losing.samples and losing.hits > (p.batches_lost < 4))


def _step_outside_loop(context: Context, found: list[Parameter], batches: int) -> Finding:
    message = f"the optimizer steps once in {batches + 1} batches, so all but the last are wasted"
    fix, step = "indent the step into the loop, after the backward", _step_site(context, found[0])
    return context.finding("step-missing", "error", found, step, message, fix, label="this is outside the loop")


def overwritten(context: Context) -> Iterator[Finding]:
    losing = [p for p in _well_held(context, context.open()) if _mostly_lost(p, p.overwritten) or p.overwritten.holds]
    for site, found in grouped(losing, lambda p: p.overwritten_at).items():
        step, batches = _step_site(context, found[0]), max(p.batches_lost for p in found)
        first = found[0].overwritten_from
        if context.evidence.steps == 1 and not context.cut_short:
            yield _step_outside_loop(context, found, batches)
            continue
        accumulate = 'set `grad_req="add"`, and call `zero_grad()` after each step'
        yield context.finding(
            "grad-overwritten",
            "error",
            found,
            site,
            f"this backward replaces a gradient that no step has used, so a step loses {batches} of its {batches + 1}",
            accumulate if first == site else f"add the losses and call `backward` once; or {accumulate}",
            stuck=False,
            label='with `grad_req="write"`, this overwrites and does not add',
            related=[(first, "the gradient that is lost"), (step, "this step sees the last alone")],
            since=found[0].overwritten.first_step,
        )


def partly_cleared(context: Context) -> Iterator[Finding]:
    losing = [p for p in _well_held(context, context.open()) if _mostly_lost(p, p.partly_cleared)]
    for site, found in grouped(losing, lambda p: p.cleared_at).items():
        step, batches = _step_site(context, found[0]), max(p.batches_lost for p in found)
        if context.evidence.steps == 1 and not context.cut_short:
            yield _step_outside_loop(context, found, batches)
            continue
        yield context.finding(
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


def accumulating(context: Context) -> Iterator[Finding]:
    def mostly(p: Parameter) -> bool:
        return p.not_cleared.holds or p.not_cleared.hits >= max(0.7 * p.not_cleared.samples, 2)

    candidates = [*context.open(), *(p for p in context.parameters if p.non_finite)]  # it may be why they diverged
    carrying = [p for p in _well_held(context, candidates) if mostly(p) and _step_site(context, p)]
    for site, found in grouped(carrying, lambda p: _step_site(context, p)).items():
        holders = context.holders(found[0])
        clear = context.words.clear.format(holders[-1].name) if holders else context.words.clear_by_hand
        yield context.finding(
            "grad-accumulating",
            "error",
            found,
            site,
            "gradients are not cleared between steps, so each step applies the old ones again",
            f"{clear} once in every step, before the backward",
            stuck=False,
            label="uses the sum of this gradient and the earlier ones",
            related=[(found[0].backward, "backward adds to what is there")],
        )


def clipping(context: Context, clippings: list[Clipping]) -> Iterator[Finding]:
    if not context.anything_moved:
        return
    old = (context.evidence.parameters[number] for number in context.replaced)
    over = max((p.moved_time for p in old), default=-1)  # the training of a model that has been replaced
    for clip in clippings:
        # A generator may still be good for the first call.
        if clip.idle.until > over and clip.idle.count >= max(clip.idle.samples - 1, 2):
            message = _CLIPPING[clip.reason]
            fix = context.words.list_afresh if clip.reason == "empty" else "move it between `backward()` and `step()`"
            when = "that came too late" if clip.reason == "after-step" else "with nothing to clip"
            label = f"{words.count(clip.idle.count, 'call')} {when}"
            yield context.finding(
                "clipping-ineffective", "error", [], clip.site, message, fix, stuck=False, label=label
            )
