"""How a run ended, from how its processes did."""

from gradwhy.evidence import Ending, Evidence, RunEnding

_MOST_TELLING_FIRST: tuple[Ending, ...] = ("raised", "killed", "running", "stopped", "replaced", "finished")


def run_ending(processes: list[Evidence]) -> RunEnding:
    endings = [evidence.run or _own(evidence) for evidence in processes]
    return min(endings, key=lambda e: (_MOST_TELLING_FIRST.index(e.ending), not e.site), default=RunEnding())


def _own(evidence: Evidence) -> RunEnding:
    if evidence.ending == "raised":
        return RunEnding("raised", exception=evidence.ended_by, site=evidence.ended_at)
    return RunEnding(evidence.ending, signal=evidence.ended_by)
