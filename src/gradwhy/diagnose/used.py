"""The first link: the model knows the weight, reads it, and lets it train."""

from collections.abc import Iterator

from gradwhy.diagnose import status
from gradwhy.diagnose.case import DRAWN, Case, grouped
from gradwhy.evidence import Attempt, Group, Optimizer, Parameter, Site
from gradwhy.findings import Finding, Level


def unregistered(case: Case) -> Iterator[Finding]:
    def forgotten(p: Parameter) -> bool:
        if not case.words.unregistered(p.standing) or case.holders(p) or p.moved or p.evaluating:
            return False
        if p.standing in DRAWN:
            return p.reaches_loss and case.evidence.backwards > 1
        if p.standing == "temporary" and p.instances + p.reached < 3:
            return False
        return p.reached > 0 and not p.input_like and (case.anything_moved or bool(case.evidence.optimizers))

    def cause(p: Parameter) -> object:
        holder = p.path.rpartition("[")[0].partition("[")[0]
        return p.standing, (p.model, holder) if p.standing == "container" else p.built and p.built.line

    for found in grouped(filter(forgotten, case.open()), cause).values():
        first = found[0]
        problem, fix = case.words.unregistered(first.standing) or ("", "")
        yield case.finding(
            "unregistered-parameter",
            "warning" if first.standing == "random" else "error",
            found,
            first.built,
            f"{problem}, so {case.share(found)} cannot learn",
            fix,
            label="built anew in every forward pass"
            if first.instances > 1
            else f"not in the model's `{case.words.listing}`",
        )


def _by_attempt(parameters: list[Parameter]) -> Iterator[tuple[Attempt, list[Parameter]]]:
    for attempt, found in grouped(parameters, lambda p: p.attempt).items():
        if attempt is not None:
            yield attempt, found


def freeze_ineffective(case: Case) -> Iterator[Finding]:
    moving = [p for p in case.open() if p.attempt and not p.attempt.value and p.trainable and p.moved]
    for attempt, found in _by_attempt(moving):
        why, fix = case.words.futile(attempt)
        message = f"{why}, so {case.share(found)} went on training"
        yield case.finding(
            "freeze-ineffective", "error", found, attempt.site, message, fix, stuck=False, label="this freezes nothing"
        )
    drifting = [p for p in case.open() if p.coasted_frozen >= 2 and not p.trainable and case.holders(p)]
    for site, found in grouped(drifting, lambda p: p.frozen_at).items():
        holder = case.holders(found[0])[-1]
        fix = case.words.stop_drift.format(holder.name)
        case.explained.update(p.id for p in found)
        yield case.finding(
            "freeze-ineffective",
            "note" if site and site.library and holder.built and holder.built.library else "error",  # fastai's way
            found,
            site,
            f"momentum or weight decay goes on moving {case.share(found)} after the freeze",
            fix,
            stuck=False,
            label="frozen here, but the optimizer does not skip them",
            related=[(holder.step_site, "moved by this step")],
            since=found[0].frozen_step,
        )


def frozen(case: Case) -> Iterator[Finding]:
    candidates = [p for p in case.open() if status.of(case, p) == "frozen" and not p.trainable]
    for attempt, found in _by_attempt([p for p in candidates if p.attempt and p.attempt.value]):
        why, fix = case.words.futile(attempt)
        yield case.finding(
            "frozen",
            "error",
            found,
            found[0].frozen_at or attempt.site,
            f"{case.share(found)} stayed frozen, because {why}",
            fix,
            label="frozen here",
            related=[(attempt.site, "this unfreezes nothing")],
        )
    for optimizer in case.evidence.optimizers:
        yield from _frozen_in(case, optimizer, {p.id for p in case.open(candidates)})
    evidence, left = case.evidence, case.open(candidates)
    if left and len(left) == len(case.parameters) and any(optimizer.steps for optimizer in evidence.optimizers):
        last = max(left, key=lambda p: (p.frozen_step, p.id))
        message = "every parameter is frozen, so nothing is left to train"
        fix = case.words.thaw_part
        yield case.finding("frozen", "error", left, last.frozen_at, message, fix, label="frozen here")
    if evidence.idle_unfreeze is not None and (missed := [p for p in case.open(left) if not case.holders(p)]):
        yield case.finding(
            "frozen",
            "warning",
            missed,
            missed[0].frozen_at,
            f"{case.share(missed)} stayed frozen, because the unfreeze reaches only what the optimizer holds",
            f"freeze them after the optimizer is built, or {case.words.thaw_them} and build it again",
            label="frozen here",
            related=[(evidence.idle_unfreeze, "this found nothing to unfreeze")],
        )
    for site, found in grouped(case.open(candidates), lambda p: p.frozen_at).items():
        fix = f"nothing, if that is meant; else {case.words.thaw_them}"
        yield case.finding("frozen", "note", found, site, f"{case.share(found)} frozen", fix, label="frozen here")


def _frozen_in(case: Case, optimizer: Optimizer, frozen_ids: set[int]) -> Iterator[Finding]:
    """Frozen parameters that the optimizer shows were meant to train."""
    held = case.held_by(optimizer)
    if not (held and optimizer.steps):
        return
    if all(p.id in frozen_ids and p.frozen_step <= 0.2 * case.evidence.steps + 1 for p in held):
        if any(p.model == held[0].model and p.reached and not (case.holders(p) or p.moved) for p in case.parameters):
            return  # the trainable ones were added later, as adapters are, and that is the fault
        level: Level = "warning" if case.anything_moved else "error"
        case.misbuilt.append(optimizer)
        yield _meant_to_train(case, held, level, f"everything that `{optimizer.name}` holds is frozen", optimizer)
    elif len(optimizer.groups) > 1:
        for group in optimizer.groups:
            members = case.held_by(optimizer, group.parameters)
            never_thawed = members and all(p.id in frozen_ids and not p.reached for p in members)
            if never_thawed and _has_own_rate(group, optimizer) and not case.cut_short:
                message = f"{case.share(members)} stayed frozen, despite an optimizer group with a rate of its own"
                yield _meant_to_train(case, members, "warning", message, optimizer)


def _has_own_rate(group: Group, optimizer: Optimizer) -> bool:
    """A group that only differs in weight decay says nothing about what was meant to train."""
    rates = [other.peak_rate for other in optimizer.groups if other is not group]
    return bool(group.peak_rate) and group.peak_rate not in rates


def _meant_to_train(case: Case, found: list[Parameter], level: Level, message: str, optimizer: Optimizer) -> Finding:
    return case.finding(
        "frozen",
        level,
        found,
        found[0].frozen_at,
        message,
        f"{case.words.thaw.format(case.module_of(found)[0])} where training should begin",
        label="frozen here, and never thawed",
        related=[(optimizer.built, "given to the optimizer here")],
    )


def unused(case: Case) -> Iterator[Finding]:
    """Also what is left of the parameters that get no gradient: a symptom with no cause is said to be just that."""
    idle = [p for p in case.open() if gets_no_gradient(case, p)]
    late = [p for p in idle if p.reached and not p.demanded]
    if late:
        since = min(p.dry.since_step for p in late)
        yield case.finding(
            "unused-parameter",
            "note",
            late,
            case.module_of(late)[1],
            f"{case.share(late)} stopped reaching the loss at step {since}",
            "nothing, if that part is done with; else check what the forward pass leaves out from then on",
            since=since,
        )
    never = [p for p in idle if p.demanded or not p.reached]
    modules = _whole_modules(case, never)
    by_drop: dict[object, tuple[str, Site | None]] = {}
    for module, found in list(modules.items()):  # a chain of modules whose last result is dropped is one fault
        dropped = case.blocker(found[0], ("dropped",))
        if dropped and (first := by_drop.setdefault(dropped.site, module)) != module:
            modules[first] += modules.pop(module)
    for (name, built), found in modules.items():
        yield _never_used(case, found, name, built)


def gets_no_gradient(case: Case, p: Parameter) -> bool:
    if p.demanded:
        return True
    if not case.should_learn(p) or status.is_derived(p) or (p.retired and not p.moved):
        return False
    return case.holds(p.dry) or not (p.reached or case.holders(p) or p.moved)


def _whole_modules(case: Case, idle: list[Parameter]) -> dict[tuple[str, Site | None], list[Parameter]]:
    """Group by the largest module in which nothing is used."""
    idle_ids = {p.id for p in idle}
    busy = {
        (p.model, p.path.rsplit(".", depth)[0])
        for p in case.parameters
        if p.id not in idle_ids and p.trainable
        for depth in range(1, p.path.count(".") + 1)
    } | {(p.model, "") for p in case.parameters if p.id not in idle_ids}

    def largest(p: Parameter) -> tuple[int | None, str]:
        parts = p.path.split(".")
        paths = ((p.model, ".".join(parts[:length])) for length in range(len(parts)))
        return next((path for path in paths if path not in busy and p.model), (p.model, p.path))

    modules: dict[tuple[str, Site | None], list[Parameter]] = {}
    by_site: dict[Site | None, tuple[str, Site | None]] = {}
    for found in grouped(idle, largest).values():
        name, built = case.module_of(found)
        modules.setdefault(by_site.setdefault(built, (name, built)), []).extend(found)
    return modules


def _never_used(case: Case, found: list[Parameter], name: str, built: Site | None) -> Finding:
    evidence = case.evidence
    level: Level = "note" if case.too_early else "warning"
    dropped = case.blocker(found[0], ("dropped",))
    fix = "use it in the forward pass, or remove it"
    if found[0].demanded and found[0].reached:
        fix = case.words.allow_unused
        message = f"`{name}` is used on some steps and not on others"
        return case.finding("unused-parameter", level, found, built, message, fix, label="built here")
    if dropped is not None and not any(p.reaches_loss for p in found):
        return case.finding(
            "unused-parameter",
            level,
            found,
            dropped.site if dropped.exact else built,
            f"`{name}` runs, but its result never reaches the loss",
            "pass its result on, or remove the call",
            label="this result is dropped" if dropped.exact else "built here",
            related=[(dropped.site, "its result is dropped here"), (built, "built here")],
        )
    if evidence.blind_spots or evidence.failures or any(p.reaches_loss for p in found):
        note, fix = case.unseen(0)
        return case.finding(
            "unused-parameter",
            level,
            found,
            built,
            f"`{name}` gets no gradient, and the cause was not seen",
            fix,
            label="built here",
            notes=[note],
        )
    message = f"`{name}` is never used on the way to the loss"
    return case.finding("unused-parameter", level, found, built, message, fix, label="built here, and got no gradient")
