"""The run's verdict, and what the reader should know about how far it can be trusted."""

from gradwhy.diagnose import ranking
from gradwhy.diagnose.context import Context
from gradwhy.evidence import Evidence, Parameter
from gradwhy.findings import ParameterStatus, Report
from gradwhy.text import words


def without_latecomers(statuses: list[ParameterStatus], contexts: list[Context]) -> list[ParameterStatus]:
    """A worker that was ended before it had moved a parameter says nothing against one in which that learned."""
    pairs = [(context, p) for context in contexts for p in context.parameters]
    held_up = {
        context.names[p.id] for context, p in pairs if p.id in context.stopped or not (p.moved or context.too_early)
    }
    late = {entry.name for entry in statuses if entry.status == "learning"} - held_up
    return [entry for entry in statuses if not (entry.status == "stuck" and entry.name in late)]


def conclude(report: Report, processes: list[Evidence], contexts: list[Context]) -> None:
    unseen = [p.name for p in report.parameters if p.status == "not-observed"]
    if unseen and all(p.status in ("not-observed", "frozen", "derived") for p in report.parameters):
        for finding in report.findings:
            finding.level = "note"  # no symptom can have been seen
        report.findings = ranking.ranked(report.findings)
    if any(finding.level != "note" for finding in report.findings):
        report.verdict = "problems"
        if any(evidence.ending == "stopped" for evidence in processes):
            report.notes.append("--steps ended the run; a warm-up or a later phase might have changed this")
    elif report.is_judged and any(parameter.status == "learning" for parameter in report.parameters):
        report.verdict = "learning"
        report.notes += _why_some_stand(report, contexts)
        if unseen:
            report.notes.append(f"a wrapper hides {words.first_few(unseen, 2)}, or another rank holds the values")
    elif unseen:
        report.notes.append(f"{words.count(len(unseen), 'parameter')} not observed, so whether they learn is not known")
    elif report.is_judged:
        report.notes += _why_nothing(report, processes)
    if report.run.ending != "killed" and any(e.ending == "killed" and e.time and e.ranks < 2 for e in processes):
        report.notes.append("a worker did not finish, as when its Pool is closed, so its last steps may be missing")
    report.notes += dict.fromkeys(note for evidence in processes for note in (*evidence.unsupported, *evidence.notes))
    failures = dict.fromkeys(failure for evidence in processes for failure in evidence.failures)
    report.complete = report.is_judged and not failures
    report.notes += [f"observation is incomplete, because gradwhy itself failed: {failure}" for failure in failures]


def _why_some_stand(report: Report, contexts: list[Context]) -> list[str]:
    named = {name for finding in report.findings for name in finding.parameters}
    standing = [p.name for p in report.parameters if p.status == "stuck" and not (p.name in named or p.excused)]
    tried = {context.names[p.id] for context in contexts for p in context.parameters if _had_a_turn(context, p)}
    notes = []
    if waiting := [name for name in standing if name not in tried]:
        until = "yet" if report.run.ending == "running" else "before the run ended"
        notes.append(f"{words.first_few(waiting, 2)} had no turn to learn {until}")
    if unmoved := [name for name in standing if name in tried]:
        notes.append(f"no gradient was seen to move {words.first_few(unmoved, 2)}, and no fault was found to say why")
    return notes


def _had_a_turn(context: Context, p: Parameter) -> bool:
    """A backward reached it, and then came a step that could have moved it."""
    holders = context.holders(p)
    return p.reached > 0 and (any(holder.steps for holder in holders) if holders else context.evidence.steps > 0)


def _why_nothing(report: Report, processes: list[Evidence]) -> list[str]:
    if report.ignored:
        return ["no parameter was seen to learn, and the findings that say why are ignored"]
    if any(evidence.failures or evidence.unsupported for evidence in processes):
        return []
    if not report.steps and report.run.ending in ("raised", "killed"):
        failed = report.run.ending == "raised"
        return ["the program failed before its first update" if failed else "no update had been recorded by then"]
    if report.steps:
        return ["steps were taken, but no parameter has moved by its gradient yet; a warm-up may need more of them"]
    if report.backwards:
        return ["backward ran, but no weight was updated: the run may have ended before its first step"]
    if any(evidence.optimizers for evidence in processes):
        return ["an optimizer was built, but backward never ran: the loop may be empty, or the run ended before it"]
    return [
        "no backward pass was seen: the script may only evaluate, or end early",
        "or its training function is defined and never called",
        "or it trains without `backward`, `autograd.grad` or `torch.func.grad`",
        "or it starts a Python that lacks gradwhy, or one with -I, -E or -S, an environment made from scratch, "
        "or a PYTHONPATH that a shell sets",
    ]
