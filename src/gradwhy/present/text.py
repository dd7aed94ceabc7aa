"""Text for a terminal: measured in columns, wrapped, and unable to send escape codes."""

import re
import textwrap
import unicodedata

WIDTH = 80
_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36", "good": "1;32", "gutter": "1;34", "bold": "1"}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")  # and what reorders text
_CODE = re.compile(r"`[^`]{1,44}`")
_GLUE = "\0"  # stands for a space at which a line must not break


def paint(text: str, style: str, *, colour: bool) -> str:
    return f"\x1b[{_COLOURS[style]}m{text}\x1b[0m" if colour else text


def plain(text: str) -> str:
    """The user's text must not be able to send escape codes to the terminal."""
    return _CONTROL.sub("?", text.replace("\t", "    "))


def columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def wrap(text: str, first: str, rest: str, *, whole_words: bool = False) -> list[str]:
    text = _CODE.sub(lambda match: match[0].replace(" ", _GLUE), plain(text))
    width = WIDTH - min(max(columns(text) - len(text), 0), WIDTH // 2)
    wrapper = textwrap.TextWrapper(width, first, rest, break_on_hyphens=False, break_long_words=not whole_words)
    return [line.replace(_GLUE, " ") for line in wrapper.wrap(text)]


def fit(text: str, room: int) -> str:
    """Padded, or cut in the middle, to exactly this width."""
    text = plain(text)
    keep = room // 2
    while columns(text) > room and keep > 1:
        keep -= 1
        text = f"{text[:keep]}...{text[-keep:]}"
    return text + " " * (room - columns(text))
