"""The first link: the model knows the weight, reads it, and lets it train."""

from collections.abc import Iterator

from gradwhy.diagnose import status, wording
from gradwhy.diagnose.context import DRAWN, Context, common_prefix, grouped
from gradwhy.evidence import Attempt, Group, Optimizer, Parameter, Site
from gradwhy.evidence.gradients import Masking
from gradwhy.findings import Finding, Level


def unregistered(context: Context) -> Iterator[Finding]:
    def forgotten(p: Parameter) -> bool:
        if p.registration not in context.words.unregistered or context.holders(p) or p.moved or p.evaluating:
            return False
        if p.registration in DRAWN:
            return p.reaches_loss and context.evidence.backwards > 1
        if p.registration == "temporary" and p.instances + p.reached < 3:
            return False
        return p.reached > 0 and not p.input_like and (context.anything_moved or bool(context.evidence.optimizers))

    def cause(p: Parameter) -> object:
        holder = p.path.rpartition("[")[0].partition("[")[0]
        return p.registration, (p.model, holder) if p.registration == "container" else p.built and p.built.line

    for found in grouped(filter(forgotten, context.open()), cause).values():
        first = found[0]
        problem, fix = context.words.unregistered[first.registration]
        yield context.finding(
            "unregistered-parameter",
            "warning" if first.registration == "random" else "error",
            found,
            first.built,
            f"{problem}, so {context.share(found)} cannot learn",
            fix,
            label="built anew in every forward pass"
            if first.instances > 1
            else f"not in the model's `{context.words.listing}`",
        )


def _by_attempt(parameters: list[Parameter]) -> Iterator[tuple[Attempt, list[Parameter]]]:
    for attempt, found in grouped(parameters, lambda p: p.attempt).items():
        if attempt is not None:
            yield attempt, found


def freeze_ineffective(context: Context) -> Iterator[Finding]:
    moving = [p for p in context.open() if p.attempt and not p.attempt.value and p.trainable and p.moved]
    for attempt, found in _by_attempt(moving):
        why, fix = context.words.futile(attempt)
        message = f"{why}, so {context.share(found)} went on training"
        yield context.finding(
            "freeze-ineffective", "error", found, attempt.site, message, fix, stuck=False, label="this freezes nothing"
        )
    drifting = [p for p in context.open() if p.moved_while_frozen >= 2 and not p.trainable and context.holders(p)]
    for site, found in grouped(drifting, lambda p: p.frozen_at).items():
        holder = context.holders(found[0])[-1]
        fix = context.words.stop_drift.format(holder.name)
        context.explained.update(p.id for p in found)
        yield context.finding(
            "freeze-ineffective",
            "note" if site and site.library and holder.built and holder.built.library else "error",  # fastai's way
            found,
            site,
            f"momentum or weight decay goes on moving {context.share(found)} after the freeze",
            fix,
            stuck=False,
            label="frozen here, but the optimizer does not skip them",
            related=[(holder.step_site, "moved by this step")],
            since=found[0].frozen_step,
        )


def masked_and_moving(context: Context, maskings: list[Masking]) -> Iterator[Finding]:
    drifting = {m.parameter: m for m in maskings if m.drifted == m.steps >= 2 and m.share < 1}
    decaying = [p for p in context.open(context.known(drifting)) if context.decays(p)]
    for site, found in grouped(decaying, lambda p: drifting[p.id].site).items():
        holder = context.holders(found[0])[-1]
        yield context.finding(
            "freeze-ineffective",
            "warning",
            found,
            site,
            f"weight decay goes on moving the elements of {context.share(found)} whose gradient is set to 0",
            f"give `{holder.name}` `weight_decay=0` for this, or write the old values back after each step",
            stuck=False,
            label="this does not hold them still",
            related=[(holder.built, "it decays every element, with a gradient or without")],
        )


def frozen(context: Context) -> Iterator[Finding]:
    candidates = [p for p in context.open() if status.of(context, p) == "frozen" and not p.trainable]
    for attempt, found in _by_attempt([p for p in candidates if p.attempt and p.attempt.value]):
        why, fix = context.words.futile(attempt)
        yield context.finding(
            "frozen",
            "error",
            found,
            found[0].frozen_at or attempt.site,
            f"{context.share(found)} stayed frozen, because {why}",
            fix,
            label="frozen here",
            related=[(attempt.site, "this unfreezes nothing")],
        )
    for optimizer in context.evidence.optimizers:
        yield from _frozen_in(context, optimizer, {p.id for p in context.open(candidates)})
    evidence, left = context.evidence, context.open(candidates)
    if left and len(left) == len(context.parameters) and any(optimizer.steps for optimizer in evidence.optimizers):
        last = max(left, key=lambda p: (p.frozen_step, p.id))
        message = "every parameter is frozen, so nothing is left to train"
        fix = context.words.thaw_adapter if wording.is_in(last.frozen_at, "peft") else context.words.thaw_part
        yield context.finding("frozen", "error", left, last.frozen_at, message, fix, label="frozen here")
    if evidence.idle_unfreeze is not None and (missed := [p for p in context.open(left) if not context.holders(p)]):
        yield context.finding(
            "frozen",
            "warning",
            missed,
            missed[0].frozen_at,
            f"{context.share(missed)} stayed frozen, because the unfreeze reaches only what the optimizer holds",
            f"freeze them after the optimizer is built, or {context.words.thaw_them} and build it again",
            label="frozen here",
            related=[(evidence.idle_unfreeze, "this found nothing to unfreeze")],
        )
    for site, found in grouped(context.open(candidates), lambda p: p.frozen_at).items():
        fix = f"nothing, if that is meant; else {context.words.thaw_them}"
        yield context.finding("frozen", "note", found, site, f"{context.share(found)} frozen", fix, label="frozen here")


def _frozen_in(context: Context, optimizer: Optimizer, frozen_ids: set[int]) -> Iterator[Finding]:
    """Frozen parameters that the optimizer shows were meant to train."""
    held = context.held_by(optimizer)
    if not (held and optimizer.steps):
        return
    if all(p.id in frozen_ids and p.frozen_step <= 0.2 * context.evidence.steps + 1 for p in held):
        others = [p for p in context.parameters if p.model == held[0].model and not (context.holders(p) or p.moved)]
        if any(p.reached and p.order > optimizer.order for p in others):
            return  # the trainable ones were added later, as adapters are, and that is the fault
        level: Level = "warning" if context.anything_moved else "error"
        context.misbuilt.append(optimizer)
        context.explained.update(p.id for p in others if p.trainable)  # that it lacks these is a side issue
        yield _meant_to_train(context, held, level, f"everything that `{optimizer.name}` holds is frozen", optimizer)
    elif len(optimizer.groups) > 1:
        for group in optimizer.groups:
            members = context.held_by(optimizer, group.parameters)
            never_thawed = members and all(p.id in frozen_ids and not p.reached for p in members)
            if never_thawed and _has_own_rate(group, optimizer) and not context.cut_short:
                message = f"{context.share(members)} stayed frozen, despite an optimizer group with a rate of its own"
                yield _meant_to_train(context, members, "warning", message, optimizer)


def _has_own_rate(group: Group, optimizer: Optimizer) -> bool:
    """A group that only differs in weight decay says nothing about what was meant to train."""
    rates = [other.peak_rate for other in optimizer.groups if other is not group]
    return bool(group.peak_rate) and group.peak_rate not in rates


def _meant_to_train(
    context: Context, found: list[Parameter], level: Level, message: str, optimizer: Optimizer
) -> Finding:
    return context.finding(
        "frozen",
        level,
        found,
        found[0].frozen_at,
        message,
        f"{context.words.thaw.format(context.module_of(found)[0])} where training should begin",
        label="frozen here, and never thawed",
        related=[(optimizer.built, "given to the optimizer here")],
    )


def unused(context: Context) -> Iterator[Finding]:
    """Also what is left of the parameters that get no gradient: a symptom with no cause is said to be just that."""
    idle = (p for p in context.open() if gets_no_gradient(context, p))
    is_never = grouped(idle, lambda p: p.demanded or not p.reached or (p.no_gradient.always and not p.moved))
    never, late = is_never.get(True, []), is_never.get(False, [])
    if late:
        since = min(p.no_gradient.since_step for p in late)
        yield context.finding(
            "unused-parameter",
            "note",
            late,
            context.module_of(late)[1],
            f"{context.share(late)} stopped reaching the loss at step {since}",
            "nothing, if that part is done with; else check what the forward pass leaves out from then on",
            since=since,
        )
    modules = whole_modules(context, never)
    by_drop: dict[object, tuple[str, Site | None]] = {}
    for module, found in list(modules.items()):  # a chain of modules whose last result is dropped is one fault
        dropped = context.blocker(found[0], ("dropped",))
        if dropped and (first := by_drop.setdefault(dropped.site, module)) != module:
            modules[first] += modules.pop(module)
    for (name, built), found in modules.items():
        yield _never_used(context, found, name, built)


def gets_no_gradient(context: Context, p: Parameter) -> bool:
    if p.demanded:
        return True
    if not context.should_learn(p) or status.is_derived(p) or (p.retired and not p.moved):
        return False
    return context.holds(p.no_gradient) or not (p.reached or context.holders(p) or p.moved)


def whole_modules(context: Context, idle: list[Parameter]) -> dict[tuple[str, Site | None], list[Parameter]]:
    """Group by the largest module in which nothing is used."""
    idle_ids = {p.id for p in idle}
    busy = {
        (p.model, p.path.rsplit(".", depth)[0])
        for p in context.parameters
        if p.id not in idle_ids and p.trainable
        for depth in range(1, p.path.count(".") + 1)
    } | {(p.model, "") for p in context.parameters if p.id not in idle_ids}

    def largest(p: Parameter) -> tuple[int | None, str]:
        parts = p.path.split(".")
        paths = ((p.model, ".".join(parts[:length])) for length in range(len(parts)))
        return next((path for path in paths if path not in busy and p.model), (p.model, p.path))

    modules: dict[tuple[str, Site | None], list[Parameter]] = {}
    by_site: dict[Site | None, tuple[str, Site | None]] = {}
    for found in grouped(idle, largest).values():
        name, built = context.module_of(found)
        modules.setdefault(by_site.setdefault(built, (name, built)), []).extend(found)
    return modules


def _read_directly(context: Context, found: list[Parameter]) -> Parameter | None:
    """A weight of the same module that an op takes without calling that module."""
    prefix = common_prefix(found)
    beside = (p for p in context.parameters if prefix and p.model == found[0].model and p.path.startswith(prefix))
    read = (p for p in beside if p.read_by == "multi_head_attention_forward")
    return next(read, None) if "out_proj" in prefix.split(".") else None


def _never_used(context: Context, found: list[Parameter], name: str, built: Site | None) -> Finding:
    evidence = context.evidence
    level: Level = "note" if context.too_early else "warning"
    dropped = context.blocker(found[0], ("dropped",))
    fix = "use it in the forward pass, or remove it"
    if found[0].demanded and found[0].reached:
        fix = context.words.allow_unused
        message = f"`{name}` is used on some steps and not on others"
        return context.finding("unused-parameter", level, found, built, message, fix, label="built here")
    if dropped is not None and not any(p.reaches_loss for p in found):
        return context.finding(
            "unused-parameter",
            level,
            found,
            dropped.site if dropped.exact else built,
            f"`{name}` runs, but its result never reaches the loss",
            "pass its result on, or remove the call",
            label="this result is dropped" if dropped.exact else "built here",
            related=[(dropped.site, "its result is dropped here"), (built, "built here")],
        )
    if evidence.blind_spots or evidence.failures or any(p.reaches_loss and not p.reached for p in found):
        note, fix = context.unseen(0)
        return context.finding(
            "unused-parameter",
            level,
            found,
            built,
            f"`{name}` gets no gradient, and the cause was not seen",
            fix,
            label="built here",
            notes=[note],
        )
    if (inner := _read_directly(context, found)) is not None:
        message = (
            f"torch's attention reads the weight of `{name}` and never calls it, so {context.share(found)} cannot learn"
        )
        fix = "work these into what its `weight` returns, or adapt the attention module as a whole"
        notes = [f"`{context.names[inner.id]}` is read as it is"]
        return context.finding("unused-parameter", level, found, built, message, fix, label="never called", notes=notes)
    message = f"`{name}` is never used on the way to the loss"
    return context.finding(
        "unused-parameter", level, found, built, message, fix, label="built here, and got no gradient"
    )
