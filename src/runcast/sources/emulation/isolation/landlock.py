"""Having Linux refuse the writes of native code and of other programs, where it allows no overlay."""

import os
import struct
import sys
from collections.abc import Iterable

from runcast.sources.emulation.isolation.syscalls import call

# Landlock's system calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14


def forbid_writes(*, outside: Iterable[str]) -> bool:
    """Forbids this thread, and all that it starts, to write elsewhere. Returns whether the kernel can do that."""
    if sys.platform != "linux":
        return False
    try:
        version = call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return False
    if version < 2:  # the first refuses every rename between folders
        return False
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER
    if version >= 3:
        rights |= _TRUNCATE
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in filter(os.path.isdir, outside):
        descriptor = os.open(folder, os.O_PATH)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return True
