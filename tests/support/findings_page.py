"""Put the catalogue's pages together as docs/findings.md. `python3 tasks.py docs` runs this."""

import re

from paths import ROOT

from gradwhy.catalogue import CODES, LINKS, page, summary

PAGE = ROOT / "docs" / "findings.md"


def as_markdown():
    rows = [f"| {link} | [{code}](#{code}) | {summary(code)} |" for link, codes in LINKS.items() for code in codes]
    pages = [re.sub(r"^(#+ (?:[a-z-]+|Bad|Good))$", r"#\1", page(code), flags=re.MULTILINE) for code in CODES]
    introduction = (
        "# Findings\n\n"
        "A parameter learns when a chain holds: it is used, the graph joins it to the loss, backward runs, a gradient\n"
        "arrives, an optimizer steps, and the update stays. A finding names the first link that breaks.\n"
        "The codes from `loss` on are for weights that move while the model gets no better.\n"
        "Those under `experiment` are found by [`gradwhy check`](check.md) alone.\n"
        "`gradwhy rule CODE` prints the same text, which lives in `src/gradwhy/catalogue/`.\n"
    )
    return "\n".join([introduction, "| Link | Code | Meaning |", "|---|---|---|", *rows, "", *pages])


if __name__ == "__main__":
    PAGE.write_text(as_markdown(), encoding="utf-8")
