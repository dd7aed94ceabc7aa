"""One cause, one finding, and the one to fix first on top."""

from msgspec.structs import replace

from gradwhy import catalogue
from gradwhy.config import Config, matches
from gradwhy.findings import LEVELS, Finding
from gradwhy.text import words


def merge(findings: list[Finding], present: set[int]) -> list[Finding]:
    """Several ranks, or several models built on the same lines, say the same thing once."""
    alike: dict[object, list[Finding]] = {}
    for finding in findings:
        site = finding.site
        alike.setdefault((finding.code, finding.level, site and (site.file, site.line)), []).append(finding)
    merged = []
    for group in alike.values():
        finding = max(group, key=lambda finding: len(finding.parameters))
        names = dict.fromkeys(name for member in [finding, *group] for name in member.parameters)
        holding = sorted({rank for member in group for rank in member.ranks})
        message = finding.message
        if finding.shards_only:  # each rank has counted those of which it holds a part
            message = message.replace(f" {len(finding.parameters)} of ", f" {len(names)} of ", 1)
        finding = replace(finding, message=message, parameters=list(names), ranks=holding)
        if 0 < len(holding) < len(present):
            if finding.shards_only and not finding.sure:
                continue  # some rows of a tensor may well stand still
            finding.notes = [f"only on {words.ranks(holding)} of {len(present)}", *finding.notes]
        merged.append(finding)
    return merged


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
        is_late = finding.since > 1  # so it may follow from what was wrong from the start
        level, link = LEVELS.index(finding.level), catalogue.CODES.index(finding.code)
        return level, finding.code != "non-finite", is_late, -stopped, link

    return sorted(findings, key=key)
