"""A notebook's code as one file, so that an edit can see all its cells, and change the source of just one."""

import json
import re
from collections.abc import Iterator
from typing import Self

from gradwhy.editing.files import File
from gradwhy.evidence import Site
from gradwhy.text import cells

_BETWEEN = "\n\f\n"  # to Python, a blank line
_MAGIC = re.compile(r"(?m)^([ \t]*)((?:[\w, ]+= *)?[%!][A-Za-z%].*|[\w.]+\?\??)$")
_SPACE = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()

Span = tuple[int, int]


def _members(text: str, start: int) -> Iterator[tuple[object, Span]]:
    """Where each value of the JSON object or array at that offset is, with its key or its index."""
    is_object, index = text[start] == "{", 0
    while text[start := _after_space(text, start + (not index))] not in "]}":
        key: object = index
        if is_object:
            key, end = _DECODER.raw_decode(text, start)
            start = _after_space(text, end)
        end = _DECODER.raw_decode(text, start)[1]
        yield key, (start, end)
        start, index = end, index + 1


def _after_space(text: str, start: int) -> int:
    return found.end() if (found := _SPACE.match(text, start)) else start


class Notebook(File):
    """`data` is the code of its cells, and `stored` the file that has that code in it."""

    def __init__(self, path: str, stored: bytes, data: bytes | None = None) -> None:
        self._json = stored.decode()
        found = dict(_members(self._json, self._json.index("{")))
        members = [dict(_members(self._json, start)) for _, (start, _) in _members(self._json, found["cells"][0])]
        code = (each for each in enumerate(members, 1) if self._value(each[1]["cell_type"]) == "code")
        self._places = {number: member["source"] for number, member in code}
        self._old = ["".join(self._value(place)) for place in self._places.values()]
        super().__init__(path, _BETWEEN.join(self._old).encode() if data is None else data)
        self._sources = dict(zip(self._places, self.text.split(_BETWEEN), strict=True))

    def _value(self, place: Span) -> list[str] | str:
        value: list[str] | str = json.loads(self._json[slice(*place)])
        return value

    def _as_python(self) -> str:
        """IPython's own lines become statements that do nothing, and keep their places."""
        sources = self.text.split(_BETWEEN)
        is_other = (re.match(r"\s*%%(?!time|capture|gradwhy)", source) for source in sources)
        sources = [
            re.sub(r"[^\n]", " ", source) if other else source for source, other in zip(sources, is_other, strict=True)
        ]
        return _MAGIC.sub(lambda match: f"{match[1]}0", _BETWEEN.join(sources))

    def _with(self, data: bytes) -> Self:
        return type(self)(self.path, self._json.encode(), data)

    @property
    def stored(self) -> bytes:
        text = self._json
        for (number, place), old in reversed(list(zip(self._places.items(), self._old, strict=True))):
            if (new := self._sources[number]) != old:
                text = text[: place[0]] + self._written(new, self._json[slice(*place)]) + text[place[1] :]
        return text.encode()

    def _written(self, source: str, like: str) -> str:
        """Laid out as the old value is. A line that stays is written as it was."""
        if like.startswith('"'):
            return json.dumps(source, ensure_ascii=like.isascii())
        places = [place for _, place in _members(like, 0)]
        known = {json.loads(like[slice(*place)]): like[slice(*place)] for place in places}
        lines = [
            known.get(line) or json.dumps(line, ensure_ascii=like.isascii()) for line in re.findall(r".*\n|.+", source)
        ]
        opening, closing = like[: places[0][0]], like[places[-1][1] :]
        return opening + (like[places[0][1] : places[1][0]] if places[1:] else f",{opening[1:]}").join(lines) + closing

    def _first_lines(self) -> Iterator[tuple[int, int]]:
        """Of each cell by its number, in the code of them all."""
        line = 1
        for number, source in self._sources.items():
            yield number, line
            line += (source + _BETWEEN).count("\n")

    def line_of(self, site: Site) -> int:
        first = dict(self._first_lines()).get(cells.split(site.file)[1] or 0)
        return 0 if first is None else first + site.line - 1

    def line_name(self, line: int) -> str:
        number, first = [(number, first) for number, first in self._first_lines() if first <= line][-1]
        return f"line {line - first + 1} of cell {number}"
