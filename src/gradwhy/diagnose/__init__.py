"""From evidence to findings, by pure rules: first a symptom, and only then its cause."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gradwhy.config import Config
from gradwhy.diagnose import onsets, progress, ranking, setup, status, verdict
from gradwhy.diagnose.context import Context, guarded
from gradwhy.diagnose.ending import run_ending
from gradwhy.diagnose.rules import (
    backward,
    batches,
    curve,
    gradient,
    graph,
    handling,
    loads,
    loss,
    modes,
    optimizer,
    ranks,
    schedules,
    standstill,
    structure,
    terms,
    twins,
    update,
    used,
)
from gradwhy.evidence import Evidence
from gradwhy.findings import Finding, ParameterStatus, Report


class Rule(NamedTuple):
    """`function` is given the context, and then each field of the evidence that `needs` names."""

    function: Callable[..., Iterable[Finding]]
    needs: tuple[str, ...] = ()

    def apply(self, context: Context) -> Iterable[Finding]:
        """A topic that was not observed says nothing."""
        topics = [getattr(context.evidence, name) for name in self.needs]
        return () if None in topics else self.function(context, *topics)


# A parameter is claimed by the first rule that explains it, so a cause comes before the symptoms that it brings on.
RULES = (
    Rule(loss.ignored_targets, needs=("objectives",)),
    Rule(curve.rising, needs=("curves",)),
    Rule(gradient.non_finite),
    Rule(gradient.ends_on_bad_loss, needs=("bad_loss",)),
    Rule(graph.graphless_loss, needs=("graphless",)),
    Rule(optimizer.step_skipped),
    Rule(optimizer.stale_parameter),
    Rule(twins.mixed_up, needs=("forwards",)),
    Rule(used.unregistered),
    Rule(used.freeze_ineffective),
    Rule(used.masked_and_moving, needs=("maskings",)),
    Rule(loads.frozen_new_head, needs=("loads",)),
    Rule(used.frozen),
    Rule(optimizer.not_in_optimizer),
    Rule(backward.backward_missing),
    Rule(handling.cleared),
    Rule(optimizer.zero_learning_rate),
    Rule(optimizer.step_missing),
    Rule(update.overwritten),
    Rule(update.landed_on_copy),
    Rule(update.stale_casts, needs=("stale_casts",)),
    Rule(graph.blocked),
    Rule(terms.constant_terms, needs=("constant_terms",)),
    Rule(gradient.vanishing),
    Rule(update.too_small),
    Rule(gradient.zero),
    Rule(used.unused),
    Rule(terms.inert_terms, needs=("inert_terms",)),
    Rule(graph.aliased_snapshots, needs=("aliases",)),
    Rule(handling.overwritten),
    Rule(handling.partly_cleared),
    Rule(handling.accumulating),
    Rule(handling.clipping, needs=("clippings",)),
    Rule(optimizer.recreated),
    Rule(loss.input_mismatch, needs=("objectives",)),
    Rule(loss.unreachable_target, needs=("objectives",)),
    Rule(loss.broadcast, needs=("objectives",)),
    Rule(loss.same_targets, needs=("curves",)),
    Rule(structure.no_nonlinearity, needs=("structure",)),
    Rule(loads.weights_not_loaded, needs=("loads",)),
    Rule(modes.training_in_eval_mode, needs=("modes",)),
    Rule(modes.evaluating_in_train_mode, needs=("modes",)),
    Rule(schedules.schedule_misused, needs=("schedules",)),
    Rule(batches.repeated_data, needs=("batches",)),
    Rule(standstill.unexplained),
    Rule(curve.not_improving, needs=("curves",)),
)


def diagnose(processes: list[Evidence], config: Config, whole: bool = False) -> Report:
    """One report for all the processes of a run. `whole` says that no rank is meant to be missing from them."""
    processes = sorted(processes, key=lambda evidence: evidence.rank or 0)
    trained = [evidence for evidence in processes if evidence.time] or processes[:1]
    findings: list[Finding] = []
    statuses: list[ParameterStatus] = []
    failures: list[str] = []
    contexts = [Context(evidence) for evidence in trained]
    for context in contexts:
        failures += _apply_rules(context)
        for finding in context.findings:
            with guarded("the onset of a finding", failures):
                finding.onset = onsets.of(context, finding)
        findings += context.findings
        stops = {name: f.since for f in context.findings if f.stuck and f.since > 2 for name in f.parameters}
        for p in context.parameters:
            with guarded("the status of a parameter", failures):
                name, state = context.names[p.id], status.of(context, p)
                stop = stops.get(name, 0) if p.moved and state in ("stuck", "decay-only") else 0
                statuses.append(ParameterStatus(name, state, p.shape, p.id, p.estimated, p.changed, p.sharded, stop))
    present = {evidence.rank for evidence in trained if evidence.rank is not None}
    with guarded("the rule `replicas_diverged`", failures):
        findings += [replace(f, ranks=sorted(present), onset=f.since) for f in ranks.replicas_diverged(contexts)]
    merged = ranking.merge(findings, present)
    kept = ranking.without_ignored(merged, config)
    excused = {name for f in merged for name in f.parameters} - {name for f in kept for name in f.parameters}
    for entry in statuses:
        entry.excused = entry.name in excused
    report = Report(
        verdict="no-training-seen",
        steps=max((evidence.steps for evidence in trained), default=0),
        findings=ranking.ranked(kept),
        parameters=status.merge(verdict.without_latecomers(statuses, contexts)),
        backwards=max((evidence.backwards for evidence in trained), default=0),
        explanation=next((evidence.explanation for evidence in trained if evidence.explanation), None),
        out_of_memory=next((evidence.out_of_memory for evidence in processes if evidence.out_of_memory), []),
        ignored=[finding for finding in merged if not ranking.without_ignored([finding], config)],
        setup=setup.setup(trained),
        ranks=max((evidence.ranks for evidence in trained), default=0),
        optimizers=setup.optimizers(contexts[0].evidence) if contexts else [],
        run=run_ending(processes),
    )
    with guarded("the summary of the losses", failures):
        report.losses = progress.losses(trained)
        report.validations = progress.validations(trained)
    report.note_failures(failures)
    standstill.escalate(report, contexts)
    verdict.conclude(report, processes, contexts)
    report.notes += ranks.absences(processes) if whole else []
    return report


def _apply_rules(context: Context) -> list[str]:
    """Returns their failures. A rule sees only the findings of those before it."""
    failures: list[str] = []
    observed = context.evidence.failures
    for rule in RULES:
        found: list[Finding] = []
        with guarded(f"the rule `{rule.function.__name__}`", failures):
            for finding in rule.apply(context):
                found.append(finding)
        context.findings += found
        context.evidence.failures = observed + failures  # a later rule must not say that a symptom has no cause
    return failures
