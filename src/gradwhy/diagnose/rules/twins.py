"""One network gets the gradient, and the optimizer holds another of the same shapes."""

from collections.abc import Iterator

from gradwhy.diagnose import status
from gradwhy.diagnose.context import Context, common_prefix, grouped
from gradwhy.diagnose.rules.used import gets_no_gradient, whole_modules
from gradwhy.evidence import Optimizer, Parameter
from gradwhy.evidence.gradients import Forward
from gradwhy.findings import Finding

_STOPS = ("cut", "disabled", "discrete", "zero")


def mixed_up(context: Context, forwards: list[Forward]) -> Iterator[Finding]:
    """It comes before the cuts, as the idle network usually acts or makes targets behind one that is meant."""
    for optimizer in context.evidence.optimizers:
        held = context.open(context.held_by(optimizer)) if optimizer.steps else []
        idle = [p for p in held if _is_idle(context, p)]
        if idle and len(idle) == len(held) and all(p.model is None and not _is_cut_off(p) for p in idle):
            yield from _holds_copies(context, optimizer, idle)
            continue
        for own in whole_modules(context, idle).values():
            for twin in _twins(context, own):
                numbers = {p.id for p in twin}
                calls = [f for f in forwards if f.parameter in numbers and f.backward == optimizer.fed_by]
                is_cut_off = any(map(_is_cut_off, own))  # as is meant for a copy that makes the targets
                is_unheld = not any(holder.steps for p in twin for holder in context.holders(p))
                if calls and is_unheld and (not is_cut_off or _is_the_copy(own, twin)):
                    yield _wrong_one(context, optimizer, own, twin, calls[0])
                    break
                if len(calls) > 1 and all(p.moved for p in twin) and not is_cut_off:
                    yield _run_twice(context, own, twin, calls)
                    break


def _is_idle(context: Context, p: Parameter) -> bool:
    """One that is averaged from its twin changes, and still gets nothing from the optimizer that holds it."""
    is_written = p.trainable and status.is_derived(p) and context.holds(p.no_gradient)
    return p.no_gradient.always and (gets_no_gradient(context, p) or is_written)


def _is_cut_off(p: Parameter) -> bool:
    """The loss that its optimizer steps on is worked out from it, so a cut is on the path of the missing gradient."""
    return any(b.kind in _STOPS and b.direct and b.before_step and b.op != "deepcopy" for b in p.blockers)


def _twins(context: Context, own: list[Parameter]) -> Iterator[list[Parameter]]:
    prefix = common_prefix(own)
    layout = [(p.path.removeprefix(prefix), p.shape) for p in own]
    by_name = {(p.model, p.path): p for p in context.parameters if not p.retired}
    for first in by_name.values():
        if first.path.endswith(layout[0][0]) and first is not own[0]:
            start = first.path.removesuffix(layout[0][0])
            found = [p for end, shape in layout if (p := by_name.get((first.model, start + end))) and p.shape == shape]
            if len(found) == len(own) and all(p.reached_steps > 1 for p in found):
                yield found


def _lags(p: Parameter) -> bool:
    return bool(p.reloads or p.written or p.written_at or p.changed)


def _is_the_copy(own: list[Parameter], twin: list[Parameter]) -> bool:
    """Of two networks, the one that is written from the other is the copy. Failing that, the later one is."""
    return (any(map(_lags, own)), own[0].id) > (any(map(_lags, twin)), twin[0].id)


def _wrong_one(context: Context, opt: Optimizer, own: list[Parameter], twin: list[Parameter], call: Forward) -> Finding:
    name, other = context.module_of(own)[0], context.module_of(twin)[0]
    holds_copy = _is_the_copy(own, twin)
    marks = [(call.site, f"this runs `{other}`"), (opt.listed_at or opt.built, f"this holds `{name}`")]
    fixes = [f"run `{name}` here, in place of `{other}`", f"give `{opt.name}` the parameters of `{other}`"]
    (site, label), related = marks[::-1] if holds_copy else marks
    context.misbuilt.append(opt)
    context.explained.update(p.id for p in twin)
    return context.finding(
        "not-in-optimizer",
        "error",
        own,
        site,
        f"the loss runs `{other}`, and `{opt.name}` holds `{name}`, so neither learns",
        f"{fixes[holds_copy]}, if `{name if holds_copy else other}` is the copy that lags behind",
        label=label,
        related=[related],
        notes=["one of these two lines names the wrong network"],
        twins=(other, name),
    )


def _run_twice(context: Context, own: list[Parameter], twin: list[Parameter], calls: list[Forward]) -> Finding:
    """Networks tend to be run in the order in which they were built."""
    name, other = context.module_of(own)[0], context.module_of(twin)[0]
    first, second = (calls[0], calls[-1]) if own[0].id < twin[0].id else (calls[-1], calls[0])
    return context.finding(
        "unused-parameter",
        "warning",
        own,
        first.site,
        f"the loss runs `{other}` twice and `{name}` never, so {context.share(own)} cannot learn",
        f"run `{name}` on one of these two lines",
        label=f"this runs `{other}`",
        related=[(second.site, "and so does this")],
        twins=(other, name),
    )


def _holds_copies(context: Context, optimizer: Optimizer, copies: list[Parameter]) -> Iterator[Finding]:
    """Its tensors belong to no model, as when the optimizer itself was pickled or deep-copied."""
    waiting = (p for p in context.open() if p.trainable and p.reached and not p.moved and p.model is not None)
    for found in grouped(waiting, lambda p: p.model).values():
        if [p.shape for p in found] == [p.shape for p in copies] and all(p.declared for p in copies):
            name = context.module_of(found)[0]
            context.misbuilt.append(optimizer)
            context.explained.update(p.id for p in copies)
            yield context.finding(
                "stale-parameter",
                "error",
                found,
                copies[0].built or optimizer.built,
                f"the optimizer holds copies of the weights of `{name}`, so {context.share(found)} cannot learn",
                f"build the optimizer from `{name}`; to resume, save and load its `state_dict()`, not the object",
                label="the copies are made here",
                related=[(optimizer.step_site, "this steps the copies, which get no gradient")],
            )
            return
