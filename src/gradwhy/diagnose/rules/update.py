"""The last link: the update changes the parameter, and stays."""

from collections.abc import Iterator

from gradwhy.diagnose import status
from gradwhy.diagnose.context import Context, grouped
from gradwhy.diagnose.rules import terms
from gradwhy.evidence import Parameter
from gradwhy.evidence.gradients import StaleCast
from gradwhy.findings import Finding

NEGLIGIBLE_MOVE = {"float32": 2e-7, "float64": 1e-15}  # about one rounding step of the largest element
FEW_ELEMENTS = 0.03  # in half precision even a healthy step rounds away in many elements
_CONSTRAINTS = ("clamp", "renorm", "normalize", "relu", "div", "mul", "masked_fill")


def overwritten(context: Context) -> Iterator[Finding]:
    def reset(p: Parameter) -> bool:
        if p.write_op.startswith("clamp") and (p.undone.always or (p.moved <= 1 and p.unchanged.holds)):
            return p.fed > 10  # pinned from the first step on, which is right for an idle constraint's multiplier
        if p.write_keeps_value and (p.write_op.startswith(_CONSTRAINTS) or p.undone.hits < 0.8 * p.undone.samples):
            return False  # a constraint that holds it at a bound
        return p.undone.holds or p.redrawn.holds

    for site, found in grouped(filter(reset, context.open()), lambda p: p.written_at).items():
        streak = found[0].undone if found[0].undone.holds else found[0].redrawn
        step = next((holder.step_site for holder in context.holders(found[0])), None)
        pinned = found[0].write_op.startswith("clamp")
        fix = "check the bounds: they hold it in one place" if pinned else "write these values once, before the loop"
        yield context.finding(
            "update-overwritten",
            "note" if pinned else "error",
            found,
            site or step,
            f"every step's update is overwritten, so {context.share(found)} cannot learn",
            fix if site else "look for a write through numpy or in another thread",
            label="this write undoes the step" if site else "the values are back before the next backward",
            related=[(step, "the step that is undone")],
            since=streak.first_step,
        )


def _not_written_back(context: Context) -> Iterator[Finding]:
    if found := [p for p in context.open() if p.left_behind.count >= 3 and context.holders(p)]:
        holder = context.holders(found[0])[-1]
        yield context.finding(
            "update-lost",
            "error",
            found,
            holder.step_site,
            f"`{holder.name}` updates copies, and nothing writes them back, so {context.share(found)} cannot learn",
            "after this step, copy each master into its weight: `p.copy_(master)` under `torch.no_grad()`",
            label="this moves the copies alone",
            related=[(holder.built, "the optimizer")],
            sure=False,  # they may be written back every so often
        )


def landed_on_copy(context: Context) -> Iterator[Finding]:
    yield from _not_written_back(context)
    lost = [p for p in context.open() if p.copy_updated_at and not p.updated_at and not p.moved and p.unchanged.always]
    for site, found in grouped(lost, lambda p: p.copy_updated_at).items():
        yield context.finding(
            "update-lost",
            "error",
            found,
            site,
            f"the update makes a new tensor and leaves the old one as it was, so {context.share(found)} cannot learn",
            context.words.update_in_place,
            label="this result is never written to the parameter",
        )


def _too_small(p: Parameter) -> bool:
    if p.fed < 2:
        return p.updated_at is not None and not p.moved and p.unchanged.holds
    if p.dtype in NEGLIGIBLE_MOVE:
        return p.largest_move < NEGLIGIBLE_MOVE[p.dtype] and p.moved_share < 3 * FEW_ELEMENTS
    return not p.moved or 0 < p.moved_share < FEW_ELEMENTS


def too_small(context: Context) -> Iterator[Finding]:
    lost = [p for p in context.open() if p.trainable and _too_small(p) and not status.is_redundant(p)]
    unheard = terms.unheard(context)
    for found in grouped((p for p in lost if p.id not in unheard), lambda p: p.dtype).values():
        first = found[0]
        holder = next(reversed(context.holders(first)), None)
        half = first.dtype not in NEGLIGIBLE_MOVE
        if not half and all(len(p.shape) < 2 and p.relative_gradient < 1e-3 for p in found):
            context.excuse(found)  # a shift or scale that hardly matters to the loss
            continue
        rates = [group.peak_rate for group in holder.groups if first.id in group.parameters] if holder else []
        warming = holder is not None and any(0 < g.peak_rate == g.rate != g.first_rate for g in holder.groups)
        step = first.updated_at or (holder.step_site if holder else None)
        chosen = first.converted_at if half else holder.built if holder and not first.updated_at else None
        everything = len(found) >= 0.8 * sum(p.fed > 0 for p in context.parameters)
        early = context.too_early or (warming and context.cut_short)
        yield context.finding(
            "update-lost",
            "note" if early else "error" if everything or half else "warning",
            found,
            chosen or step,
            f"the step is too small to change a {first.dtype} value, so {context.share(found)} cannot learn",
            context.words.half_rounds if half else "raise the learning rate",
            label="the update rounds away" + (f" at a rate of {rates[0]:.0e}" if rates else ""),
            related=[(step, "this step leaves all or nearly all their elements as they were")],
            sure=False,
        )


def stale_casts(context: Context, casts: list[StaleCast]) -> Iterator[Finding]:
    for cast in casts:
        if cast.seen > 1 and (found := [p for p in context.open(context.known(cast.parameters)) if p.moved]):
            yield context.finding(
                "update-lost",
                "error",
                found,
                cast.site or found[0].backward,
                f"`autocast` keeps its old copies of {context.share(found)}, so the model never sees an update",
                "put only the forward pass and the loss inside `autocast`: it drops its copies when the block ends",
                label="this block has the optimizer's step inside it",
                related=[
                    (holder.step_site, "this moves the weights, and not the copies")
                    for holder in context.holders(found[0])
                ],
            )
