"""Evidence from a file that the user names: its types are sound once it is decoded, but its values may be anything."""

import math
from typing import Any

import msgspec

from gradwhy.evidence import Evidence, Explanation

MAX_TEXT = 1000  # characters; fitting a line to the screen takes time in the square of its length
MAX_DEPTH = 32
MAX_RANKS = 1 << 20


def vetted(evidence: Evidence) -> Evidence:
    """With its long texts cut short. Raises ValueError for what no run records and no report could be made of."""
    evidence = msgspec.convert(_clipped(msgspec.to_builtins(evidence), 0), Evidence)
    if evidence.ranks > MAX_RANKS:
        raise ValueError(f"it claims {evidence.ranks:,} ranks")
    for parameter in evidence.parameters.values():
        shape = parameter.shape
        if len(shape) > 64 or min(shape, default=0) < 0 or math.prod(shape) >= 1 << 63:
            raise ValueError("a parameter has an impossible shape")
    if evidence.explanation is not None:
        _check_tables(evidence.explanation)
    return evidence


def _clipped(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("its records are nested too deeply")
    if isinstance(value, dict):
        return {key: _clipped(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_clipped(item, depth + 1) for item in value]
    return value[:MAX_TEXT] if isinstance(value, str) else value


def _check_tables(explanation: Explanation) -> None:
    for backward in explanation.backwards:
        widths = {len(term.modules) for term in backward.terms}
        if (len(widths) > 1 and max(widths) > 1) or not all(shared.uses for shared in backward.shared):
            raise ValueError("a table of its explanation has rows missing")
