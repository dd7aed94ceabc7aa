"""Small phrases that messages of every kind are built from."""

import difflib
from collections.abc import Iterable, Sequence


def count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def figure(value: float) -> str:
    """As a loss is read: 2.30, 0.412, 1,250 or 3.1e-05."""
    if value in (0, 1, -1):
        return f"{value + 0:g}"
    if 999.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:#.3g}".removesuffix(".") if 1e-3 <= abs(value) < 1000 else f"{value:.1e}"


def first_few(items: Sequence[object], shown: int) -> str:
    more = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + more


def nearest(name: str, known: Iterable[str]) -> str:
    return "the nearest are " + ", ".join(difflib.get_close_matches(name, known, n=5, cutoff=0))


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def ranks(numbers: list[int]) -> str:
    return f"rank{'s' if len(numbers) > 1 else ''} {first_few(sorted(numbers), 8)}"
