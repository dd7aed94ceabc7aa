"""A comparison of two checkpoints as JSON. docs/diff.md describes the fields; they are a promise to other programs."""

import dataclasses
import json
import math
from collections import Counter
from typing import Any, get_args

from gradwhy.checkpoints.compare import Comparison, Row, Status

SCHEMA = 1


def render(comparison: Comparison) -> str:
    counts = Counter(row.status for row in comparison.rows)
    summary = {
        "verdict": comparison.verdict,
        "old": dataclasses.asdict(comparison.old),
        "new": dataclasses.asdict(comparison.new),
        "counts": {status: counts[status] for status in get_args(Status)},
        "notes": comparison.notes,
        "tensors": [_tensor_json(row) for row in comparison.rows],
        "training_state": [_tensor_json(row) | {"kind": "state"} for row in comparison.state_rows],
    }
    return json.dumps({"schema": SCHEMA, "comparison": summary}, indent=2, allow_nan=False) + "\n"


def _tensor_json(row: Row) -> dict[str, Any]:
    numbers = None
    if (change := row.change) is not None:
        sizes = {"max_abs": change.largest, "l2": change.norm, "relative": change.relative}
        numbers = {key: size if math.isfinite(size) else None for key, size in sizes.items()}
        numbers |= {"elements": change.changed, "share": change.share}
    return {
        "name": row.name,
        "kind": "statistic" if row.statistic else "weight",
        "status": row.status,
        "dtype_changed": row.retyped,
        "old": dataclasses.asdict(row.old) if row.old else None,
        "new": dataclasses.asdict(row.new) if row.new else None,
        "change": numbers,
        "reason": row.reason,
    }
