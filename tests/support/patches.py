"""Run this file to store anew, for each faulty case, the patch that `gradwhy fix` proves."""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from answers import answer
from fixing import fix_case
from paths import PATCH, cases


def proved_patch(case):
    """Empty unless it leaves no finding. A case with a late fault is run to its end."""
    is_for_check = case.parent.name == "experiments"
    result, diff = fix_case(case, steps=300 if is_for_check else 5000, checks=is_for_check)
    return "" if result.unmended else diff


def store(case):
    diff = proved_patch(case)
    (case / PATCH).write_text(diff) if diff else (case / PATCH).unlink(missing_ok=True)


if __name__ == "__main__":
    chosen = [Path(name).resolve() for name in sys.argv[1:]] or [*cases("torch"), *cases("experiments")]
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(store, [case for case in chosen if not answer(case).get("healthy")]))
