"""The lines that let a report stand alone: which script, when, on what, with which rates, and how it ended."""

import itertools
from datetime import UTC, datetime

from gradwhy.findings import OptimizerSummary, Report
from gradwhy.present import phrases
from gradwhy.text import words

# Of the libraries that were imported, these are named. The JSON has them all.
NAMED = (
    "python",
    "torch",
    "mxnet",
    "numpy",
    "torchvision",
    "transformers",
    "peft",
    "accelerate",
    "lightning",
    "pytorch_lightning",
    "fastai",
    "deepspeed",
    "timm",
    "gradwhy",
)
_ENDINGS = {
    "finished": "the script ran to its end",
    "stopped": "gradwhy ended it",
    "replaced": "the process went on as another program",
    "running": "it is still running",
}


def lines(report: Report) -> list[tuple[str, str]]:
    found, setup = [], report.setup
    if setup is not None:
        versions = (f"{name} {setup.versions[name]}" for name in NAMED if name in setup.versions)
        devices = ", ".join(setup.devices) + (f", as {report.ranks:,} ranks" if report.ranks > 1 else "")
        found += [
            ("Script", setup.script and f"`{setup.script}`"),
            ("Began", datetime.fromtimestamp(setup.began, UTC).strftime("%Y-%m-%d %H:%M UTC")),
            ("Versions", ", ".join(versions)),
            ("Devices", devices),
        ]
    found += [("Optimizer", _optimizer(each)) for each in report.optimizers]
    ending = phrases.crash(report) or _ENDINGS[report.run.ending]
    found.append(("Ending", f"{ending}, after {words.count(report.steps, 'step')}"))
    return [(name, text) for name, text in found if text]


def _optimizer(each: OptimizerSummary) -> str:
    groups = zip(each.first_rates, each.peak_rates, each.last_rates, strict=True)
    rates = list(dict.fromkeys(_course(first, peak, last) for first, peak, last in groups if first is not None))
    text = f"`{each.name}` is {each.kind}" + (f", at a rate of {words.first_few(rates, 4)}" if rates else "")
    return text + (f", under {' and '.join(dict.fromkeys(each.schedulers))}" if each.schedulers else "")


def _course(*rates: float | None) -> str:
    """From the first over the highest to the last."""
    shown = [f"{rate:.3g}" for rate in rates if rate is not None]
    return " -> ".join(rate for rate, _ in itertools.groupby(shown))
