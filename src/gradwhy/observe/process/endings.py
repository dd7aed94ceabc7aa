"""The exception that ended a process: its type and the user's line. Its message may hold a secret, and is not read."""

import contextlib

from msgspec.structs import replace

from gradwhy.evidence import Ending, Evidence, RunEnding, Site
from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.source import sites


def of(error: BaseException | None) -> RunEnding:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return RunEnding("finished")
    if isinstance(error, SystemExit) and error.__context__ is not None:
        error = error.__context__  # as in torch's `spawn`, which catches a worker's exception and exits
    return RunEnding("raised", exception=type(error).__name__, site=_raised_at(error))


def note(evidence: Evidence, ending: RunEnding) -> Ending:
    evidence.ended_by, evidence.ended_at = ending.exception, ending.site
    return ending.ending


def _raised_at(error: BaseException) -> Site | None:
    with contextlib.suppress(Exception):  # an error of ours must not take the place of the user's
        for at in reversed(list(tracebacks.entries(error))):
            if not tracebacks.is_ours(at) and sites.kind_of(at.tb_frame.f_code.co_filename) == sites.USER:
                # The line of a `raise` has the message in it.
                return replace(sites.resolve((at.tb_frame.f_code, at.tb_lasti)), source="", text="")
    return None
