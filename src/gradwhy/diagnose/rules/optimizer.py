"""The fifth link: an optimizer holds the parameter, and steps at a rate above zero."""

from collections.abc import Iterator

from gradwhy.diagnose.context import Context, common_prefix, grouped
from gradwhy.diagnose.rules import schedules
from gradwhy.evidence import Group, Optimizer, Parameter, Site
from gradwhy.findings import Finding, Level
from gradwhy.text import words

SCALER_WARM_UP = 24  # halvings that a scaler may need from its starting scale
LONG_ACCUMULATION = 256
NEGLIGIBLE_RATE = 5e-7  # of the peak
STALLED_SHARE = 0.25  # a schedule may rightly spend its last steps at zero


def _left_out(context: Context, p: Parameter) -> bool:
    """It gets a gradient, no optimizer holds it, and nothing else updates it."""
    if context.holders(p) or not p.trainable or not p.reached or p.input_like or p.updated_at or p.copy_updated_at:
        return False
    if p.reloads > 1 and not any(q.model == p.model and context.holders(q) for q in context.parameters):
        return False  # a worker's copy or a snapshot, which lends its gradients and is kept in step by loading
    one_write = p.moved == 1 and p.unchanged.hits >= 10
    only_zeros = p.zero.always and bool(context.evidence.optimizers) and not p.moved
    return context.holds(p.unchanged) or one_write or only_zeros


def _rebuilt_since(context: Context, optimizer: Optimizer) -> Finding | None:
    """The whole model has been built again, as when a notebook's cells are run out of order."""
    models = {context.replaced[number].model for number in optimizer.parameters if number in context.replaced}
    found = [p for p in context.open() if p.model in models and p.trainable and not (context.holders(p) or p.moved)]
    if not (found and optimizer.steps and optimizer.time >= min(p.unchanged.since for p in found)):
        return None
    context.misbuilt.append(optimizer)
    model = context.evidence.models[found[0].model or -1]
    cause, fix = f"`{model.name}` was built again after `{optimizer.name}`", f"build `{optimizer.name}` after this line"
    if optimizer.built and optimizer.built.in_cell:
        fix = f"run the cell that builds `{optimizer.name}` again"
    return _stale(context, optimizer, found, model.built or found[0].built, cause, fix)


def _stale(context: Context, old: Optimizer, found: list[Parameter], site: Site | None, why: str, fix: str) -> Finding:
    return context.finding(
        "stale-parameter",
        "error",
        found,
        site,
        f"{why}, so {context.share(found)} cannot learn",
        fix,
        label="these are new tensors",
        related=[(old.built, "the optimizer still holds the old ones")],
        since=min(p.unchanged.since_step for p in found),
    )


def _made_from(old: list[Parameter], newer: list[Parameter]) -> list[Parameter]:
    """Outside a model, a weight's successor shows by being built on the line at which the old one's graph ends."""
    ends = {(b.site.file, b.site.line) for p in old if p.moved for b in p.blockers if b.site and b.kind == "cut"}
    return [p for p in newer if p.built and (p.built.file, p.built.line) in ends]


def stale_parameter(context: Context) -> Iterator[Finding]:
    for optimizer in context.evidence.optimizers:
        old = [p for p in context.held_by(optimizer) if p.retired or p.no_gradient.always or p.no_gradient.holds]
        old = [p for p in old if not p.reached or p.no_gradient.holds]
        models = {p.model for p in old if p.retired}
        # A model that has been built again under the same name has replaced the old one whole.
        names = {number: model.name.rpartition(".")[2] for number, model in context.evidence.models.items()}
        twins = {(names.get(p.model or -1), p.path): p.model for p in old}
        newer = [p for p in context.open() if p.order > optimizer.order and not context.holders(p) and not p.moved]
        newer = [p for p in newer if p.reached and p.trainable and optimizer.steps and p.registration != "container"]
        models |= {p.model for p in newer if twins.get((names.get(p.model or -1), p.path)) not in (None, p.model)}
        bare = _made_from([p for p in old if p.model is None], [p for p in newer if p.model is None and p.declared])
        found = [p for p in newer if p.model in models] + bare
        if rebuilt := _rebuilt_since(context, optimizer):
            yield rebuilt
        if rebuilt or not found:
            continue
        replaced = {twins.get((names.get(p.model or -1), p.path)) for p in found} - {None, *(p.model for p in found)}
        if replaced or not any(p.moved for p in context.held_by(optimizer)):
            context.misbuilt.append(optimizer)
        context.explained.update(p.id for p in old if p.retired or p.model in replaced or (bare and p.model is None))
        name = context.module_of(found)[0]
        model = context.evidence.models.get(found[0].model or -1)
        site = model.built if replaced and model and model.built else found[0].placed or found[0].built
        fix = f"build `{optimizer.name}` after this line, or {context.words.keep_tensors}"
        yield _stale(context, optimizer, found, site, f"`{name}` was replaced after `{optimizer.name}` was built", fix)


def not_in_optimizer(context: Context) -> Iterator[Finding]:
    evidence = context.evidence
    if evidence.optimizers and not (any(o.steps for o in evidence.optimizers) or context.anything_moved):
        return
    tried = [p for p in context.open() if p.reached > 2 or (p.declared and evidence.steps <= 2)]
    left_out = [p for p in tried if _left_out(context, p)]
    if not (evidence.optimizers or context.anything_moved):
        left_out = [p for p in left_out if not p.evaluating and p.reached > 4]  # a saliency map trains nothing
        if any(p.copy_updated_at or p.updated_at for p in context.parameters):
            return
    for found in grouped(left_out, lambda p: (p.model, p.evaluating, p.moved > 1)).values():
        yield _left_out_finding(context, found)


def _left_out_finding(context: Context, found: list[Parameter]) -> Finding:
    first, name = found[0], context.module_of(found)[0]
    optimizer, wrong = _meant_optimizer(context, found)
    held = context.held_by(optimizer) if optimizer else []
    modes = {p.evaluating for p in held if p.model == first.model}  # of what it holds of the same model
    same_model, on_purpose = False in modes, first.moved > 1 or (first.evaluating and True not in modes)
    level: Level = "error" if wrong or same_model or not context.anything_moved else "warning"
    level = "note" if on_purpose and not wrong else level
    if optimizer is None:
        message = f"nothing updates {context.share(found)}, although backward gives them a gradient"
        fix = context.words.build_optimizer
        return context.finding("not-in-optimizer", level, found, first.backward, message, fix)
    if wrong:
        context.misbuilt.append(optimizer)
        context.explained.update(p.id for p in held if p.no_gradient.holds)
    prefix = common_prefix(found)
    whole = len(found) == sum(p.model == first.model and p.path.startswith(prefix) for p in context.parameters)
    give = f"`{name}`" if len(found) == 1 else f"`{name}.{context.words.listing}`" if whole else "them"
    return context.finding(
        "not-in-optimizer",
        level,
        found,
        optimizer.listed_at or optimizer.built,
        f"no optimizer holds {context.share(found)}, so the gradient is never applied",
        f"give {give} to `{optimizer.name}`, {context.words.add_here}; or freeze what should not train",
        label=f"holds {words.count(len(held), 'other parameter')}",
        related=[
            (optimizer.built, "the optimizer is built from that"),
            (first.backward, f"a gradient of {max(p.gradient for p in found):.1e} arrives from here"),
        ],
        since=min(p.unchanged.since_step for p in found),
    )


def _meant_optimizer(context: Context, found: list[Parameter]) -> tuple[Optimizer | None, bool]:
    """The optimizer that should have held them, and whether it holds something else in their place."""
    optimizers = [optimizer for optimizer in context.evidence.optimizers if optimizer.steps]
    for index, optimizer in reversed(list(enumerate(optimizers))):
        held = context.held_by(optimizer)
        doubled = any(o.parameters == optimizer.parameters and o.time > optimizer.time - 8 for o in optimizers[:index])
        if doubled or all(p.no_gradient.holds and (p.moved or not p.reaches_loss) for p in held):
            return optimizer, True

    def closeness(optimizer: Optimizer) -> tuple[int, int, int]:
        held, own = context.held_by(optimizer), found[0]
        return (any(p.model == own.model for p in held), any(p.backward == own.backward for p in held), optimizer.time)

    return max(optimizers, key=closeness, default=None), False


def step_missing(context: Context) -> Iterator[Finding]:
    evidence = context.evidence
    for optimizer in evidence.optimizers:
        pause = evidence.time - optimizer.time
        others_step = any(other.time > optimizer.time for other in evidence.optimizers)
        if optimizer.steps and (pause < max(20, 4 * optimizer.longest_pause) or others_step):
            continue
        held = context.open(context.held_by(optimizer))
        waiting = [p for p in held if p.trainable and p.reached and context.holds(p.unchanged)]
        found = [p for p in waiting if all(other.time <= optimizer.time for other in context.holders(p))]
        found = [p for p in found if not (p.copy_updated_at or p.updated_at or (p.moved and p.evaluating))]
        if not found or (optimizer.steps and found[0].backward != optimizer.fed_by):
            continue
        passes, wasted = max(p.reached for p in found), max(p.discarded for p in found) > 2
        unsure = not wasted and passes < (LONG_ACCUMULATION if context.cut_short else 4)
        alone = not any(other.steps for other in evidence.optimizers if other is not optimizer)
        when = f"stopped stepping after step {optimizer.steps}" if optimizer.steps else "never steps"
        yield context.finding(
            "step-missing",
            "note" if unsure else "error" if not optimizer.steps and (wasted or not context.cut_short) else "warning",
            found,
            found[0].backward if alone else optimizer.built,
            f"`{optimizer.name}` {'has not stepped yet' if unsure else when}, so {context.share(found)} cannot learn",
            f"call `{optimizer.name}.{context.words.step}` after the backward, and check any condition around it",
            label=f"{words.count(pause if optimizer.steps else passes, 'gradient')} arrived, and none was applied",
            related=[(optimizer.built, "built here"), (optimizer.step_site, "its last step")],
            notes=["the run was too short to rule out gradient accumulation"] if unsure else [],
            since=optimizer.steps,
            sure=False,
        )


def step_skipped(context: Context) -> Iterator[Finding]:
    for optimizer in context.evidence.optimizers:
        skipped, rebuilt = optimizer.skipped, optimizer.scalers > 2
        found = [p for p in context.open(context.held_by(optimizer)) if p.trainable]
        if not (found and skipped.count and skipped.unusual):
            continue
        hopeless = rebuilt or skipped.count > SCALER_WARM_UP or (skipped.always and not context.cut_short)
        if not (skipped.holds and hopeless):
            context.explained.update(p.id for p in found if not p.moved)  # the scaler is still finding its scale
            continue
        origin = context.evidence.origin
        fix = "call `update()` on the scaler after every step; if you do, look for an overflow that no scale cures"
        afresh = "build the scaler once, before the loop: a new one forgets that its scale was too large"
        yield context.finding(
            "step-skipped",
            "error",
            found,
            optimizer.scaler_site,
            f"the gradient scaler skips every step, so {context.share(found)} cannot learn",
            afresh if rebuilt else fix,
            label=f"skipped {words.count(skipped.count, 'time')} in a row, because the gradients overflow",
            related=[
                (optimizer.scaler_built if rebuilt else None, f"built {optimizer.scalers} times here"),
                (origin.site if origin and not rebuilt else None, "the overflow begins here"),
            ],
            since=skipped.since_step,
        )


def zero_learning_rate(context: Context) -> Iterator[Finding]:
    for optimizer in context.evidence.optimizers:
        groups = [group for group in optimizer.groups if _stalled(group)]
        members = [p for group in groups for p in context.open(context.held_by(optimizer, group.parameters))]
        found = [p for p in members if p.trainable and (p.reached or p.gradient)]
        if not found:
            continue
        stalled, peak = groups[0].relative_rate.at_most(NEGLIGIBLE_RATE), groups[0].peak_rate
        if not peak and any(p.moved_time > stalled.since for p in found):
            continue  # it works out its own step size
        # A warm-up from 0 may not have begun, and a group at rate 0 beside others is a way to freeze.
        early = not peak and context.cut_short and (optimizer.steps < 20 or optimizer.rate_site is not None)
        by_choice = not peak and len(groups) < len(optimizer.groups)
        rate = "is 0" if not groups[0].rate else f"is next to nothing ({groups[0].rate:.0e})"
        site, fix = optimizer.rate_site or optimizer.built, context.words.set_rate
        if groups[0].built_at_zero and not peak:
            site = optimizer.built
        elif optimizer.scheduled:
            fix = schedules.remedy(context, optimizer)
        elif optimizer.loaded_at and not (peak or optimizer.rate_site):
            site = optimizer.loaded_at
            fix = f"the saved state brings its own rate: set `lr` in each of `{optimizer.name}.param_groups` after this"
        yield context.finding(
            "zero-learning-rate",
            "note" if early else "warning" if by_choice or groups[0].rate or context.cut_short else "error",
            found,
            site,
            f"the learning rate {rate} {f'from step {stalled.since_step} on' if peak else 'at every step'}, "
            f"so {context.share(found)} {'stopped learning' if peak else 'cannot learn'}",
            fix,
            label=f"{stalled.count} of {stalled.samples} steps ran at this rate",
            related=[(optimizer.built, "the optimizer")],
            since=stalled.since_step if peak or stalled.since_step > 1 else 0,
            sure=False,
        )


def _stalled(group: Group) -> bool:
    stalled = group.relative_rate.at_most(NEGLIGIBLE_RATE)
    return stalled.always or (stalled.count >= max(5, STALLED_SHARE * stalled.samples) and stalled.unusual)


def _rebuilt_with_model(context: Context) -> Iterator[Finding]:
    """An inner loop of meta-learning is as short-lived, but there some model outlives it."""
    optimizers = context.evidence.optimizers
    brief = [optimizer for optimizer in optimizers if optimizer.built == optimizers[0].built and optimizer.steps <= 1]
    outlived = any(p.moved > 1 or p.written or p.reloads for p in context.parameters)
    if len(brief) < max(8, len(optimizers)) or outlived:
        return
    found = [p for p in context.parameters if p.moved]
    model = context.evidence.models.get(found[0].model or -1) if found else None
    if model is not None:
        yield context.finding(
            "optimizer-recreated",
            "error",
            found,
            brief[0].built,
            f"`{model.name}` and `{brief[0].name}` are built anew for every step, so each step starts from scratch",
            "build both once, before the loop",
            label="inside the loop",
            related=[(model.built, "new weights, which are thrown away after one step")],
        )


def recreated(context: Context) -> Iterator[Finding]:
    yield from _rebuilt_with_model(context)
    for optimizer in context.evidence.optimizers:
        builds = optimizer.rebuilds + 2  # the first rebuild only shows where to look
        every_step = optimizer.steps <= 2 * builds
        if optimizer.rebuilds < (1 if every_step else 2):
            continue
        yield context.finding(
            "optimizer-recreated",
            "error" if every_step else "warning",
            context.open(context.held_by(optimizer)),
            optimizer.built,
            f"`{optimizer.name}` is built anew in the loop, so {optimizer.kind} keeps losing its state",
            f"build it once, before the loop; to change the rate, {context.words.change_rate}",
            stuck=False,
            label=f"built {builds:,} times in {words.count(optimizer.steps, 'step')}",
        )
