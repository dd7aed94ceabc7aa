"""What two runs were given: optimizers, schedulers, data, libraries and devices."""

from collections.abc import Iterator

from gradwhy.diagnose import progress
from gradwhy.diagnose.comparison.side import Side, ratio, was, weight_by_ratio
from gradwhy.evidence import Optimizer
from gradwhy.evidence.losses import Criterion
from gradwhy.evidence.setup import Input
from gradwhy.findings import Difference
from gradwhy.text.words import count, figure, first_few

SAME = 1.001
OTHER_SCALE = 1.5  # a few batches differ by less
FRAMEWORKS = ("torch", "mxnet")


def differences(good: Side, bad: Side) -> Iterator[Difference]:
    old, new = good.evidence.optimizers, bad.evidence.optimizers
    if len(old) != len(new):
        yield Difference("optimizer", f"the number of optimizers is {was(len(new), len(old))}", weight=60)
    by_name = {each.name: each for each in old}
    is_named = len(by_name) == len(old) and by_name.keys() == {each.name for each in new}
    for before, after in zip([by_name[each.name] for each in new] if is_named else old, new, strict=False):
        yield from _optimizer(before, after)
        yield from _schedulers(good, bad, before, after)
    if good.evidence.inputs and bad.evidence.inputs:
        yield from _inputs(good.evidence.inputs, bad.evidence.inputs)
    yield from _objective(good, bad)
    yield from _setup(good, bad)


def _optimizer(old: Optimizer, new: Optimizer) -> Iterator[Difference]:
    name, site, said = f"`{new.name}`", new.built, set[str]()
    if old.kind != new.kind:
        yield Difference("optimizer", f"{name} is {was(new.kind, old.kind)}", site=site, weight=78)
    if len(old.groups) != len(new.groups):
        yield Difference(
            "optimizer",
            f"{name} has {count(len(new.groups), 'group')}, and had {len(old.groups)}",
            site=site,
            weight=40,
        )
    for number, (before, after) in enumerate(zip(old.groups, new.groups, strict=False)):
        owner = f"group {number} of {name}" if len(new.groups) > 1 else name
        # Under a warm-up the first rate says little, and under a late jump the highest does.
        rates = [before.peak_rate, after.peak_rate]
        if before.first_rate and after.first_rate and ratio(before.first_rate, after.first_rate) < SAME:
            rates = []
        settings = {"rate": rates} if rates else {}
        settings |= {
            key: [value, (after.settings or {}).get(key, value)] for key, value in (before.settings or {}).items()
        }
        for key, (then, now) in settings.items():
            if ratio(then, now) > SAME and (text := was(f"{now:.3g}", f"{then:.3g}")) + key not in said:
                said.add(text + key)
                weight = weight_by_ratio(then, now, 40, 85) if key == "rate" else weight_by_ratio(then, now, 35, 62)
                yield Difference(
                    "optimizer",
                    f"the {key if key == 'rate' else f'`{key}`'} of {owner} is {text}",
                    site=site,
                    weight=weight,
                )


def _schedulers(good: Side, bad: Side, before: Optimizer, after: Optimizer) -> Iterator[Difference]:
    if good.evidence.schedules is None or bad.evidence.schedules is None:
        return
    old = [each for each in good.evidence.schedules.schedulers if each.optimizer == before.order]
    new = [each for each in bad.evidence.schedules.schedulers if each.optimizer == after.order]
    then, now = (" and ".join(each.kind for each in found) or "none" for found in (old, new))
    if then != now:
        site = new[-1].built if new else after.built
        yield Difference("schedule", f"the scheduler of `{after.name}` is {was(now, then)}", None, site, 58)
    for one, other in zip(old, new, strict=True) if then == now else ():
        if one.length != other.length:
            message = f"`{other.length_name}` of `{other.name}` is {was(other.length, one.length)}"
            yield Difference("schedule", message, None, other.built, 58)


def _inputs(old: list[Input], new: list[Input]) -> Iterator[Difference]:
    if len(old) != len(new):
        yield Difference("data", f"the number of inputs is {was(len(new), len(old))}", weight=45)
    for number, (before, after) in enumerate(zip(old, new, strict=False), 1):
        name = f"input {number}" if len(new) > 1 else "the input"
        has_fixed_shape = "int" not in after.dtype  # a batch of tokens is as long as its longest row
        if before.shape != after.shape and (
            has_fixed_shape or before.shape[:1] != after.shape[:1] or len(before.shape) != len(after.shape)
        ):
            is_batch = before.shape[1:] == after.shape[1:]
            weight = (
                weight_by_ratio(before.shape[0], after.shape[0], 30, 55)
                if is_batch and before.shape and after.shape
                else 56
            )
            yield Difference(
                "data", f"{name} has shape {was(after.shape, before.shape)}", site=after.site, weight=weight
            )
        if before.dtype != after.dtype:
            yield Difference("data", f"{name} is {was(after.dtype, before.dtype)}", site=after.site, weight=50)
        shift = abs(after.mean - before.mean) / (min(before.spread, after.spread) or 1)
        if ratio(before.spread, after.spread) > OTHER_SCALE or shift > OTHER_SCALE - 1:
            now, then = (f"{figure(each.mean)} and {figure(each.spread)}" for each in (after, before))
            weight = max(weight_by_ratio(before.spread, after.spread, 45, 86), weight_by_ratio(1, 1 + shift, 45, 86))
            yield Difference(
                "data", f"the mean and spread of {name} are {now}, and were {then}", site=after.site, weight=weight
            )


def _criteria(side: Side) -> list[Criterion]:
    return [
        each
        for curve in progress.of(side.evidence)
        if side.loss and curve.curve.site == side.loss.site
        for each in curve.criteria
    ]


def _objective(good: Side, bad: Side) -> Iterator[Difference]:
    old, new = _criteria(good), _criteria(bad)
    then, now = (" + ".join(dict.fromkeys(each.op or each.kind for each in found)) for found in (old, new))
    if then and now and then != now:
        yield Difference("loss", f"the loss is made of {was(now, then)}", site=new[0].site, weight=76)
    for before, after in list(zip(old, new, strict=False))[:1] if then == now else ():
        spans = [each.highest_target - each.lowest_target for each in (before, after)]
        if before.targets and after.targets and ratio(*spans) > 2 * OTHER_SCALE:
            now, then = (f"{figure(each.lowest_target)} to {figure(each.highest_target)}" for each in (after, before))
            weight = weight_by_ratio(spans[0], spans[1], 45, 84)
            yield Difference("data", f"the targets run from {now}, and ran from {then}", site=after.site, weight=weight)
    passes = [round(side.evidence.backwards / max(side.evidence.steps, 1)) for side in (bad, good)]
    if passes[0] != passes[1] and good.evidence.steps and bad.evidence.steps:
        yield Difference("optimizer", f"the number of backward passes in a step is {was(*passes)}", weight=44)


def _setup(good: Side, bad: Side) -> Iterator[Difference]:
    old, new = good.report.setup, bad.report.setup
    if max(good.report.ranks, 1) != max(bad.report.ranks, 1):
        yield Difference(
            "setup", f"the number of ranks is {was(max(bad.report.ranks, 1), max(good.report.ranks, 1))}", weight=38
        )
    if old is None or new is None:
        return
    changed = [name for name, version in new.versions.items() if old.versions.get(name, version) != version]
    changed.sort(key=lambda name: name not in FRAMEWORKS)
    if texts := [f"{name} {new.versions[name]} (was {old.versions[name]})" for name in changed if name != "gradwhy"]:
        yield Difference("setup", f"other versions: {first_few(texts, 6)}", weight=33)
    if old.devices and new.devices and old.devices != new.devices:
        yield Difference("setup", f"the device is {was(', '.join(new.devices), ', '.join(old.devices))}", weight=28)
    if old.script and new.script and old.script != new.script:
        yield Difference("setup", f"the script is {was(f'`{new.script}`', f'`{old.script}`')}", None, weight=3)
