"""`[tool.gradwhy]` in pyproject.toml, and `# gradwhy: ignore[code]` comments."""

import os
import re
import tokenize
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gradwhy import catalogue
from gradwhy.errors import InputError

CHOICES = {"fail-on": ("error", "warning", "never"), "stop-on": ("error", "never")}
_LISTS, _NUMBERS = ("ignore", "ignore-parameters"), ("time-limit", "jobs")
# Not `steps`, which would cut real training short for whoever forgot that it stands there.
_KEYS = (*_LISTS, *CHOICES, "json", "html", "markdown", "sarif", *_NUMBERS)
_COMMENT = re.compile(r"#.*?\bgradwhy:\s*ignore\b(?:\s*\[([^\]]*)\])?")


class Config(NamedTuple):
    ignore: tuple[str, ...] = ()
    ignore_parameters: tuple[str, ...] = ()


def matches(name: str, pattern: str) -> bool:
    """Whether a glob fits a whole name, or its end from a dot on. Brackets are literal, as in `blocks[0].*`."""
    first, *rest = (re.escape(part).replace(r"\?", ".") for part in pattern.split("*"))
    # A part between stars takes its first match for good, or the time would grow as a power of the number of stars.
    expression = first + "".join(f"(?>.*?{part})" for part in rest[:-1]) + (f".*{rest[-1]}" if rest else "")
    return re.fullmatch(rf"(.*\.)?{expression}", name, re.DOTALL) is not None


def globs(given: str | Iterable[str] | None, argument: str) -> tuple[str, ...]:
    if given is None:
        return ()
    found = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(glob, str) for glob in found):
        raise InputError(f"{argument} takes names or globs as text, such as 'fc.weight' or ['encoder.*']")
    return found


def ignored_codes(line: str) -> list[str]:
    comment = _COMMENT.search(line)
    if comment is None:
        return []
    return ["*"] if comment[1] is None else [code.strip() for code in comment[1].split(",") if code.strip()]


def check_comments(script: Path) -> None:
    """A misspelt code would silence nothing, and say so only at the end of the run."""
    try:
        with tokenize.open(script) as file:
            comments = [token for token in tokenize.generate_tokens(file.readline) if token.type == tokenize.COMMENT]
    except (OSError, SyntaxError, ValueError, tokenize.TokenError):
        return  # Python says it better
    for comment in comments:
        for code in ignored_codes(comment.string):
            if code != "*" and code not in catalogue.CODES:
                raise InputError(f"{script}:{comment.start[0]}: {catalogue.unknown_code(code)}")


def load(*starts: Path) -> Config:
    table = _nearest(*starts)
    return Config(tuple(table.get("ignore", [])), tuple(table.get("ignore-parameters", [])))


def defaults(*starts: Path) -> dict[str, Any]:
    """For the options of the commands."""
    return {key: value for key, value in _nearest(*starts).items() if key not in _LISTS}


def _nearest(*starts: Path) -> dict[str, Any]:
    """The first `[tool.gradwhy]` at or above any of these folders."""
    for start in (Path(os.path.abspath(each)) for each in starts):  # `absolute()` keeps a `..`, and what is before it
        for folder in (start, *start.parents):
            path = folder / "pyproject.toml"
            if path.is_file() and (table := _table(path)) is not None:
                return _checked(table, path)
    return {}


def _table(path: Path) -> object:
    try:
        text = path.read_bytes().decode("utf-8-sig", errors="replace")
    except OSError:
        return None
    if "gradwhy" not in text:
        return None  # if it is broken, that is someone else's problem
    import tomllib  # most runs need not wait for it

    try:
        tool = tomllib.loads(text).get("tool")
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    return tool.get("gradwhy") if isinstance(tool, dict) else None


def _checked(table: object, path: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{path}: tool.gradwhy must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            raise InputError(f"{path}: [tool.gradwhy] has no key {key!r}; its keys are {', '.join(_KEYS)}")
        if expected := _expected(key, value):
            raise InputError(f"{path}: {key} in [tool.gradwhy] must be {expected}")
    for code in table.get("ignore", []):
        if code not in catalogue.CODES:
            raise InputError(f"{path}: {catalogue.unknown_code(code)}")
    return table


def _expected(key: str, value: Any) -> str:
    """Empty if the value is right."""
    if key in _LISTS:
        return "" if isinstance(value, list) and all(isinstance(item, str) for item in value) else "a list of strings"
    if key in CHOICES:
        return "" if value in CHOICES[key] else " or ".join(f'"{choice}"' for choice in CHOICES[key])
    if key in _NUMBERS:
        return "" if type(value) is int and value > 0 else "a whole number above 0"
    return "" if isinstance(value, str) and value else "the name of a file"
