"""Small phrases that messages of every kind are built from."""

import difflib
from collections.abc import Iterable, Sequence


def count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def first_few(items: Sequence[object], shown: int) -> str:
    more = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + more


def nearest(name: str, known: Iterable[str]) -> str:
    return "the nearest are " + ", ".join(difflib.get_close_matches(name, known, n=5, cutoff=0))


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
