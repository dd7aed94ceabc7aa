"""Have the Linux kernel refuse every write outside some folders, for this process and all that it starts."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_DEVICES = ("/dev", "/proc")  # a GPU, a terminal and a thread's name are written to as files


def _call(number: int, *arguments: bytes | int | None) -> int:
    values = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    if (result := ctypes.CDLL(None, use_errno=True).syscall(*values)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def version() -> int:
    """0 if this system has no Landlock."""
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


def allow_writes_only_in(folders: Iterable[str]) -> None:
    known = version()
    writes = _WRITE_FILE | _REMOVE_AND_MAKE | _MOVE * (known >= 2) | _TRUNCATE * (known >= 3)
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", writes), 8, 0)
    rights = dict.fromkeys(_DEVICES, writes & (_WRITE_FILE | _TRUNCATE)) | dict.fromkeys(folders, writes)
    for folder in filter(os.path.isdir, rights):
        handle = os.open(folder, os.O_PATH)
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights[folder], handle), 0)
        os.close(handle)
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
