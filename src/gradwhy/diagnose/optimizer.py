"""The fifth link: an optimizer holds the parameter, and steps at a rate above zero."""

from collections.abc import Iterator

from gradwhy import words
from gradwhy.diagnose.case import Case, common_prefix, grouped
from gradwhy.evidence import Group, Optimizer, Parameter
from gradwhy.findings import Finding, Level

SCALER_WARM_UP = 24  # halvings that a scaler may need from its starting scale
LONG_ACCUMULATION = 256
STALLED_SHARE = 0.25  # a schedule may rightly spend its last steps at zero


def _left_out(case: Case, p: Parameter) -> bool:
    """It gets a gradient, no optimizer holds it, and nothing else updates it."""
    if case.holders(p) or not p.trainable or not p.reached or p.input_like or p.updated_at or p.copy_updated_at:
        return False
    if p.reloads > 1 and not any(q.model == p.model and case.holders(q) for q in case.parameters):
        return False  # a worker's copy or a snapshot, which lends its gradients and is kept in step by loading
    one_write = p.moved == 1 and p.still.hits >= 10
    return case.holds(p.still) or one_write or (p.zero.always and bool(case.evidence.optimizers) and not p.moved)


def stale_parameter(case: Case) -> Iterator[Finding]:
    for optimizer in case.evidence.optimizers:
        old = [p for p in case.held_by(optimizer) if p.retired or p.dry.always or p.dry.holds]
        old = [p for p in old if not p.reached or p.dry.holds]
        models = {p.model for p in old if p.retired}
        # A model that has been built again under the same name has replaced the old one whole.
        names = {number: model.name.rpartition(".")[2] for number, model in case.evidence.models.items()}
        twins = {(names.get(p.model or -1), p.path): p.model for p in old}
        newer = [p for p in case.open() if p.order > optimizer.order and not case.holders(p) and not p.moved]
        newer = [p for p in newer if p.reached and p.trainable and optimizer.steps and p.standing != "container"]
        models |= {p.model for p in newer if twins.get((names.get(p.model or -1), p.path)) not in (None, p.model)}
        found = [p for p in newer if p.model in models]
        if not found:
            continue
        replaced = {twins.get((names.get(p.model or -1), p.path)) for p in found} - {None, *(p.model for p in found)}
        if replaced or not any(p.moved for p in case.held_by(optimizer)):
            case.misbuilt.append(optimizer)
        case.explained.update(p.id for p in old if p.retired or p.model in replaced)
        name = case.module_of(found)[0]
        model = case.evidence.models.get(found[0].model or -1)
        site = model.built if replaced and model and model.built else found[0].placed or found[0].built
        yield case.finding(
            "stale-parameter",
            "error",
            found,
            site,
            f"`{name}` was replaced after `{optimizer.name}` was built, so {case.share(found)} cannot learn",
            f"build `{optimizer.name}` after this line, or {case.words.keep_tensors}",
            label="these are new tensors",
            related=[(optimizer.built, "the optimizer still holds the old ones")],
            since=min(p.still.since_step for p in found),
        )


def not_in_optimizer(case: Case) -> Iterator[Finding]:
    evidence = case.evidence
    if evidence.optimizers and not (any(o.steps for o in evidence.optimizers) or case.anything_moved):
        return
    left_out = [
        p for p in case.open() if _left_out(case, p) and (p.reached > 2 or (p.declared and evidence.steps <= 2))
    ]
    if not (evidence.optimizers or case.anything_moved):
        left_out = [p for p in left_out if not p.evaluating and p.reached > 4]  # a saliency map trains nothing
        if any(p.copy_updated_at or p.updated_at for p in case.parameters):
            return
    for found in grouped(left_out, lambda p: (p.model, p.evaluating, p.moved > 1)).values():
        yield _left_out_finding(case, found)


def _left_out_finding(case: Case, found: list[Parameter]) -> Finding:
    first, name = found[0], case.module_of(found)[0]
    optimizer, wrong = _meant_optimizer(case, found)
    held = case.held_by(optimizer) if optimizer else []
    same_model = any(p.model == first.model and not p.evaluating for p in held)
    on_purpose = first.moved > 1 or (
        first.evaluating and not any(p.model == first.model and p.evaluating for p in held)
    )
    level: Level = "error" if wrong or same_model or not case.anything_moved else "warning"
    level = "note" if on_purpose and not wrong else level
    if optimizer is None:
        message = f"nothing updates {case.share(found)}, although backward gives them a gradient"
        fix = case.words.build_optimizer
        return case.finding("not-in-optimizer", level, found, first.backward, message, fix)
    if wrong:
        case.misbuilt.append(optimizer)
        case.explained.update(p.id for p in held if p.dry.holds)
    prefix = common_prefix(found)
    whole = len(found) == sum(p.model == first.model and p.path.startswith(prefix) for p in case.parameters)
    give = f"`{name}.{case.words.listing}`" if len(found) > 1 and whole else f"`{name}`" if len(found) == 1 else "them"
    return case.finding(
        "not-in-optimizer",
        level,
        found,
        optimizer.listed_at or optimizer.built,
        f"no optimizer holds {case.share(found)}, so the gradient is never applied",
        f"give {give} to `{optimizer.name}`, {case.words.add_here}; or freeze what should not train",
        label=f"holds {words.count(len(held), 'other parameter')}",
        related=[
            (optimizer.built, "the optimizer is built from that"),
            (first.backward, f"a gradient of {max(p.gradient for p in found):.1e} arrives from here"),
        ],
        since=min(p.still.since_step for p in found),
    )


def _meant_optimizer(case: Case, found: list[Parameter]) -> tuple[Optimizer | None, bool]:
    """The optimizer that should have held them, and whether it holds something else in their place."""
    optimizers = [optimizer for optimizer in case.evidence.optimizers if optimizer.steps]
    for index, optimizer in reversed(list(enumerate(optimizers))):
        held = case.held_by(optimizer)
        doubled = any(o.parameters == optimizer.parameters and o.time > optimizer.time - 8 for o in optimizers[:index])
        if doubled or all(p.dry.holds and (p.moved or not p.reaches_loss) for p in held):
            return optimizer, True

    def closeness(optimizer: Optimizer) -> tuple[int, int, int]:
        held = case.held_by(optimizer)
        return (
            any(p.model == found[0].model for p in held),
            any(p.backward == found[0].backward for p in held),
            optimizer.time,
        )

    return max(optimizers, key=closeness, default=None), False


def step_missing(case: Case) -> Iterator[Finding]:
    evidence = case.evidence
    for optimizer in evidence.optimizers:
        pause = evidence.time - optimizer.time
        if optimizer.steps and (pause < max(20, 4 * optimizer.longest_pause) or _others_step(case, optimizer)):
            continue
        waiting = [p for p in case.open(case.held_by(optimizer)) if p.trainable and p.reached and case.holds(p.still)]
        found = [p for p in waiting if all(other.time <= optimizer.time for other in case.holders(p))]
        found = [p for p in found if not (p.copy_updated_at or p.updated_at or (p.moved and p.evaluating))]
        if not found or (optimizer.steps and found[0].backward != optimizer.fed_by):
            continue
        passes, wasted = max(p.reached for p in found), max(p.discarded for p in found) > 2
        unsure = not wasted and passes < (LONG_ACCUMULATION if case.cut_short else 4)
        alone = not any(other.steps for other in evidence.optimizers if other is not optimizer)
        when = f"stopped stepping after step {optimizer.steps}" if optimizer.steps else "never steps"
        yield case.finding(
            "step-missing",
            "note" if unsure else "error" if not optimizer.steps and (wasted or not case.cut_short) else "warning",
            found,
            found[0].backward if alone else optimizer.built,
            f"`{optimizer.name}` {'has not stepped yet' if unsure else when}, so {case.share(found)} cannot learn",
            f"call `{optimizer.name}.{case.words.step}` after the backward, and check any condition around it",
            label=f"{words.count(pause if optimizer.steps else passes, 'gradient')} arrived, and none was applied",
            related=[(optimizer.built, "built here"), (optimizer.step_site, "its last step")],
            notes=["the run was too short to rule out gradient accumulation"] if unsure else [],
            since=optimizer.steps,
            sure=False,
        )


def _others_step(case: Case, optimizer: Optimizer) -> bool:
    return any(other.time > optimizer.time for other in case.evidence.optimizers)


def step_skipped(case: Case) -> Iterator[Finding]:
    for optimizer in case.evidence.optimizers:
        skipped, rebuilt = optimizer.skipped, optimizer.scalers > 2
        found = [p for p in case.open(case.held_by(optimizer)) if p.trainable]
        if not (found and skipped.count and skipped.unusual):
            continue
        hopeless = rebuilt or skipped.count > SCALER_WARM_UP or (skipped.always and not case.cut_short)
        if not (skipped.holds and hopeless):
            case.explained.update(p.id for p in found if not p.moved)  # the scaler is still finding its scale
            continue
        origin = case.evidence.origin
        fix = "call `update()` on the scaler after every step; if you do, look for an overflow that no scale cures"
        yield case.finding(
            "step-skipped",
            "error",
            found,
            optimizer.scaler_site,
            f"the gradient scaler skips every step, so {case.share(found)} cannot learn",
            "build the scaler once, before the loop: a new one forgets that its scale was too large"
            if rebuilt
            else fix,
            label=f"skipped {words.count(skipped.count, 'time')} in a row, because the gradients overflow",
            related=[
                (optimizer.scaler_built if rebuilt else None, f"built {optimizer.scalers} times here"),
                (origin.site if origin and not rebuilt else None, "the overflow begins here"),
            ],
            since=skipped.since_step,
        )


def zero_learning_rate(case: Case) -> Iterator[Finding]:
    for optimizer in case.evidence.optimizers:
        groups = [group for group in optimizer.groups if _stalled(group)]
        members = [p for group in groups for p in case.open(case.held_by(optimizer, group.parameters))]
        found = [p for p in members if p.trainable and (p.reached or p.gradient)]
        if found and not groups[0].peak_rate and any(p.moved_time > groups[0].stalled.since for p in found):
            continue  # it works out its own step size
        if not found:
            continue
        stalled, peak = groups[0].stalled, groups[0].peak_rate
        # A warm-up from 0 may not have begun, and a group at rate 0 beside others is a way to freeze.
        early = not peak and case.cut_short and (optimizer.steps < 20 or optimizer.rate_site is not None)
        by_choice = not peak and len(groups) < len(optimizer.groups)
        rate = "is 0" if not groups[0].rate else f"is next to nothing ({groups[0].rate:.0e})"
        yield case.finding(
            "zero-learning-rate",
            "note" if early else "warning" if by_choice or groups[0].rate or case.cut_short else "error",
            found,
            optimizer.rate_site or optimizer.built,
            f"the learning rate {rate} {f'from step {stalled.since_step} on' if peak else 'at every step'}, "
            f"so {case.share(found)} {'stopped learning' if peak else 'cannot learn'}",
            case.words.check_schedule if optimizer.scheduled else case.words.set_rate,
            label=f"{stalled.count} of {stalled.looks} steps ran at this rate",
            related=[(optimizer.built, "the optimizer")],
            since=stalled.since_step if peak else 0,
            sure=False,
        )


def _stalled(group: Group) -> bool:
    stalled = group.stalled
    return stalled.always or (stalled.count >= max(5, STALLED_SHARE * stalled.looks) and stalled.unusual)


def _rebuilt_with_model(case: Case) -> Iterator[Finding]:
    """An inner loop of meta-learning is as short-lived, but there some model outlives it."""
    optimizers = case.evidence.optimizers
    brief = [optimizer for optimizer in optimizers if optimizer.built == optimizers[0].built and optimizer.steps <= 1]
    if (
        len(brief) < 8
        or len(brief) < len(optimizers)
        or any(p.moved > 1 or p.written or p.reloads for p in case.parameters)
    ):
        return
    found = [p for p in case.parameters if p.moved]
    model = case.evidence.models.get(found[0].model or -1) if found else None
    if model is not None:
        yield case.finding(
            "optimizer-recreated",
            "error",
            found,
            brief[0].built,
            f"`{model.name}` and `{brief[0].name}` are built anew for every step, so each step starts from scratch",
            "build both once, before the loop",
            label="inside the loop",
            related=[(model.built, "new weights, which are thrown away after one step")],
        )


def recreated(case: Case) -> Iterator[Finding]:
    yield from _rebuilt_with_model(case)
    for optimizer in case.evidence.optimizers:
        builds = optimizer.rebuilds + 2  # the first rebuild only shows where to look
        every_step = optimizer.steps <= 2 * builds
        if optimizer.rebuilds < (1 if every_step else 2):
            continue
        yield case.finding(
            "optimizer-recreated",
            "error" if every_step else "warning",
            case.open(case.held_by(optimizer)),
            optimizer.built,
            f"`{optimizer.name}` is built anew in the loop, so {optimizer.kind} keeps losing its state",
            f"build it once, before the loop; to change the rate, {case.words.change_rate}",
            stuck=False,
            label=f"built {builds:,} times in {words.count(optimizer.steps, 'step')}",
        )
