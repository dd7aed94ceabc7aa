"""The run's verdict, and what the reader should know about how far it can be trusted."""

from gradwhy.evidence import Evidence
from gradwhy.findings import Report


def conclude(report: Report, processes: list[Evidence]) -> None:
    if any(finding.level != "note" for finding in report.findings):
        report.verdict = "problems"
    elif any(parameter.status == "learning" for parameter in report.parameters):
        report.verdict = "learning"
    else:
        report.notes += _why_nothing(report, processes)
    failures = dict.fromkeys(failure for evidence in processes for failure in evidence.failures)
    report.complete = not failures
    report.notes += [f"observation is incomplete, because gradwhy itself failed: {failure}" for failure in failures]


def _why_nothing(report: Report, processes: list[Evidence]) -> list[str]:
    if report.ignored:
        return ["no parameter was seen to learn, and the findings that say why are ignored"]
    if any(evidence.failures for evidence in processes):
        return []
    if report.steps:
        return ["steps were taken, but no parameter has moved by its gradient yet; a warm-up may need more of them"]
    if report.backwards:
        return ["backward ran, but no weight was updated: the run may have ended before its first step"]
    if any(evidence.optimizers for evidence in processes):
        return ["an optimizer was built, but backward never ran: the loop may be empty, or the run ended before it"]
    return [
        "no backward pass and no optimizer was seen. The usual reasons:",
        "the script ended before training, or only evaluates",
        "the training function is defined and never called",
        "it trains without `backward`, `autograd.grad` or `torch.func.grad`",
        "it trains in a Python that has no gradwhy, or that is started with -I, -E or -S",
    ]
