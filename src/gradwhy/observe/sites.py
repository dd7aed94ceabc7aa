"""Which line of the user's code is running: cheap to capture, and resolved to text only when it becomes evidence."""

import itertools
import linecache
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from msgspec.structs import replace

from gradwhy.config import ignored_codes
from gradwhy.evidence import Site

USER, LIBRARY, FRAMEWORK, OURS = range(4)
STAND_IN = "<gradwhy>"  # the name of a frame of ours that poses as its caller
MAX_FRAMES = 8

Position = tuple[CodeType, int]  # the offset of an instruction

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_frameworks: list[str] = []
_user_packages: list[str] = []
_kinds: dict[str, int] = {}
_sites: dict[tuple[int, int], tuple[CodeType, Site]] = {}


def claim(package: str | None) -> None:
    """Count an installed package as the user's own, because it was run with `-m`."""
    if package:
        _user_packages.append(f"-packages{os.sep}{package}")


def add_framework(folder: str) -> None:
    _frameworks.append(folder + os.sep)
    _kinds.clear()


def kind_of(file: str) -> int:
    kind = _kinds.get(file)
    if kind is None:
        kind = _kinds[file] = _classify(file)
    return kind


def user_files() -> list[str]:
    """Those that have been seen to run."""
    return [file for file, kind in list(_kinds.items()) if kind == USER]


def _classify(file: str) -> int:
    if file.startswith(_OUR_FOLDER):
        return OURS
    if file.startswith((*_frameworks, "<frozen", "<eval_with_key")):
        return FRAMEWORK
    if f"{os.sep}site-packages{os.sep}" in file or f"{os.sep}dist-packages{os.sep}" in file:
        claimed = any(package + end in file for package in _user_packages for end in (os.sep, ".py"))
        return USER if claimed else LIBRARY
    return FRAMEWORK if file.startswith(_STANDARD_LIBRARY) or file == "<string>" else USER


def frames() -> Iterator[FrameType]:
    """The stack from the inside out, without our own frames."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if kind_of(frame.f_code.co_filename) != OURS and frame.f_code.co_name != STAND_IN:
            yield frame
        frame = frame.f_back


def in_method_of(owner: object) -> bool:
    caller = next(frames()).f_code.co_qualname
    return any(caller.startswith(f"{kind.__qualname__}.") for kind in type(owner).__mro__)


class Where:
    """The user's frames, innermost first, and the library line that the innermost one had reached."""

    __slots__ = ("found", "library", "stack")

    def __init__(self, stack: list[Position], library: Position | None = None, found: Site | None = None) -> None:
        self.found = found  # in the source, for what ran before watching began
        self.stack = stack
        self.library = library

    @property
    def key(self) -> tuple[int, int]:
        return (id(self.stack[0][0]), self.stack[0][1]) if self.stack else (0, id(self.found))

    @property
    def path(self) -> tuple[tuple[int, int], ...]:
        """Tells apart the callers of a helper that they share."""
        return tuple((id(code), offset) for code, offset in self.stack)

    def within(self, *functions: str) -> bool:
        return any(code.co_name in functions for code, _ in self.stack)

    def site(self) -> Site | None:
        if not self.stack:
            return resolve(self.library) if self.library else self.found
        site = resolve(self.stack[0])
        return replace(site, library=resolve(self.library)) if self.library else site


def here() -> Where:
    stack: list[Position] = []
    library = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:  # as `frames`, but this runs for every traced op
        code = frame.f_code
        kind = _kinds.get(code.co_filename)
        if kind is None:
            kind = kind_of(code.co_filename)
        if kind <= LIBRARY and code.co_name != STAND_IN:
            if kind == USER:
                stack.append((code, frame.f_lasti))
                if len(stack) == MAX_FRAMES:
                    break
            elif library is None and not stack:
                library = (code, frame.f_lasti)
        frame = frame.f_back
    return Where(stack, library)


def resolve(position: Position) -> Site:
    code, offset = position
    key = (id(code), offset)  # code objects from different files can be equal; the entry keeps this one alive
    if key not in _sites:
        line, end_line, column, end_column = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
        line = line or code.co_firstlineno
        _sites[key] = code, span(code.co_filename, code.co_qualname, line, end_line or line, column, end_column)
    return _sites[key][1]


def span(file: str, function: str, line: int, end_line: int, column: int | None, end_column: int | None) -> Site:
    """Python counts columns in UTF-8 bytes; a site counts characters, and is underlined on its first line only."""
    lines = [linecache.getline(file, number).rstrip("\r\n") for number in range(line, end_line + 1)]
    source = lines[0]
    start = len(source) - len(source.lstrip()) if column is None else _characters(source, column)
    end = len(lines[-1]) if end_column is None else _characters(lines[-1], end_column)
    if source[start:].startswith(("with ", "for ")):  # these span their whole body
        lines, end = lines[:1], len(source)
    cut = [*lines[:-1], lines[-1][:end]]
    text = " ".join(part.strip() for part in [cut[0][start:], *cut[1:]])
    return Site(
        file=cell_name(file) or file.encode(errors="replace").decode(),
        line=line,
        column=start,
        end_column=end if len(lines) == 1 else len(source.rstrip()),
        function=function.replace(".<locals>", ""),
        source=source,
        text=text[:200],
        ignores=tuple(code for part in lines for code in ignored_codes(part)),
    )


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython is not None and hasattr(ipython, "get_ipython") else None


def cell_name(file: str) -> str | None:
    """`Cell In[3]`, as in a notebook's tracebacks."""
    describe = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    name = describe(file) if describe else None
    return " ".join(name) if name else None


def _characters(line: str, byte_count: int) -> int:
    return len(line.encode()[:byte_count].decode(errors="ignore"))


def telling_positions(stacks: list[list[Position]]) -> list[Position | None]:
    """A block's own line is the same for all its calls, so take the frame at which a call parts from the rest."""
    chosen: list[Position | None] = [stack[-1] if stack else None for stack in stacks]
    waiting = [(list(range(len(stacks))), 0)]
    while waiting:
        members, depth = waiting.pop()
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for member in members:
            if depth < len(stacks[member]):
                code, offset = stacks[member][depth]
                groups[id(code), offset].append(member)
        for group in groups.values():
            for member in group if len(groups) > 1 else ():
                chosen[member] = stacks[member][depth]
            waiting.append((group, depth + 1))
    return chosen
