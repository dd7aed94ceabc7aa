"""A comparison of two runs, for a terminal and as JSON."""

import json as standard_json

from gradwhy.findings import Difference, Report, RunComparison
from gradwhy.present import json, paths, phrases
from gradwhy.present.text import paint, wrap
from gradwhy.text import words

CAUSES = 25  # a lighter difference describes the outcome, and does not explain it


def sides(found: RunComparison) -> list[tuple[str, Report]]:
    return list(zip(found.names, (found.good, found.bad), strict=True))


def place(difference: Difference) -> str:
    """When and where."""
    step, site = difference.step, difference.site
    when = "" if step is None else f"from step {step:,}" if step else "from the start"
    return ", ".join(filter(None, [when, f"at {paths.line(site)}" if site else ""]))


def headline(found: RunComparison) -> str:
    if not found.differences:
        return "no difference was found in what the two runs recorded"
    text = words.count(len(found.differences), "difference")
    if found.differences[0].weight >= CAUSES:
        return f"{text}, with the likeliest reason first"
    return f"{text}, and nothing that was recorded explains it: compare the code, the data and the seed"


def render(found: RunComparison, *, colour: bool = False) -> str:
    lines = []
    for name, report in sides(found):
        lines += wrap(f"{name}: {phrases.verdict(report)}; {phrases.outcome(report)}", "", "  ")
    lines.append("")
    for number, each in enumerate(found.differences, 1):
        head, where = f"{number:>2}. ", place(each)
        text = wrap(f"{each.topic}: {each.message}", head, " " * len(head))
        lines += [paint(line, "bold", colour=colour and number == 1) for line in text]
        lines += wrap(where, " " * len(head), " " * len(head), whole_words=True)
    lines += [""] * bool(found.differences) + wrap(f"gradwhy: {headline(found)}", "", "  ")
    lines += [line for note in found.not_compared for line in wrap(note, "  - ", "    ")]
    return "\n".join(lines) + "\n"


def as_json(found: RunComparison) -> str:
    fields = ("topic", "message", "step", "site")
    comparison = {
        "verdict": "runs-differ" if found.differences else "runs-alike",
        "differences": [{name: json.plain(getattr(each, name)) for name in fields} for each in found.differences],
        "parts_at": found.parts_at,
        "not_compared": found.not_compared,
        **{
            key: {"path": name, **json.document(report)}
            for key, (name, report) in zip(("old", "new"), sides(found), strict=True)
        },
    }
    return standard_json.dumps({"schema": json.SCHEMA, "comparison": comparison}, indent=2) + "\n"
