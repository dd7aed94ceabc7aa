"""What only shows when the ranks of a job are put side by side."""

from collections.abc import Iterator

from gradwhy.diagnose.context import Context, grouped
from gradwhy.evidence import Evidence, Parameter
from gradwhy.findings import Finding
from gradwhy.text import words


def worker_groups(processes: list[Evidence]) -> list[list[Evidence]]:
    """A rank that comes again belongs to a new group of workers: a restart, or the next trial of a sweep."""
    groups: list[list[Evidence]] = []
    for evidence in sorted((evidence for evidence in processes if evidence.ranks > 1), key=lambda e: e.started):
        alike = [group for group in groups if (group[0].job, group[0].ranks) == (evidence.job, evidence.ranks)]
        last = alike[-1] if alike else None
        if last is None or any(other.rank == evidence.rank for other in last):
            groups.append([evidence])
        else:
            last.append(evidence)
    return groups


def replicas_diverged(contexts: list[Context]) -> Iterator[Finding]:
    by_evidence = {id(context.evidence): context for context in contexts}
    for group in worker_groups([context.evidence for context in contexts]):
        split = any(evidence.splits_model for evidence in group)
        for team in {evidence.replica_ranks for evidence in group}:
            members = sorted((e for e in group if e.replica_ranks == team), key=lambda e: e.rank or 0)
            yield from _diverged([by_evidence[id(evidence)] for evidence in members], split)


def _diverged(ranked: list[Context], split: bool) -> Iterator[Finding]:
    if len(ranked) < 2 or any(p.demanded for context in ranked for p in context.parameters):
        return  # a reduction that never finished averages nothing, and is reported for its own cause
    first = ranked[0]
    copies: dict[str, list[Parameter]] = {}
    for context in ranked:
        for p in context.parameters:
            copies.setdefault(context.names[p.id], []).append(p)
    # Without a wrapper, all that says they are replicas is that they began alike, and not just in a bias of zero.
    alike = all(_agreement(found)[1][:1] != [False] for found in copies.values())
    meant = not split and (alike or any(p.replicated for p in first.parameters))
    since = {
        p.id: step
        for p in first.parameters
        if (p.replicated or meant)
        and not any(copy.non_finite for copy in copies[first.names[p.id]])
        and (step := _parted_at(copies[first.names[p.id]])) is not None
    }
    for found in grouped((p for p in first.parameters if p.id in since), lambda p: p.replicated).values():
        yield _finding(ranked, found, min(since[p.id] for p in found), copies[first.names[found[0].id]])


def _agreement(copies: list[Parameter]) -> tuple[list[int], list[bool]]:
    """The steps at which all were measured, and whether they were the same at each."""
    steps = sorted(set.intersection(*(set(p.digests) for p in copies)))
    return steps, [len({p.digests[step] for p in copies}) == 1 for step in steps]


def _parted_at(copies: list[Parameter]) -> int | None:
    """The first step from which they have differed."""
    steps, same = _agreement(copies)
    if len(copies) < 2 or len(steps) < 2 or same[-1] or not any(p.moved for p in copies):
        return None
    if len({p.shape for p in copies}) > 1:
        return None  # each rank has a part of its own
    if any(p.adjusted for p in copies) and True in same[same.index(False) :]:
        return None  # averaged from time to time, as in local SGD
    return next((steps[index + 1] for index in reversed(range(len(steps))) if same[index]), steps[0])


def _finding(ranked: list[Context], found: list[Parameter], since: int, copies: list[Parameter]) -> Finding:
    first, replicated = ranked[0], found[0].replicated
    skipping = next((context.evidence for context in ranked if context.evidence.unsynced_at), None)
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
    elif any(len({p.gradient_digests.get(step) for p in copies} - {None}) > 1 for step in found[0].gradient_digests):
        site, label = found[0].backward, "the wrapper ran, and the ranks still have different gradients after this"
        fix = "build `DistributedDataParallel` last: it loses its hooks when a weight is cast, moved or replaced"
        if first.evidence.moved_after_wrap is not None:
            site, label = first.evidence.moved_after_wrap, "this comes after the wrap, and nothing is averaged since"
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
    """In the last group of workers."""
    group = next(reversed(worker_groups(processes)), [])
    size = max((evidence.ranks for evidence in group), default=0)
    present = {evidence.rank: evidence for evidence in group if evidence.rank is not None}
    notes = []
    if missing := [rank for rank in range(size) if rank not in present]:
        notes.append(f"nothing from {words.ranks(missing)} of {size}: dead before training, or on another machine")
    if killed := [rank for rank, evidence in present.items() if evidence.ending in ("running", "killed")]:
        maybe = ", or still running" if any(present[rank].ending == "running" for rank in killed) else ""
        notes.append(f"{words.ranks(killed)} did not finish: killed{maybe}")
    if raised := [rank for rank, evidence in present.items() if evidence.ending == "raised"]:
        notes.append(f"{words.ranks(raised)} died of an exception")
    return notes
