"""What each finding means: one Markdown page a code, for `gradwhy rule`, the docs and the tests alike."""

import difflib
import re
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


def as_markdown() -> str:
    """The docs' page of findings."""
    rows = [f"| {link} | [{code}](#{code}) | {summary(code)} |" for link, codes in LINKS.items() for code in codes]
    pages = [re.sub(r"^(#+ (?:[a-z-]+|Bad|Good))$", r"#\1", page(code), flags=re.MULTILINE) for code in CODES]
    introduction = (
        "# Findings\n\n"
        "A parameter learns when a chain holds: it is used, the graph joins it to the loss, backward runs, a gradient\n"
        "arrives, an optimizer steps, and the update stays. A finding names the first link that breaks.\n"
        "`gradwhy rule CODE` prints the same text, which lives in `src/gradwhy/catalogue/`.\n"
    )
    return "\n".join([introduction, "| Link | Code | Meaning |", "|---|---|---|", *rows, "", *pages])


def unknown_code(code: str) -> str:
    close = difflib.get_close_matches(code, CODES, n=1)
    return f"unknown code {code!r}; " + (f"did you mean {close[0]!r}?" if close else "`gradwhy rule` lists them")
