"""What a report says of the run itself, over all its processes."""

from msgspec.structs import replace

from gradwhy.evidence import Evidence
from gradwhy.evidence.setup import Setup
from gradwhy.findings import OptimizerSummary

MAX_OPTIMIZERS = 16  # the latest, of a sweep's


def setup(processes: list[Evidence]) -> Setup | None:
    known = [each.setup for each in processes if each.setup]
    devices = list(dict.fromkeys(device for each in known for device in each.devices))
    return replace(known[0], began=min(each.began for each in known), devices=devices) if known else None


def optimizers(evidence: Evidence) -> list[OptimizerSummary]:
    return [
        OptimizerSummary(
            name=each.name,
            kind=each.kind,
            steps=each.steps,
            first_rates=[group.first_rate for group in each.groups],
            peak_rates=[group.peak_rate for group in each.groups],
            last_rates=[group.rate for group in each.groups],
            schedulers=[scheduler.kind for scheduler in evidence.schedulers if scheduler.optimizer == each.order],
        )
        for each in evidence.optimizers[-MAX_OPTIMIZERS:]
    ]
