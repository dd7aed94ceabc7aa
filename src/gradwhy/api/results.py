"""The report as a program sees it: the fields of the JSON, as attributes or as keys."""

from typing import Any

import msgspec

from gradwhy import findings
from gradwhy.evidence import Ending
from gradwhy.evidence.losses import Kind
from gradwhy.findings import Level, Status, Trend, Verdict
from gradwhy.present import json, terminal


class _Fields(msgspec.Struct, frozen=True):
    def __getitem__(self, key: str) -> Any:
        if key not in self.__struct_fields__:
            raise KeyError(key)
        return getattr(self, key)


class Site(_Fields, frozen=True):
    file: str
    line: int
    column: int
    end_column: int
    function: str
    label: str = ""
    source: str | None = None
    cell: int | None = None


class Finding(_Fields, frozen=True):
    code: str
    level: Level
    message: str
    fix: str
    parameters: list[str]
    site: Site | None
    related: list[Site]
    onset: int | None
    ranks: list[int]
    notes: list[str]
    has_edit: bool


class Parameter(_Fields, frozen=True):
    name: str
    status: Status
    shape: tuple[int, ...]


class Optimizer(_Fields, frozen=True):
    name: str
    kind: str
    steps: int
    first_rates: list[float | None]
    peak_rates: list[float | None]
    last_rates: list[float | None]
    schedulers: list[str]


class Run(_Fields, frozen=True):
    ending: Ending
    exception: str | None
    signal: str | None
    site: Site | None
    script: str | None
    began: str | None
    versions: dict[str, str]
    devices: list[str]
    ranks: int
    optimizers: list[Optimizer]


class LossTerm(_Fields, frozen=True):
    kind: Kind
    site: Site | None
    score: float | None
    constant: float | None


class LossCurve(_Fields, frozen=True):
    site: Site | None
    trend: Trend
    start: float | None
    end: float | None
    constant: float | None
    steps: list[int]
    values: list[float | None]
    rates: list[float | None]
    terms: list[LossTerm]


class ValidationCurve(_Fields, frozen=True):
    kind: Kind
    site: Site | None
    steps: list[int]
    values: list[float | None]


class Loss(_Fields, frozen=True):
    """Its own figures are those of the first curve."""

    trend: Trend
    start: float | None
    end: float | None
    constant: float | None
    curves: list[LossCurve]
    validation: list[ValidationCurve]

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={self[name]!r}" for name in ("trend", "start", "end", "constant"))
        return f"Loss({figures}, curves=<{len(self.curves)}>, validation=<{len(self.validation)}>)"


class Report:
    def __init__(self, diagnosis: findings.Report) -> None:
        self._diagnosis = diagnosis
        document = json.document(diagnosis)
        self.verdict: Verdict = diagnosis.verdict
        self.steps = diagnosis.steps
        self.run = msgspec.convert(document["run"], Run)
        self.loss: Loss | None = msgspec.convert(document["loss"], Loss | None)
        self.findings = msgspec.convert(document["findings"], list[Finding])
        self.ignored = msgspec.convert(document["ignored"], list[Finding])
        self.parameters = msgspec.convert(document["parameters"], list[Parameter])
        self.complete = diagnosis.complete
        self.notes = diagnosis.notes

    def __repr__(self) -> str:
        return terminal.render(self._diagnosis).rstrip()

    def _repr_html_(self) -> str:
        from gradwhy.present import html

        return html.fragment(self._diagnosis)
