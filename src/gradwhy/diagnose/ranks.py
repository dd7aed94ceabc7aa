"""What only shows when the ranks of a job are put side by side."""

from collections.abc import Iterator

from gradwhy import words
from gradwhy.diagnose.case import Case, grouped
from gradwhy.evidence import Evidence, Parameter
from gradwhy.findings import Finding


def replicas_diverged(cases: list[Case]) -> Iterator[Finding]:
    ranked = [case for case in cases if case.evidence.ranks > 1]
    if len(ranked) < 2 or any(p.demanded for case in ranked for p in case.parameters):
        return  # a reduction that never finished averages nothing, and is reported for its own cause
    first = ranked[0]
    copies: dict[str, list[Parameter]] = {}
    for case in ranked:
        for p in case.parameters:
            copies.setdefault(case.names[p.id], []).append(p)
    wrapped = any(p.replicated for p in first.parameters)
    since = {
        p.id: step
        for p in first.parameters
        if not any(copy.non_finite for copy in copies[first.names[p.id]])
        and (step := _parted_at(copies[first.names[p.id]], wrapped)) is not None
    }
    for replicated, found in grouped((p for p in first.parameters if p.id in since), lambda p: p.replicated).items():
        yield _finding(
            first, ranked, found, replicated, min(since[p.id] for p in found), copies[first.names[found[0].id]]
        )


def _parted_at(copies: list[Parameter], wrapped: bool) -> int | None:
    """The first step from which they have differed."""
    steps = sorted(set.intersection(*(set(p.digests) for p in copies)))
    same = [len({p.digests[step] for p in copies}) == 1 for step in steps]
    if len(copies) < 2 or len(steps) < 2 or same[-1] or not any(p.moved for p in copies):
        return None
    if not (copies[0].replicated or wrapped or same[0]) or len({p.shape for p in copies}) > 1:
        return None  # each rank has a model, or a part of one, of its own
    if any(p.adjusted for p in copies) and True in same[same.index(False) :]:
        return None  # averaged from time to time, as in local SGD
    return next((steps[index + 1] for index in reversed(range(len(steps))) if same[index]), steps[0])


def _finding(
    first: Case, ranked: list[Case], found: list[Parameter], replicated: bool, since: int, copies: list[Parameter]
) -> Finding:
    skipping = next((case.evidence for case in ranked if case.evidence.unsynced_at), None)
    if not replicated:
        site, label = found[0].backward, "nothing averages these gradients over the ranks"
        fix = f"put `{first.module_of(found)[0]}` inside the module that `DistributedDataParallel` wraps"
    elif skipping is not None and skipping.no_sync_at is not None:
        site, label = skipping.unsynced_at, "the last backward before the step does not average"
        fix = "run the last forward and backward before each step outside `no_sync()`"
    elif skipping is not None:
        site, label = skipping.unsynced_at, "this goes round the wrapper, so gradients are not averaged"
        fix = "call the `DistributedDataParallel` object itself, not its `.module`, and use `backward()`"
    elif all(p.frozen_at for p in found):
        site, label = found[0].backward, "the wrapper averages only what was trainable when it was built"
        fix = "wrap the model in `DistributedDataParallel` again after unfreezing"
    else:
        written = next((p.written_at for p in copies if p.written_at), None)
        site = written or next((holder.step_site for holder in first.holders(found[0])), None)
        label = "the gradients are averaged, and the values still differ after this"
        fix = "give every rank the same rate, and let all of them take every step and make every write"
    return first.finding(
        "replicas-diverged",
        "error" if replicated else "warning",
        found,
        site,
        f"by step {since}, the ranks no longer hold the same values for {first.share(found)}",
        fix,
        stuck=False,
        label=label,
        related=[(skipping.no_sync_at if skipping else None, "syncing is switched off here")],
        since=since,
        sure=skipping is not None and skipping.no_sync_at is None and replicated,
    )


def absences(processes: list[Evidence]) -> list[str]:
    size = max((evidence.ranks for evidence in processes), default=0)
    if size < 2:
        return []
    present = {evidence.rank: evidence for evidence in processes if evidence.rank is not None}
    notes = []
    if missing := [rank for rank in range(size) if rank not in present]:
        notes.append(f"nothing from {listed(missing)} of {size}: dead before training, or on another machine")
    if killed := [rank for rank, evidence in present.items() if evidence.ending == "running"]:
        notes.append(f"{listed(killed)} did not finish: killed, or still running")
    if raised := [rank for rank, evidence in present.items() if evidence.ending == "raised"]:
        notes.append(f"{listed(raised)} died of an exception")
    return notes


def listed(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {words.first_few(sorted(ranks), 8)}"
