"""What each finding means: one Markdown page a code, for `gradwhy rule`, the docs and the tests alike."""

import difflib
from pathlib import Path

# In the order of the chain that must hold for a parameter to learn.
LINKS = {
    "used": ("unused-parameter", "unregistered-parameter", "frozen", "freeze-ineffective"),
    "graph": ("graph-cut", "grad-disabled", "non-differentiable", "inert-loss-term", "aliased-snapshot"),
    "backward": ("backward-missing",),
    "gradient": (
        "zero-gradient",
        "vanishing-gradient",
        "non-finite",
        "grad-cleared",
        "grad-accumulating",
        "clipping-ineffective",
        "grad-overwritten",
    ),
    "optimizer": (
        "not-in-optimizer",
        "stale-parameter",
        "step-missing",
        "step-skipped",
        "zero-learning-rate",
        "optimizer-recreated",
    ),
    "update": ("update-lost", "update-overwritten", "replicas-diverged"),
    # Weights can move while the model gets no better.
    "loss": (
        "loss-input-mismatch",
        "unreachable-target",
        "loss-broadcast",
        "no-targets",
        "loss-rising",
        "not-improving",
    ),
    "model": ("no-nonlinearity", "weights-not-loaded"),
    "mode": ("training-in-eval-mode", "evaluating-in-train-mode"),
    "schedule": ("schedule-misused",),
    "data": ("repeated-data",),
    # Only `gradwhy check` finds these.
    "experiment": (
        "input-ignored",
        "batch-mixing",
        "target-leak",
        "wrong-gradient",
        "input-scale",
        "labels-unrelated",
        "rate-too-high",
        "rate-too-low",
    ),
}
CODES = tuple(code for codes in LINKS.values() for code in codes)


def page(code: str) -> str:
    return Path(__file__).with_name(f"{code}.md").read_text(encoding="utf-8")


def summary(code: str) -> str:
    return page(code).split("\n\n")[1]


def as_text(code: str) -> str:
    """The page without its Markdown marks, with the examples indented."""
    lines, in_code = [], False
    for line in page(code).splitlines():
        if line.startswith("```"):
            in_code = not in_code
        elif in_code:
            lines.append(f"    {line}".rstrip())
        else:
            lines.append(f"{line[3:]}:" if line.startswith("## ") else line.removeprefix("# "))
    return "\n".join(lines)


def unknown_code(code: str) -> str:
    close = difflib.get_close_matches(code, CODES, n=1)
    return f"unknown code {code!r}; " + (f"did you mean {close[0]!r}?" if close else "`gradwhy rule` lists them")
