"""The report as a program sees it: the fields of the JSON, as attributes or as keys."""

from typing import Any

import msgspec

from gradwhy import findings
from gradwhy.findings import Level, Status, Verdict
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


class Finding(_Fields, frozen=True):
    code: str
    level: Level
    message: str
    fix: str
    parameters: list[str]
    site: Site | None
    related: list[Site]
    ranks: list[int]
    notes: list[str]


class Parameter(_Fields, frozen=True):
    name: str
    status: Status
    shape: tuple[int, ...]


class Report:
    def __init__(self, diagnosis: findings.Report) -> None:
        self._diagnosis = diagnosis
        document = json.document(diagnosis)
        self.verdict: Verdict = diagnosis.verdict
        self.steps = diagnosis.steps
        self.findings = msgspec.convert(document["findings"], list[Finding])
        self.parameters = msgspec.convert(document["parameters"], list[Parameter])
        self.complete = diagnosis.complete
        self.notes = diagnosis.notes

    def __repr__(self) -> str:
        return terminal.render(self._diagnosis).rstrip()

    def _repr_html_(self) -> str:
        from gradwhy.present import html

        return html.fragment(self._diagnosis)
