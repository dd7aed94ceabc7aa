"""Words that more than one renderer uses."""

from gradwhy.findings import Finding, Report


def duration(report: Report, finding: Finding) -> str:
    """For how long a finding's parameters were stuck, to follow their names."""
    steps = report.steps
    if not finding.stuck or steps < 2 or finding.since >= steps:
        return ""
    return f", from step {finding.since:,} of {steps:,}" if finding.since > 1 else f", for all {steps:,} steps"
