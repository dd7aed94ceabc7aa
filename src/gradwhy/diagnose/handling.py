"""The rest of the fourth link: the gradient is still there at the step, whole, and alone."""

from collections.abc import Iterator

from gradwhy import words
from gradwhy.diagnose import wording
from gradwhy.diagnose.case import Case, grouped
from gradwhy.evidence import Parameter, Site, Streak
from gradwhy.findings import Finding

_CLIPPING = {
    "empty": "clipping is given no parameters, so it clips nothing",
    "no-gradient": "clipping runs when there are no gradients to clip",
    "after-step": "clipping runs after the step has used the gradients",
}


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


def _mostly_lost(p: Parameter, losing: Streak) -> bool:
    return losing.hits >= 0.8 * losing.looks and losing.hits > (p.batches_lost < 4)


def _step_outside_loop(case: Case, found: list[Parameter], batches: int) -> Finding:
    message = f"the optimizer steps once in {batches + 1} batches, so all but the last are wasted"
    fix, step = "indent the step into the loop, after the backward", _step_site(case, found[0])
    return case.finding("step-missing", "error", found, step, message, fix, label="this is outside the loop")


def overwritten(case: Case) -> Iterator[Finding]:
    losing = [
        p for p in case.open() if (_mostly_lost(p, p.overwritten) or p.overwritten.holds) and not _misbuilt(case, p)
    ]
    for site, found in grouped(losing, lambda p: p.overwritten_at).items():
        batches, first = max(p.batches_lost for p in found), found[0].overwritten_from
        if case.evidence.steps == 1 and not case.cut_short:
            yield _step_outside_loop(case, found, batches)
            continue
        accumulate = 'set `grad_req="add"`, and call `zero_grad()` after each step'
        yield case.finding(
            "grad-overwritten",
            "error",
            found,
            site,
            f"this backward replaces a gradient that no step has used, so a step loses {batches} of its {batches + 1}",
            accumulate if first == site else f"add the losses and call `backward` once; or {accumulate}",
            stuck=False,
            label='with `grad_req="write"`, this overwrites and does not add',
            related=[
                (first, "the gradient that is lost"),
                (_step_site(case, found[0]), "this step sees the last alone"),
            ],
            since=0 if found[0].overwritten.always else found[0].overwritten.since_step,
        )


def partly_cleared(case: Case) -> Iterator[Finding]:
    losing = [p for p in case.open() if _mostly_lost(p, p.partly_cleared) and not _misbuilt(case, p)]
    for site, found in grouped(losing, lambda p: p.cleared_at).items():
        step, batches = _step_site(case, found[0]), max(p.batches_lost for p in found)
        if case.evidence.steps == 1 and not case.cut_short:
            yield _step_outside_loop(case, found, batches)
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

    candidates = [*case.open(), *(p for p in case.parameters if p.non_finite)]  # it may be why they diverged
    carrying = [p for p in candidates if mostly(p) and _step_site(case, p) and not _misbuilt(case, p)]
    for site, found in grouped(carrying, lambda p: _step_site(case, p)).items():
        holders = case.holders(found[0])
        clear = case.words.clear.format(holders[-1].name) if holders else case.words.clear_by_hand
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
            message = _CLIPPING[clip.reason]
            fix = case.words.list_afresh if clip.reason == "empty" else "move it between `backward()` and `step()`"
            label = f"{words.count(clip.idle.count, 'call')} with nothing to clip"
            yield case.finding("clipping-ineffective", "error", [], clip.site, message, fix, stuck=False, label=label)
