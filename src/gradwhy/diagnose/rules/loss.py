"""The loss function is given something other than it expects."""

import math
from collections.abc import Iterator
from itertools import pairwise

from gradwhy.diagnose import progress
from gradwhy.diagnose.context import Context
from gradwhy.diagnose.progress import Progress
from gradwhy.diagnose.wording import code, operands
from gradwhy.evidence import Site
from gradwhy.evidence.losses import Broadcast, Criterion, Curve, Head, Objective, Trait
from gradwhy.findings import Finding, Level
from gradwhy.text import words
from gradwhy.text.words import figure

OUTSIDE = 0.15  # of the targets
FLOOR = 0.1  # of the constant's score
SMOOTHED = (-0.25, 1.25)  # binary labels that have had noise added
ENOUGH_TARGETS = 32

Objectives = dict[int, Objective]

_MAKES = {"softmax": "probabilities", "sigmoid": "probabilities", "relu": "values that are never negative"}


def _is_new(context: Context, site: Site | None) -> bool:
    """A softmax over one class, or a dead last ReLU, has been reported for its gradient."""
    taken = {(f.site.file, f.site.line) for f in context.findings if f.site and f.level != "note"}
    return site is None or (site.file, site.line) not in taken


def _name(criterion: Criterion) -> str:
    return f"`{criterion.op}`" if criterion.op else "the loss"


def _targets(criterion: Criterion) -> str:
    return operands(criterion.site, "scores", "targets")[1] if criterion.op else "targets"


def _always(criterion: Criterion, trait: Trait) -> bool:
    return criterion.traits.get(trait, 0) == criterion.batches > 0


def _given(criterion: Criterion) -> str:
    return f"values from {figure(criterion.lowest)} to {figure(criterion.highest)}"


def input_mismatch(context: Context, objectives: Objectives) -> Iterator[Finding]:
    for objective in objectives.values():
        checks = (_squashed, _not_logarithms, _wrong_axis, _wrong_targets)
        found = (check(context, criterion) for criterion in objective.criteria for check in checks)
        finding = next(filter(None, found), None) or (
            objective.renormalised and _twice(context, *objective.renormalised)
        )
        if finding and _is_new(context, finding.site):
            yield finding


def _mismatch(
    context: Context,
    level: Level,
    site: Site | None,
    message: str,
    fix: str,
    label: str,
    *related: tuple[Site | None, str],
) -> Finding:
    return context.finding(
        "loss-input-mismatch", level, [], site, message, fix, stuck=False, label=label, related=related
    )


def _removal(head: Head) -> str:
    text = code(head.site, "")
    what = f"`{text}`" if text.endswith("()") or "=" in text.partition(",")[0] else f"the `{head.op}`"
    return f"take {what} off the end of the model, and give the loss the raw scores"


def _squashed(context: Context, criterion: Criterion) -> Finding | None:
    """Scores that have been through a softmax, a sigmoid or a ReLU before the loss does that itself."""
    head = criterion.scores_from
    by_values = criterion.op == "cross_entropy" and _always(criterion, "probabilities")
    if head is None or not (head.op in _MAKES or by_values):
        return None
    own = "softmax" if criterion.kind == "cross-entropy" else "sigmoid"
    fix = _removal(head) if head.op in _MAKES else "give the loss the raw scores, or the logarithm of these"
    if head.op != "relu":
        fix += f"; apply the {own} only where you need probabilities"
    return _mismatch(
        context,
        "warning" if head.op == "relu" and own == "softmax" else "error",
        head.site or criterion.site,
        f"{_name(criterion)} applies a {own} itself, and is given {_MAKES.get(head.op, 'probabilities')}",
        fix,
        f"this gives {_given(criterion)}" if head == criterion.head else f"the scores go through `{head.op}` here",
        (criterion.site, "the loss takes them for raw scores"),
    )


def _twice(context: Context, first: Head, second: Head) -> Finding:
    message = f"`{second.op}` expects raw scores, and is given probabilities"
    related = (second.site, "this takes them for raw scores")
    return _mismatch(context, "warning", first.site, message, _removal(first), "they are made here", related)


def _not_logarithms(context: Context, criterion: Criterion) -> Finding | None:
    head = criterion.head
    if criterion.op not in ("nll_loss", "kl_div") or head is None or not _always(criterion, "positive"):
        return None
    message = f"{_name(criterion)} expects log-probabilities, and is given "
    if head.op in ("softmax", "sigmoid"):
        fix = f"use `{'log_softmax' if head.op == 'softmax' else 'F.logsigmoid'}` in place of `{head.op}`"
        related = (criterion.site, "the loss takes them for logarithms")
        label = f"this gives {_given(criterion)}"
        return _mismatch(context, "error", head.site, message + "probabilities", fix, label, related)
    given = operands(criterion.site, "scores")[0]
    if _always(criterion, "probabilities"):
        message, fix = message + "probabilities", f"pass `{given}.log()`"
    else:
        message, fix = message + "raw scores", f"pass `F.log_softmax({given}, dim=1)`"
        fix += ", or use `cross_entropy`, which does that itself" if criterion.op == "nll_loss" else ""
    label = f"it gets {_given(criterion)}, and none should be above 0"
    return _mismatch(context, "error", criterion.site, message, fix, label)


def _wrong_axis(context: Context, criterion: Criterion) -> Finding | None:
    head, (given, target) = criterion.head, operands(criterion.site, "scores", "targets")
    message = f"{_name(criterion)} takes axis 1 for the classes, and "
    label = f"it gets scores of shape {criterion.shape}"
    if _always(criterion, "targets-last"):
        fix = f"pass `{given}.movedim(-1, 1)` and `{target}.movedim(-1, 1)`"
        return _mismatch(context, "error", criterion.site, message + "the targets have them last", fix, label)
    if _always(criterion, "features-last"):
        fix = f"pass `{given}.movedim(-1, 1)`; nothing raised only because two axes are equally long"
        return _mismatch(context, "warning", criterion.site, message + "the last layer puts them last", fix, label)
    if criterion.op == "nll_loss" and head and head.op == "log_softmax" and _always(criterion, "unnormalised"):
        message, label = message + "`log_softmax` runs over another", f"the result has shape {criterion.shape}"
        related = (criterion.site, "its probabilities do not add up to 1 here")
        return _mismatch(
            context, "warning", head.site, message, "give it the axis of the classes as `dim`", label, related
        )
    return None


def _wrong_targets(context: Context, criterion: Criterion) -> Finding | None:
    name, target = _name(criterion), _targets(criterion)
    low, high = criterion.lowest_target, criterion.highest_target
    label = f"they run from {figure(low)} to {figure(high)}"
    if criterion.kind == "binary" and (low < SMOOTHED[0] or high > SMOOTHED[1]) and criterion.targets:
        fix = f"map `{target}` to 0 and 1"
        return _mismatch(context, "error", criterion.site, f"{name} expects targets from 0 to 1", fix, label)
    if _always(criterion, "targets-unlike"):
        fix = f"`{target}` must hold probabilities, or their logarithms if `log_target=True`"
        return _mismatch(context, "error", criterion.site, f"{name} gets the wrong kind of targets", fix, label)
    if _always(criterion, "targets-unnormalised"):
        return _mismatch(
            context,
            "warning",
            criterion.site,
            f"{name} takes float targets for probabilities, and these are no distribution",
            f"pass `{target}.long()` if they are class numbers, or a softmax if they are scores; for several labels "
            "a sample, use `binary_cross_entropy_with_logits`",
            "they are negative, or do not add up to 1 over axis 1",
        )
    return None


def unreachable_target(context: Context, objectives: Objectives) -> Iterator[Finding]:
    for criterion in (criterion for objective in objectives.values() for criterion in objective.criteria):
        head, bounds = criterion.head, criterion.bounds
        if head is None or bounds is None or criterion.targets < ENOUGH_TARGETS or not _is_new(context, head.site):
            continue
        if criterion.outside >= OUTSIDE and criterion.floor > FLOOR * (criterion.constant or math.inf):
            low, high = (figure(bound) for bound in bounds)
            limits = (
                f"between {low} and {high}" if math.isfinite(sum(bounds)) else "above 0" if bounds[1] else "below 0"
            )
            span = f"{figure(criterion.lowest_target)} to {figure(criterion.highest_target)}"
            yield context.finding(
                "unreachable-target",
                "error" if criterion.outside >= 2 * OUTSIDE and not criterion.teachers else "warning",
                [],
                head.site,
                f"`{head.op}` keeps the output {limits}, and {criterion.outside:.0%} of the targets lie outside",
                f"take the `{head.op}` off the end of the model, or scale the targets to lie {limits}",
                stuck=False,
                label="the last op of the model",
                related=[(criterion.site, f"the targets run from {span}")],
                notes=[f"even a perfect model would have a mean {criterion.kind} error of {figure(criterion.floor)}"],
            )


def broadcast(context: Context, objectives: Objectives) -> Iterator[Finding]:
    for objective in objectives.values():
        lasting = [each for each in objective.broadcasts if 2 * each.seen > objective.traces or _late_start(each)]
        for found in lasting[:1]:  # the later ones may only follow from the first
            texts = operands(found.site, "", "")
            (first, second), names = found.shapes, [texts[place] for place in found.operands]
            one, other = names if all(names) else ("prediction", "target")
            yield context.finding(
                "loss-broadcast",
                "error" if found.op.endswith("_loss") else "warning",
                [],
                found.site,
                f"shapes {first} and {second} broadcast to {found.result}, so each sample meets every target",
                f"give both one shape, as with {_same_shape(one, other, first, second)}",
                stuck=False,
                label=f"the result has shape {found.result}",
                notes=["the best that a model can do then is to predict the mean"],
                since=_late_start(found),
            )


def _late_start(found: Broadcast) -> int:
    """The step since which a line with matching shapes has had these, or 0."""
    relapse = found.relapse
    return relapse.first_step if relapse and relapse.holds and not relapse.longest else 0


def _same_shape(one: str, other: str, first: tuple[int, ...], second: tuple[int, ...]) -> str:
    for name, longer, shorter in ((one, first, second), (other, second, first)):
        for axis, length in enumerate(longer):
            if length == 1 and longer[:axis] + longer[axis + 1 :] == shorter:
                return f"`{name}.squeeze({axis})`"
    return f"`{one}.reshape_as({other})`"


def ignored_targets(context: Context, _: Objectives) -> Iterator[Finding]:
    """It comes before the zero gradient, or the NaN of an empty mean, that it brings on."""
    for each in progress.of(context.evidence):
        silent = not any(point.high or point.mean for point in each.points)
        for criterion in each.criteria:
            alone = silent and len(each.criteria) == 1 and not each.objective.other_terms
            lasted = each.curve.steps >= progress.LONG_ENOUGH and not context.cut_short and not each.says_nothing
            if criterion.empty == criterion.batches > 1 and (alone or lasted):
                found = [p for p in context.open() if alone and p.backward == each.curve.site and not p.gradient]
                how = "masked out" if criterion.masked_at else "ignored"
                yield context.finding(
                    "no-targets",
                    "error" if alone else "warning",
                    found,
                    criterion.masked_at or criterion.site,
                    f"every target is {how}, so {'the loss' if alone else 'this term'} has nothing to teach",
                    f"print `{_targets(criterion)}` for one batch, and mend the code that "
                    + ("makes the mask" if criterion.masked_at else "sets them to `ignore_index`"),
                    label=f"none counted in the {words.count(criterion.batches, 'batch', 'es')} that were traced",
                    related=[(criterion.site, "the loss")],
                    sure=False,  # a warm-up may mask them for a while
                )


def same_targets(context: Context, _: list[Curve]) -> Iterator[Finding]:
    """Only for a trained layer's output. A contrastive or a ranking loss puts the right answer first on purpose."""
    for each in progress.of(context.evidence):
        criterion = each.criteria[0] if len(each.criteria) == 1 and not each.objective.other_terms else None
        if criterion is None or criterion.kind == "divergence" or not each.points or each.takes_turns:
            continue
        head = criterion.scores_from or criterion.head
        layer = context.evidence.parameters.get(head.weight or -1) if head else None
        same = criterion.lowest_target == criterion.highest_target and criterion.samples >= ENOUGH_TARGETS
        if same and layer and layer.moved and _is_even(each, criterion):
            yield context.finding(
                "no-targets",
                "warning",
                [],
                criterion.site,
                f"every target is {criterion.lowest_target + 0:g}, so the model only learns to give that answer",
                f"print `{_targets(criterion)}` for one batch, and mend the code that makes the labels",
                stuck=False,
                label=f"all {criterion.targets:,} targets that were traced are the same",
            )


def _is_even(each: Progress, criterion: Criterion) -> bool:
    """A rare other label, in a batch that was not traced, would have made the loss jump."""
    one_miss = abs(criterion.factor or math.inf) * criterion.batches / max(criterion.targets, 1)
    late = each.stretch(0.5, 1)
    jumps = (after.high - min(before.mean, after.mean) for before, after in pairwise(late))
    return each.curve.steps >= ENOUGH_TARGETS and max(jumps, default=math.inf) < one_miss
