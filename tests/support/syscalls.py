"""Take system calls away from a child process, as a container or an older kernel would."""

import ctypes
import errno
import os
import platform
import struct

UNSHARE = {"x86_64": 272, "aarch64": 97}[platform.machine()]
LANDLOCK = 444
CAP_SYS_ADMIN = 21


def without(*calls):
    """Returns a `preexec_fn`."""

    def install():
        load, jump_if, give = 0x20, 0x15, 0x06
        program = [(load, 0, 0, 0)]
        for call in calls:
            program += [(jump_if, 0, 1, call), (give, 0, 0, 0x50000 | errno.ENOSYS)]
        code = ctypes.create_string_buffer(
            b"".join(struct.pack("HBBI", *op) for op in [*program, (give, 0, 0, 0x7FFF0000)])
        )
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0  # no new privileges
        assert prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(program) + 1, ctypes.addressof(code))) == 0

    return install


def without_the_right_to_mount():
    """Root then needs a user namespace, as everyone else does."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(24, *map(ctypes.c_ulong, (CAP_SYS_ADMIN, 0, 0, 0))) == 0
