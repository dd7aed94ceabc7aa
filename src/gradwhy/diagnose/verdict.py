"""The run's verdict, and what the reader should know about how far it can be trusted."""

from gradwhy import words
from gradwhy.evidence import Evidence
from gradwhy.findings import Report

FAILED_FIRST = "the program failed before its first update"


def conclude(report: Report, processes: list[Evidence]) -> None:
    if any(finding.level != "note" for finding in report.findings):
        report.verdict = "problems"
        if any(evidence.ending == "stopped" for evidence in processes):
            report.notes.append("--steps ended the run; a warm-up or a later phase might have changed this")
    elif any(parameter.status == "learning" for parameter in report.parameters):
        report.verdict = "learning"
        named = {name for finding in report.findings for name in finding.parameters}
        waiting = [p.name for p in report.parameters if p.status == "stuck" and not (p.name in named or p.excused)]
        if waiting:
            report.notes.append(f"the run ended before {words.first_few(waiting, 2)} had a turn to learn")
    else:
        report.notes += _why_nothing(report, processes)
    report.notes += dict.fromkeys(note for evidence in processes for note in (*evidence.unsupported, *evidence.notes))
    failures = dict.fromkeys(failure for evidence in processes for failure in evidence.failures)
    report.complete = not failures
    report.notes += [f"observation is incomplete, because gradwhy itself failed: {failure}" for failure in failures]


def _why_nothing(report: Report, processes: list[Evidence]) -> list[str]:
    if report.ignored:
        return ["no parameter was seen to learn, and the findings that say why are ignored"]
    if any(evidence.failures or evidence.unsupported for evidence in processes):
        return []
    if not report.steps and any(evidence.ending == "raised" for evidence in processes):
        return [FAILED_FIRST]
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
        "or it starts another Python that lacks gradwhy, or passes it -I, -E or -S",
    ]
