"""Edits for `rules/schedules.py`: where a scheduler is built, and how often it is stepped."""

import ast

from gradwhy.diagnose.edits import loops
from gradwhy.diagnose.edits.fault import Edits, Fault, edit
from gradwhy.diagnose.rules.schedules import counts_batches
from gradwhy.editing import statements, tree
from gradwhy.evidence.schedules import Scheduler


def _scheduler(fault: Fault) -> Scheduler | None:
    sites, known = fault.finding.sites, fault.evidence.schedulers
    return next(
        (each for site in sites for each in reversed(known) if site and site in (each.built, each.step_site)), None
    )


def _end_of_epoch(step: ast.AST) -> ast.stmt | None:
    """The loop over batches, or the call of the function that holds it, if that is itself in a loop."""
    outwards = list(tree.outwards(step))
    inner = next((index for index, each in enumerate(outwards) if isinstance(each, tree.Loop)), len(outwards))
    return next((each for each in outwards[inner:] if tree.loops(each) and each in tree.loops(each)[0].body), None)


def step_the_scheduler(fault: Fault, _: ast.AST) -> Edits:
    scheduler, step = _scheduler(fault), fault.step
    if scheduler is None or scheduler.steps or step is None or scheduler.kind == "ReduceLROnPlateau":
        return
    in_steps = (scheduler.length or 0) >= 0.9 * fault.evidence.steps or counts_batches(scheduler)
    epoch = None if in_steps else _end_of_epoch(step)
    unit, place = ("epoch", [epoch, *tree.later(epoch)][-1]) if epoch else ("step", tree.statement(step))
    if name := fault.name_near(place, scheduler.name):
        yield edit(f"call `{name}.step()` after each {unit}", statements.after(place, f"{name}.step()"))


def change_pace(fault: Fault, _: ast.AST) -> Edits:
    scheduler, step = _scheduler(fault), fault.step
    own = fault.at(scheduler.step_site) if scheduler else None
    if scheduler is None or own is None or step is None or scheduler.steps < 2:
        return
    if scheduler.last_update - scheduler.first_update >= 1.5 * (scheduler.steps - 1):
        if fault.name_near(step, scheduler.name):
            yield edit("step the scheduler after each batch", *statements.move_after(own, step))
    elif (epoch := _end_of_epoch(own)) and fault.name_near(epoch, scheduler.name):
        yield edit("step the scheduler once an epoch", *statements.move_after(own, epoch))


def follow_the_optimizer(fault: Fault, node: ast.AST) -> Edits:
    """It was built for one that has since been replaced."""
    scheduler = _scheduler(fault)
    later = (
        each for each in fault.evidence.optimizers if scheduler and each.order > scheduler.optimizer and each.steps
    )
    for built in filter(None, (fault.at(each.built) for each in later)):
        yield from list(loops.reorder(built, node))[:1]
