"""From evidence to findings, by pure rules: first a symptom, and only then its cause."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gradwhy.config import Config
from gradwhy.diagnose import backward, gradient, graph, handling, optimizer, rank, ranks, status, update, used, verdict
from gradwhy.diagnose.case import Case
from gradwhy.evidence import Evidence
from gradwhy.findings import Finding, ParameterStatus, Report

# A parameter is claimed by the first rule that explains it, so a cause comes before the symptoms that it brings on.
RULES: tuple[Callable[[Case], Iterable[Finding]], ...] = (
    gradient.non_finite,
    graph.graphless_loss,
    optimizer.step_skipped,
    optimizer.stale_parameter,
    used.unregistered,
    used.freeze_ineffective,
    used.frozen,
    optimizer.not_in_optimizer,
    backward.backward_missing,
    handling.cleared,
    optimizer.zero_learning_rate,
    optimizer.step_missing,
    update.overwritten,
    update.landed_on_copy,
    graph.blocked,
    gradient.vanishing,
    update.too_small,
    gradient.zero,
    used.unused,
    graph.inert_terms,
    graph.aliased_snapshots,
    handling.overwritten,
    handling.partly_cleared,
    handling.accumulating,
    handling.clipping,
    optimizer.recreated,
)


def diagnose(processes: list[Evidence], config: Config, whole: bool = False) -> Report:
    """One report for all the processes of a run. `whole` says that no rank is meant to be missing from them."""
    processes = sorted(processes, key=lambda evidence: evidence.rank or 0)
    trained = [evidence for evidence in processes if evidence.time] or processes[:1]
    findings: list[Finding] = []
    statuses: list[ParameterStatus] = []
    cases = [Case(evidence) for evidence in trained]
    for case in cases:
        findings += [finding for rule in RULES for finding in rule(case)]
        statuses += [
            ParameterStatus(case.names[p.id], status.of(case, p), p.shape, p.id, p.estimated, p.changed, p.sharded)
            for p in case.parameters
        ]
    present = {evidence.rank for evidence in trained if evidence.rank is not None}
    findings += [replace(finding, ranks=sorted(present)) for finding in ranks.replicas_diverged(cases)]
    merged = rank.merge(findings, present)
    kept = rank.without_ignored(merged, config)
    excused = {name for f in merged for name in f.parameters} - {name for f in kept for name in f.parameters}
    for entry in statuses:
        entry.excused = entry.name in excused
    report = Report(
        verdict="no-training-seen",
        steps=max((evidence.steps for evidence in trained), default=0),
        findings=rank.ranked(kept),
        parameters=status.merge(statuses),
        backwards=max((evidence.backwards for evidence in trained), default=0),
        explanation=next((evidence.explanation for evidence in trained if evidence.explanation), None),
        out_of_memory=next((evidence.out_of_memory for evidence in processes if evidence.out_of_memory), []),
        ignored=len(merged) - len(kept),
    )
    verdict.conclude(report, processes)
    report.notes += ranks.absences(processes) if whole else []
    return report
