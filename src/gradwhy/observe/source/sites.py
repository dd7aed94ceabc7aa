"""Which line of the user's code is running: cheap to capture, and resolved to text only when it becomes evidence."""

import contextlib
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from msgspec.structs import replace

from gradwhy.config import ignored_codes
from gradwhy.evidence import Site
from gradwhy.observe.source import editable, sources

USER, LIBRARY, FRAMEWORK, OURS = range(4)
STAND_IN = "<gradwhy>"  # the name of a frame of ours that poses as its caller
MAX_FRAMES = 8
MAX_STACKS = 4096

Position = tuple[CodeType, int]  # the offset of an instruction
Columns = tuple[int | None, int | None]  # of the first line and of the last, in bytes

_OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
# Not where `sysconfig` says: under Homebrew that is a link, and modules are loaded by the real path.
_STANDARD_LIBRARY = os.path.join(os.path.realpath(os.path.dirname(contextlib.__file__)), "")
_frameworks: list[str] = []
_user_packages: list[str] = []
_kinds: dict[str, int] = {}
_sites: dict[tuple[int, int], tuple[CodeType, Site]] = {}
_stacks: dict[tuple[int, ...], "CallStack"] = {}
known_kind = _kinds.get


def claim(package: str | None) -> None:
    """Count an installed package as the user's own, because it was run with `-m`."""
    if package:
        _user_packages.append(package)


def add_framework(folder: str) -> None:
    _frameworks.append(folder + os.sep)
    _kinds.clear()
    _stacks.clear()
    list(frames())  # reads the script now, before it can be edited


def is_ours(file: str) -> bool:
    return file.startswith(_OUR_FOLDER)


def kind_of(file: str) -> int:
    """A new file is looked into, which may fail. So outside the guard there are only `is_ours` and `known_kind`."""
    kind = _kinds.get(file)
    if kind is None:
        kind = _kinds[file] = _classify(file)
        if kind == USER:
            sources.versions(file)
    return kind


def user_files() -> list[str]:
    """Those that have been seen to run."""
    return [file for file, kind in list(_kinds.items()) if kind == USER]


def _classify(file: str) -> int:
    if is_ours(file):
        return OURS
    if file.startswith((*_frameworks, "<frozen", "<eval_with_key")) or file == "<string>":
        return FRAMEWORK
    if f"{os.sep}site-packages{os.sep}" in file or f"{os.sep}dist-packages{os.sep}" in file:
        ends = (f"-packages{os.sep}{package}{end}" for package in _user_packages for end in (os.sep, ".py"))
        return USER if any(end in file for end in ends) else LIBRARY
    with contextlib.suppress(OSError, ValueError):  # it need not be a path, and the working folder may be gone
        if os.path.join(os.path.realpath(os.path.dirname(file)), "").startswith(_STANDARD_LIBRARY):
            return FRAMEWORK
        if editable.is_library(file, tuple(_user_packages)):
            return LIBRARY
    return USER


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


@dataclass(eq=False, slots=True)
class CallStack:
    """The user's frames, innermost first, and the library line that the innermost one had reached."""

    stack: list[Position]
    library: Position | None = None
    found: Site | None = None  # in the source, for what ran before watching began
    _path: tuple[tuple[int, int], ...] = ()
    _site: Site | None = None

    @property
    def key(self) -> tuple[int, int]:
        return (id(self.stack[0][0]), self.stack[0][1]) if self.stack else (0, id(self.found))

    @property
    def path(self) -> tuple[tuple[int, int], ...]:
        """Tells apart the callers of a helper that they share."""
        if not self._path:
            self._path = tuple((id(code), offset) for code, offset in self.stack)
        return self._path

    def seen_from(self, other: "CallStack") -> Position | None:
        """The innermost of its frames whose function the other is in too."""
        functions = {id(code) for code, _ in other.stack}
        return next((at for at in self.stack if id(at[0]) in functions), None)

    def within(self, *functions: str) -> bool:
        return any(code.co_name in functions for code, _ in self.stack)

    def outside(self, instance: object, *methods: str) -> "CallStack":
        """The line that called one of these methods of an object, not a `super()` call inside its class."""
        if not self.stack or self.stack[0][0].co_name not in methods:
            return self
        own = {f"{kind.__qualname__}.{name}" for kind in type(instance).__mro__ for name in methods}
        stack = list(itertools.dropwhile(lambda position: position[0].co_qualname in own, self.stack))
        return self if len(stack) in (0, len(self.stack)) else CallStack(stack)

    def site(self) -> Site | None:
        if not self.stack:
            return resolve(self.library) if self.library else self.found
        if self._site is None:
            site = resolve(self.stack[0])
            self._site = replace(site, library=resolve(self.library)) if self.library else site
        return self._site


def here(start: FrameType | None = None) -> CallStack:
    """The same object for the same frames: a trace would otherwise keep Python's garbage collector busy."""
    found: list[FrameType] = []
    numbers: list[int] = []
    users = 0
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:  # as `frames`, but this runs for every traced op
        code = frame.f_code
        if (kind := _kinds.get(code.co_filename)) is None:
            kind = kind_of(code.co_filename)
        if kind <= LIBRARY and code.co_name != STAND_IN and (kind == USER or not found):
            found.append(frame)
            numbers += id(code), frame.f_lasti
            if (users := users + (kind == USER)) == MAX_FRAMES:
                break
        frame = frame.f_back
    if (known := _stacks.get(key := tuple(numbers))) is None:
        if len(_stacks) >= MAX_STACKS:
            _stacks.clear()
        stack = [(frame.f_code, frame.f_lasti) for frame in found]
        library = stack.pop(0) if len(stack) > users else None
        known = _stacks[key] = CallStack(stack, library)
    return known


def resolve(position: Position) -> Site:
    code, offset = position
    key = (id(code), offset)  # code objects from different files can be equal; the entry keeps this one alive
    if key not in _sites:
        line, end_line, column, end_column = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
        line = line or code.co_firstlineno
        end_line, file = end_line or line, code.co_filename
        source, shift = sources.of_code(code, line, end_line, is_library=kind_of(file) != USER)
        site = span(source, file, code.co_qualname, (line + shift, end_line + shift), (column, end_column))
        _sites[key] = code, replace(site, line=line)
    return _sites[key][1]


def span(whole: sources.Source, file: str, function: str, rows: tuple[int, int], columns: Columns) -> Site:
    """A site is underlined on its first line only."""
    (line, end_line), (column, end_column) = rows, columns
    lines = whole.quote(line, end_line)
    source = lines[0]
    start = len(source) - len(source.lstrip()) if column is None else whole.characters(line, column)
    end = len(lines[-1]) if end_column is None else whole.characters(end_line, end_column)
    if source[start:].startswith(("with ", "for ")):  # these span their whole body
        lines, end = lines[:1], len(source)
    cut = [*lines[:-1], lines[-1][:end]]
    text = " ".join(part.strip() for part in [cut[0][start:], *cut[1:]])
    cell = cell_name(file)
    return Site(
        file=cell or file.encode(errors="replace").decode(),
        line=line,
        column=start,
        end_column=end if len(lines) == 1 else len(source.rstrip()),
        function=function.replace(".<locals>", ""),
        source=source,
        text=text[:200],
        ignores=tuple(code for part in lines for code in ignored_codes(part)),
        in_cell=cell is not None,
    )


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython is not None and hasattr(ipython, "get_ipython") else None


def cell_name(file: str) -> str | None:
    """`Cell In[3]`, as in a notebook's tracebacks."""
    describe = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    name = describe(file) if describe else None
    return " ".join(name) if name else None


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
