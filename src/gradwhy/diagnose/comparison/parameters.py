"""Which parameters exist, in what shape, and which of them learn."""

from collections.abc import Iterator

from gradwhy.diagnose.comparison.side import Side, was
from gradwhy.evidence import Parameter
from gradwhy.findings import Difference, ParameterStatus
from gradwhy.text.fold import fold

_STATUS_WEIGHTS = {"frozen": 80, "stuck": 42, "decay-only": 42, "derived": 50, "non-finite": 20, "learning": 60}


def _by_name(side: Side, other: Side) -> dict[str, ParameterStatus]:
    """A lone model may have been renamed, or wrapped."""
    own = {each.name: each for each in side.report.parameters}
    if not own.keys().isdisjoint(each.name for each in other.report.parameters):
        return own
    parts = {name: [part for part in name.split(".")[1:] if part not in ("module", "_orig_mod")] for name in own}
    bare = {".".join(parts[name]): each for name, each in own.items()}
    return bare if len(bare) == len(own) else own


def differences(good: Side, bad: Side) -> Iterator[Difference]:
    old, new = _by_name(good, bad), _by_name(bad, good)
    for own, other, text in ((new, old, "new parameters"), (old, new, "parameters that are gone")):
        if only := [each.name for name, each in own.items() if name not in other]:
            yield Difference("parameters", f"{text}: {fold(only, [each.name for each in own.values()])}", weight=55)
    pairs, everyone = [(old[name], new[name]) for name in new if name in old], [each.name for each in new.values()]
    if reshaped := [(before, after) for before, after in pairs if before.shape != after.shape and not after.sharded]:
        before, after = reshaped[0]
        more = f"; {len(reshaped) - 1:,} more have other shapes too" * (len(reshaped) > 1)
        message = f"`{after.name}` has shape {was(after.shape, before.shape)}{more}"
        yield Difference("parameters", message, site=_record(bad, after).built, weight=48)
    changes: dict[tuple[str, str, str], list[ParameterStatus]] = {}
    for before, after in pairs:
        types = _record(bad, after).dtype, _record(good, before).dtype
        if all(types) and types[0] != types[1]:
            changes.setdefault(("type", *types), []).append(after)
        if before.status != after.status and "redundant" not in (before.status, after.status):
            changes.setdefault(("status", after.status, before.status), []).append(after)
    for (what, now, then), found in changes.items():
        first, names = _record(bad, found[0]), fold([each.name for each in found], everyone)
        if what == "type":
            yield Difference(
                "parameters", f"the type of {names} is {was(now, then)}", site=first.converted_at, weight=65
            )
        else:
            step: int | None
            step, site = (first.frozen_step, first.frozen_at) if now == "frozen" else (found[0].stopped_at, None)
            step = None if now == "non-finite" else step
            yield Difference(
                "parameters", f"{names}: now {now}, and {then} before", step, site, _STATUS_WEIGHTS.get(now, 10)
            )


def _record(side: Side, each: ParameterStatus) -> Parameter:
    return side.evidence.parameters.get(each.id) or Parameter(each.id)
