"""The second link: the autograd graph joins the parameter to the loss."""

import functools
from collections.abc import Iterator

from gradwhy.diagnose import wording
from gradwhy.diagnose.context import Context, grouped
from gradwhy.diagnose.rules.used import gets_no_gradient
from gradwhy.evidence import Alias, Blocker, BlockerKind, GraphlessLoss, Mark, Parameter
from gradwhy.findings import Finding, Level

_GAPS: tuple[BlockerKind, ...] = ("cut", "disabled", "discrete")
_ALIAS_USES = {
    "compared": "so comparing the two always shows no change",
    "loaded": "so loading it restores nothing",
    "saved": "so the file gets the latest weights, not the ones that were kept",
    "piled": "so every entry of the history is the same",
    "shallow": "so it is never behind them",
    "followed": "so it is never behind them",
    "averaged": "so averaging into it writes to the live weights",
}


def by_blocker(pairs: list[tuple[Parameter, Blocker]]) -> Iterator[tuple[Blocker, list[Parameter]]]:
    chosen = {p.id: blocker for p, blocker in pairs}

    def line(p: Parameter) -> object:
        blocker = chosen[p.id]
        return blocker.kind, blocker.site and (blocker.site.file, blocker.site.line)

    for found in grouped((p for p, _ in pairs), line).values():
        yield max((chosen[p.id] for p in found), key=lambda blocker: blocker.arrives), found


def blocked_finding(
    context: Context, blocker: Blocker, found: list[Parameter], level: Level, since: int, notes: list[str] | None = None
) -> Finding:
    effect = f"stopped learning by step {since}" if since and all(p.moved for p in found) else "cannot learn"
    notes = [*wording.doubts(blocker), *(notes or [])]
    if any(p.moved_without_gradient.count for p in found):
        notes.append("their values still change, but only by weight decay or old momentum")
    elif any(p.penalty_only.count for p in found):
        notes.append("their values still change, but only by the loss's penalty on their size")
    elif not context.anything_moved and context.evidence.backwards > 1:
        if any(model.running_statistics for model in context.evidence.models.values()):
            notes.append("the outputs still change, because BatchNorm updates its running statistics")
    return context.finding(
        wording.CODE_OF_KIND[blocker.kind],
        level,
        found,
        blocker.site or found[0].backward or context.evidence.last_backward,
        f"{context.words.cause(blocker)}, so {context.share(found)} {effect}",
        context.words.fix(blocker),
        label=wording.label(blocker),
        related=wording.related(blocker),
        notes=notes,
        since=since,
    )


def blocked(context: Context) -> Iterator[Finding]:
    pairs = []
    for p in context.open():
        if gets_no_gradient(context, p):
            since = p.no_gradient.since if p.reached else 0
            blocker = context.blocker(p, _GAPS, since) or context.blocker(p, ("zero",), since)
        elif context.should_learn(p) and context.holds(p.penalty_only):
            blocker = context.blocker(p, (*_GAPS, "zero"), p.penalty_only.since)
        elif p.trainable and context.holders(p) and p.bypassed.holds and not (p.zero.count or p.no_gradient.count):
            blocker = context.blocker(p, (*_GAPS, "zero"), p.bypassed.since)
            blocker = blocker if blocker and (blocker.kind != "zero" or blocker.flat or p.bypassed.always) else None
        else:
            continue
        if blocker is not None:
            pairs.append((p, blocker))
    for blocker, found in by_blocker(pairs):
        streaks = ((p.no_gradient, p.penalty_only, p.bypassed) for p in found)
        symptoms = [next((streak for streak in own if streak.count), own[0]) for own in streaks]
        since = min(symptom.first_step for symptom in symptoms)
        hidden = all(symptom is p.bypassed for symptom, p in zip(symptoms, found, strict=True))
        notes = ["they still move, by the other ranks' gradients alone"] if hidden else []
        yield blocked_finding(context, blocker, found, "error", since, notes)


def graphless_loss(context: Context, crash: GraphlessLoss) -> Iterator[Finding]:
    """Explains a backward that raised because the loss has no graph."""
    note = context.words.graphless
    sources = context.open(context.known(crash.parameters))
    trainable = [p for p in sources if p.trainable and (context.holders(p) or not context.evidence.optimizers)]
    pairs = [(p, blocker) for p in trainable if (blocker := context.blocker(p, _GAPS, context.evidence.time))]
    # Those that only chose the data, or that another loss has trained, may be cut off from this one on purpose.
    pairs = [(p, blocker) for p, blocker in pairs if blocker.direct] or pairs
    pairs = [(p, blocker) for p, blocker in pairs if not p.moved] or pairs
    pairs = [(p, blocker) for p, blocker in pairs if blocker.is_last] or pairs
    everything = [p for p in context.open() if p.trainable and (context.holders(p) or p.moved)]
    frozen = [p for p in sources or context.open() if not p.trainable]
    idle = [p for p in frozen if any(not any(q.trainable for q in context.held_by(o)) for o in context.holders(p))]
    explained = functools.partial(context.finding, notes=[note])
    if rebound := [p for p in trainable if p.copy_updated_at and not p.updated_at]:
        message = "the update makes a new tensor with no graph, and that takes the weight's place"
        fix = context.words.update_and_clear
        label = "assigned to the weight's name, this ends its training"
        yield explained("update-lost", "error", rebound, rebound[0].copy_updated_at, message, fix, label=label)
    elif not pairs and (thawed := [p for p in trainable if p.frozen_at]):
        message = f"{context.share(thawed)} had not been unfrozen yet when the forward pass ran"
        fix = "run the forward pass again after unfreezing: a graph is only recorded for what is trainable then"
        yield explained("frozen", "error", thawed, thawed[0].frozen_at, message, fix, label="frozen here")
    elif (idle and crash.disabled_at is None) or (frozen and not (trainable if sources else everything)):
        found = idle or frozen
        message = "everything that this loss should train is frozen"
        fix = f"{context.words.thaw.format(context.module_of(found)[0])} before the forward pass that should train it"
        finding = explained("frozen", "error", found, found[-1].frozen_at, message, fix, label="frozen here")
        attempt = next((p.attempt for p in found if p.attempt and p.attempt.value and p.attempt.site), None)
        if attempt is not None and attempt.site is not None:
            why, finding.fix = context.words.futile(attempt)
            finding.related.append(Mark(attempt.site, f"this unfreezes nothing: {why}"))
        yield finding
    elif pairs:
        yield from (blocked_finding(context, b, found, "error", crash.step, [note]) for b, found in by_blocker(pairs))
    elif crash.disabled_at is not None:
        blocker = Blocker("disabled", "no_grad", crash.disabled_at)
        yield blocked_finding(context, blocker, everything, "error", crash.step, [note])
    else:
        unseen = not crash.traced or context.evidence.blind_spots or context.evidence.failures
        message = "the loss has no graph, and the cause was not seen" if unseen else "no parameter leads to the loss"
        rerun = f"run it again with `--trace-from {crash.step}` to find the line"
        fix = rerun if not crash.traced else context.words.from_output
        fix = context.unseen(crash.step)[1] if context.evidence.blind_spots else fix
        yield explained("graph-cut", "error", everything, crash.site, message, fix)
    # The run ended before they had their turn.
    context.explained.update(p.id for p in context.parameters if not p.moved)


def aliased_snapshots(context: Context, aliases: list[Alias]) -> Iterator[Finding]:
    known = context.evidence.parameters
    # Two parameters that both train on one memory are tied on purpose. One that does not train is meant to lag.
    followers = [p for p in known.values() if p.shares_with in known and p.id in context.names and not p.fed]
    followers = [p for p in followers if known[p.shares_with or 0].moved and (p.reaches_loss or p.read)]
    by_line = grouped(followers, lambda p: p.shared_at)
    shared = [Alias(site, "followed", None, [p.id for p in found]) for site, found in by_line.items()]
    for alias in [*shared, *aliases]:
        found = context.known(alias.parameters)
        fix = context.words.true_copy(wording.code(alias.site, ""), alias.use)
        if found:
            yield context.finding(
                "aliased-snapshot",
                "warning" if alias.use in ("saved", "shallow") else "error",
                found,
                alias.site,
                f"this copy shares its memory with the live weights, {_ALIAS_USES[alias.use]}",
                fix,
                stuck=False,
                label="not a copy: it changes with every step",
                related=[(alias.used_at, "read here as if it were old")],
            )
