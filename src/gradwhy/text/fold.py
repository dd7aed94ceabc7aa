"""Fold parameter names by module, so that a thousand fit on a few lines."""

import re
from collections import Counter
from itertools import groupby

MAX_ENTRIES = 6
MAX_LENGTH = 60
_INDEX = re.compile(r"(?<=[.\[])(\d+)(?=[.\]])")


def fold(names: list[str], everyone: list[str]) -> str:
    """`net.encoder.* (4)` stands for a module all of whose parameters are among `names`."""
    chosen = set(names)
    partial = {prefix for name in everyone if name not in chosen for prefix in _prefixes(name)}
    modules = {name: next((f"{part}*" for part in _prefixes(name) if part not in partial), name) for name in names}
    sizes = Counter(modules.values())
    entries = Counter(module if sizes[module] > 1 else name for name, module in modules.items())
    if len(entries) > MAX_ENTRIES:  # the same part of many numbered blocks
        alike: dict[tuple[str, ...], dict[str, int]] = {}
        for entry, count in entries.items():
            before, *rest = _INDEX.split(entry, maxsplit=1)
            alike.setdefault((before, *rest[1:]), {})[rest[0] if rest else ""] = count
        entries = Counter({ranges(list(counts)).join(parts): sum(counts.values()) for parts, counts in alike.items()})
    listed = list(entries.items())
    shown = [_short(entry) + (f" ({count:,})" if count > 1 else "") for entry, count in listed[:MAX_ENTRIES]]
    others = sum(count for _, count in listed[MAX_ENTRIES:])
    return ", ".join(shown) + (f" and {others:,} more" if others else "")


def _short(name: str) -> str:
    """Wrappers make names long at the front, and the end says more."""
    root, *parts = name.split(".")
    while len(name) > MAX_LENGTH and len(parts) > 2:
        del parts[0]
        name = f"{root}...{'.'.join(parts)}"
    return name


def ranges(indices: list[str]) -> str:
    """`{0-3,7}`"""
    if len(indices) == 1:
        return indices[0]
    numbers = sorted(map(int, indices))
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join(parts if len(parts) <= 5 else [*parts[:3], "...", parts[-1]]) + "}"


def _prefixes(name: str) -> list[str]:
    return [name[: index + 1] for index, character in enumerate(name) if character == "."]
