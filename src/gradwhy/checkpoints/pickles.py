"""Read a pickle as a description. Nothing that it names is imported, looked up or called.

`pickle.Unpickler` is no base for this even with `find_class` replaced: a file can make it allocate a huge memo, or
hash a tuple that is nested deeply enough to overflow the C stack.
"""

import functools
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, cast

from gradwhy.checkpoints.contents import MAX_HELD
from gradwhy.checkpoints.files import Refusal, Region

MAX_OPCODES = 4_000_000  # a tensor takes about 30

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = {op.name for op in pickletools.opcodes if op.name.endswith(("INT", "FLOAT", "STRING", "UNICODE", "BYTES"))}
_LITERALS |= {"BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINUNICODE8", "BINBYTES8", "BYTEARRAY8"}


@dataclass(eq=False, slots=True)
class Placeholder:
    """Stands for a class or function that the file names, or for the result of calling one."""

    name: str
    arguments: Any = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)  # what a dict or list subclass was filled with


@dataclass(eq=False, slots=True)
class Reference:
    """A persistent id: something that is stored outside the pickle."""

    id: Any
    region: Region | None = None  # where the file's reader found it


@dataclass(eq=False, slots=True)
class Key:
    """A key of a dict that is neither text nor a number. It is never hashed."""

    value: Any


class _Bounded:
    """A length in the file must not decide how much is allocated."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._left = MAX_HELD

    def read(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise Refusal(f"its pickle claims over {MAX_HELD >> 20} MiB, not counting tensors")
        return self._file.read(size)

    def readline(self) -> bytes:
        line = self._file.readline(1000)
        self._left -= len(line)
        return line


def load(file: IO[bytes], extra_opcodes: int = 0) -> tuple[Any, list[Reference]]:
    """The next pickle in the file, and its persistent ids."""
    machine = _Machine()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(cast(IO[bytes], _Bounded(file)))):
        if count > MAX_OPCODES + extra_opcodes:
            raise Refusal(f"its pickle has over {MAX_OPCODES:,} instructions")
        machine.step(opcode.name, argument)
    return machine.stack.pop(), machine.references


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.references: list[Reference] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._encoded = functools.cache(lambda text: text.encode("latin-1"))  # once, however often it is referred to

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in ("SETITEM", "SETITEMS"):
            flat = self._pop(2) if name == "SETITEM" else self._pop_marked()
            target = stack[-1].items if isinstance(stack[-1], Placeholder) else stack[-1]
            target.update(zip(map(_key, flat[::2]), flat[1::2], strict=True))
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            values = self._pop(1) if name == "APPEND" else self._pop_marked()
            if isinstance(stack[-1], list):
                stack[-1] += values
            else:
                stack[-1].items.update(enumerate(values, len(stack[-1].items)))
        elif name == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], Placeholder):
                stack[-1].state = state
        elif name == "POP":
            stack.pop()
        elif name == "POP_MARK":
            self._pop_marked()
        elif name not in ("PROTO", "FRAME", "STOP"):
            stack.append(self._make(name, argument))

    def _make(self, name: str, argument: Any) -> Any:
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _TUPLES:
            return tuple(self._pop(_TUPLES[name]))
        if name in ("TUPLE", "FROZENSET"):
            return tuple(self._pop_marked())
        if name in ("EMPTY_LIST", "EMPTY_SET", "EMPTY_DICT"):
            return {} if name == "EMPTY_DICT" else []  # a set would hash its members
        if name in ("GLOBAL", "STACK_GLOBAL"):
            return Placeholder(".".join(part[:200] for part in (argument.split(" ") if argument else self._pop(2))))
        if name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            function, arguments, *_ = self._pop(3 if name == "NEWOBJ_EX" else 2)
            if _name(function) == "_codecs.encode":  # protocol 2 has no instruction for bytes
                return self._encoded(arguments[0])
            return Placeholder(_name(function), arguments)
        if name == "BINPERSID":
            self.references.append(Reference(self.stack.pop()))
            return self.references[-1]
        raise Refusal(f"it is corrupt, or was pickled with a protocol below 2 (instruction {name})")

    def _pop(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        if start < 0 or count < 0:
            raise Refusal("it is corrupt (its pickle takes more from the stack than it put there)")
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())


def _name(function: Any) -> str:
    if isinstance(function, Reference):  # the legacy format saves a module's class together with its source
        function = function.id[1]
    return function.name if isinstance(function, Placeholder) else "object"


def _key(key: Any) -> Any:
    """Only what is cheap to hash stays a key."""
    if isinstance(key, str):
        return key
    return str(key) if isinstance(key, int | float) and abs(key) < 1 << 63 else Key(key)
