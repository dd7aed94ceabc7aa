"""Schedulers that are not stepped, are stepped at the wrong pace, or drive the wrong optimizer."""

from collections.abc import Iterator
from typing import NamedTuple

from gradwhy.diagnose.context import Context
from gradwhy.evidence import Optimizer, Site
from gradwhy.evidence.schedules import Scheduler, Schedules
from gradwhy.findings import Finding
from gradwhy.text.words import count

LONG_ENOUGH = 50  # steps
SHORTEST_EPOCH = 4  # steps, for "per epoch" to differ from "per batch"
EPOCHS_WHEN_CUT_SHORT = 6  # a scheduler may wait for a validation that comes every few
EARLY = 1 / 4  # of the run
VERY_EARLY = 1 / 8


class Misuse(NamedTuple):
    site: Site | None
    message: str
    label: str
    fix: str
    related: tuple[Site | None, str] = (None, "")


def schedule_misused(context: Context, schedules: Schedules) -> Iterator[Finding]:
    for optimizer in context.evidence.optimizers:
        own = [scheduler for scheduler in schedules.schedulers if scheduler.optimizer == optimizer.order]
        reached = {p.id for p in context.held_by(optimizer) if p.reached}
        if reached and reached <= context.stopped:
            continue
        if any(f.code == "zero-learning-rate" and f.site == optimizer.rate_site for f in context.findings):
            continue
        for scheduler in reversed(own):  # one that is made of others is built last
            misuse = (
                _wrong_optimizer(context, scheduler, optimizer)
                or (None if any(each.steps or each.hidden for each in own) else _idle(context, scheduler, optimizer))
                or _wrong_pace(context, scheduler)
            )
            if misuse is not None:
                yield context.finding(
                    "schedule-misused",
                    "warning",
                    [],
                    misuse.site,
                    misuse.message,
                    misuse.fix,
                    stuck=False,
                    label=misuse.label,
                    related=[misuse.related, (scheduler.built, "the scheduler")],
                    sure=False,
                )
                break


def remedy(context: Context, optimizer: Optimizer) -> str:
    """For a schedule that has brought the rate to 0."""
    for scheduler in (each for each in reversed(context.evidence.schedulers) if each.optimizer == optimizer.order):
        loaded = scheduler.position - scheduler.steps
        if loaded > 1 and not (scheduler.told_position or any(group.peak_rate for group in optimizer.groups)):
            return (
                f"`{scheduler.name}` was loaded at its step {loaded:,.0f}, where it had already finished: to go on "
                "training, load only the weights, and start a new optimizer and schedule"
            )
        if (misuse := _wrong_pace(context, scheduler)) is not None:
            return f"{misuse.message.partition(', so')[0]}: {misuse.fix}"
    return context.words.check_schedule


def counts_batches(scheduler: Scheduler) -> bool:
    return scheduler.kind in ("OneCycleLR", "CyclicLR") or scheduler.length_name.startswith("num_")


def _is_constant(optimizer: Optimizer) -> bool:
    return optimizer.steps > 0 and all(g.rate and g.rate == g.first_rate == g.peak_rate for g in optimizer.groups)


def _epochs(context: Context) -> tuple[int, int] | None:
    """How many were completed, and the batches in each, if a loader feeds the training."""
    main = max(context.evidence.loaders, key=lambda loader: loader.fed, default=None)
    if main is None or 2 * main.fed < context.evidence.steps:
        return None
    return max(main.epochs, main.starts - 1), main.length or main.batches // max(main.starts, 1)


def _wrong_optimizer(context: Context, scheduler: Scheduler, own: Optimizer) -> Misuse | None:
    is_left = own.time < scheduler.previous_time or (scheduler.steps and not own.steps)
    if scheduler.shares_groups or not is_left or scheduler.last_update - scheduler.first_update < 1:
        return None
    for other in context.evidence.optimizers:
        if other.time > own.time and set(other.parameters) & set(own.parameters) and _is_constant(other):
            if other.kind != "LBFGS" and other.time >= scheduler.previous_time:  # that one finds its own step size
                return Misuse(
                    scheduler.built or scheduler.step_site,
                    f"`{scheduler.name}` drives an optimizer that is not in use, so the rate stays at "
                    f"{other.groups[0].rate:g}",
                    f"stepped {count(scheduler.steps, 'time')}, for an optimizer that took {count(own.steps, 'step')}",
                    f"build `{scheduler.name}` after the `{other.name}` that trains, and give it that one",
                    (other.built, f"this one took {count(other.steps, 'step')}"),
                )
    return None


def _idle(context: Context, scheduler: Scheduler, optimizer: Optimizer) -> Misuse | None:
    """It may be waiting for the end of an epoch, or be stepped outside the part that was watched."""
    if optimizer.steps < LONG_ENOUGH or not _is_constant(optimizer) or scheduler.built is None:
        return None
    if scheduler.kind == "SWALR":
        return None  # it is meant for the last epochs, which may not come
    epochs, length = _epochs(context), scheduler.length or 0
    in_steps = 0.9 * length <= optimizer.steps <= 1.1 * length
    if context.cut_short or scheduler.adopted:
        if not (in_steps and not context.cut_short) and (epochs is None or epochs[0] < EPOCHS_WHEN_CUT_SHORT):
            return None
    elif epochs is not None and epochs[0] < 2 and not in_steps:
        return None
    call = f"`{scheduler.name}.step({'validation_loss' if scheduler.kind == 'ReduceLROnPlateau' else ''})`"
    per_batch = in_steps or counts_batches(scheduler)
    when = f"after each `{optimizer.name}.step()`" if per_batch else "after each epoch, if it is sized in epochs"
    return Misuse(
        scheduler.built,
        f"`{scheduler.name}` is never stepped, so the rate stays at {optimizer.groups[0].rate:g}",
        f"0 steps, while `{optimizer.name}` took {optimizer.steps:,}",
        f"call {call} {when}",
    )


def _wrong_pace(context: Context, scheduler: Scheduler) -> Misuse | None:
    if scheduler.steps < 2 or scheduler.told_position or scheduler.rate is None:
        return None
    pace = (scheduler.last_update - scheduler.first_update) / (scheduler.steps - 1)
    site, name = scheduler.step_site, scheduler.name
    by_library = site is None or site.library is not None
    site = scheduler.built or site if by_library else site
    if 0 < pace < 1.5 and (outcome := _too_fast(context, scheduler)):
        where = "have it stepped once an epoch" if by_library else f"move `{name}.step()` out of the loop over batches"
        fix = where if scheduler.kind == "ReduceLROnPlateau" else f"{where}, or size it in steps"
        label = f"stepped {scheduler.steps:,} times, to a rate of {scheduler.rate:.2g}"
        return Misuse(site, f"`{name}` is stepped after every batch, so {outcome}", label, fix)
    if pace >= SHORTEST_EPOCH and (outcome := _too_slow(context, scheduler, pace)):
        where = 'have it stepped after each batch (in Lightning, `"interval": "step"`)'
        where = where if by_library else f"move `{name}.step()` into the loop over batches"
        label = f"stepped {scheduler.steps:,} times in {context.evidence.steps:,} steps, to {scheduler.rate:.2g}"
        message = f"`{name}` is stepped only once in {pace:,.0f} steps, so {outcome}"
        return Misuse(site, message, label, f"{where}, or size it in epochs")
    return None


def _too_fast(context: Context, scheduler: Scheduler) -> str | None:
    steps, length, low = scheduler.steps, scheduler.length, scheduler.low_since
    epochs, batches = _epochs(context) or (0, 0)
    if steps < LONG_ENOUGH or 0 < batches < SHORTEST_EPOCH:
        return None
    if scheduler.kind == "CosineAnnealingLR" and length:
        cycles_by_epoch = batches and length % batches == 0 and length != epochs
        if steps >= (3 if batches else 8) * length and not cycles_by_epoch:
            return f"the rate falls within `T_max` = {length:,} steps, and then swings up and down"
        return None
    if scheduler.kind in ("CosineAnnealingWarmRestarts", "CyclicLR", "SWALR"):
        return None
    if scheduler.kind == "ReduceLROnPlateau":  # on a full batch, it falls early because the loss has converged
        is_spent = bool(batches) and low.get(2, steps) <= steps / 2
    else:
        is_spent = low.get(2, steps) <= EARLY * steps or (4 in low and low[2] <= steps / 2)
    if is_spent:
        return f"the rate is under a hundredth of its peak from its step {low[2]:,} on"
    if batches and 0 < scheduler.last_fall <= VERY_EARLY * steps and (scheduler.rate or 0) <= scheduler.peak_rate / 2:
        if scheduler.kind in ("MultiStepLR", "LinearLR", "PolynomialLR", "LambdaLR") and scheduler.last_fall <= epochs:
            return f"its whole decay is over after {count(scheduler.last_fall, 'step')}"
    return None


def _too_slow(context: Context, scheduler: Scheduler, pace: float) -> str | None:
    """A schedule in epochs that is stopped early ends near its start too, so the size must fit the run's steps."""
    length, position = scheduler.length, scheduler.position
    run = position * pace
    if length and position <= EARLY * length:
        fits = not context.cut_short and 0.8 * run <= length <= 1.1 * run + pace
        if fits or (length >= 1000 and pace >= 20 and length % pace == 0 and scheduler.kind == "OneCycleLR"):
            return f"it gets through {position:,.0f} of its `{scheduler.length_name}` = {length:,}"
    share = (scheduler.rate or 0) / scheduler.top_rate if scheduler.top_rate else 1
    if scheduler.rises == scheduler.steps and not context.cut_short and scheduler.kind != "CosineAnnealingLR":
        if share <= (0.6 if scheduler.steps >= 8 else 0.35 if scheduler.steps >= 5 else 0.05):
            return f"the run ends in its warm-up, at {share:.0%} of the full rate"
    return None
