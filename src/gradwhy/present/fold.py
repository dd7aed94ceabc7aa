"""Fold parameter names by module, so that a thousand fit on a few lines."""

import re
from collections import Counter

MAX_ENTRIES = 6
_INDEX = re.compile(r"(?<=[.\[])\d+(?=[.\]])")


def fold(names: list[str], everyone: list[str]) -> str:
    """`net.encoder.* (4)` stands for a module all of whose parameters are among `names`."""
    chosen = set(names)
    partial = {prefix for name in everyone if name not in chosen for prefix in _prefixes(name)}
    entries = Counter(next((f"{prefix}*" for prefix in _prefixes(n) if prefix not in partial), n) for n in names)
    lone = {entry for entry, count in entries.items() if count == 1 and entry.endswith("*")}
    entries = Counter(
        {next(n for n in names if n.startswith(e[:-1])) if e in lone else e: count for e, count in entries.items()}
    )
    if len(entries) > MAX_ENTRIES:  # the same part of many numbered blocks
        alike: Counter[str] = Counter()
        for entry, count in entries.items():
            alike[_INDEX.sub("#", entry)] += count
        entries = alike
    shown = [entry if count == 1 else f"{entry} ({count})" for entry, count in list(entries.items())[:MAX_ENTRIES]]
    rest = sum(list(entries.values())[MAX_ENTRIES:])
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def _prefixes(name: str) -> list[str]:
    return [name[: index + 1] for index, character in enumerate(name) if character == "."]
