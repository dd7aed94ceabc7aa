"""The only code that changes a torch run: what a trial of `gradwhy check` does differently."""

from gradwhy.evidence.trials import Change
from gradwhy.observe.collector import Collector
from gradwhy.observe.collectors.trial import TrialCollector
from gradwhy.observe.torch.observer import Observer
from gradwhy.observe.torch.trials import data, probe, rates

_DATA_CHANGES = {
    "scale": data.Standardised,
    "shuffle": data.Shuffled,
    "one-batch": data.OneBatch,
    "probe": probe.Prober,
}


def begin(observer: Observer, change: Change) -> None:
    trial = TrialCollector(observer, change)
    collectors: list[Collector] = [trial, rates.Rates(observer, trial)]
    if change.kind != "none":
        collectors.append(_DATA_CHANGES[change.kind](observer, trial))
    for collector in collectors:
        observer.collectors.append(collector)
        collector.install()
    observer.trace_set_up()
