"""One cause, one finding, and the one to fix first on top."""

from msgspec.structs import replace

from gradwhy import catalogue
from gradwhy.config import Config, matches
from gradwhy.findings import LEVELS, Finding


def merge(findings: list[Finding]) -> list[Finding]:
    """Several processes, or several models built on the same lines, say the same thing once."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        site = finding.site
        known = merged.setdefault((finding.code, finding.level, site and (site.file, site.line)), finding)
        known.parameters = list(dict.fromkeys([*known.parameters, *finding.parameters]))
    return list(merged.values())


def without_ignored(findings: list[Finding], config: Config) -> list[Finding]:
    kept = []
    for finding in findings:
        silenced = {*config.ignore, *(finding.site.ignores if finding.site else ())}
        silenced |= {code for mark in finding.related for code in mark.site.ignores if code != "*"}
        names = [
            name for name in finding.parameters if not any(matches(name, glob) for glob in config.ignore_parameters)
        ]
        if not silenced & {finding.code, "*"} and (names or not finding.parameters):
            kept.append(replace(finding, parameters=names))
    return kept


def ranked(findings: list[Finding]) -> list[Finding]:
    def key(finding: Finding) -> tuple[int, ...]:
        stopped = len(finding.parameters) if finding.stuck else 0
        return LEVELS.index(finding.level), finding.code != "non-finite", -stopped, catalogue.CODES.index(finding.code)

    return sorted(findings, key=key)
