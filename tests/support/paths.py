"""Where the tests find the repository and its cases."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
PATCH = "patch.diff"  # in the folder of a case that `gradwhy fix` mends
OLD_RUN_FILES = ROOT / "tests" / "store"


def cases(*groups):
    """By default, those for `gradwhy run`."""
    groups = groups or ("gluon", "libraries", "ranks", "torch")
    return sorted(path.parent for group in groups for path in CASES.glob(f"{group}/*/case.toml"))
