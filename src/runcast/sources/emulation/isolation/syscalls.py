"""The Linux system calls that Python lacks."""

import ctypes
import os
import platform
import struct

NEW_MOUNTS, NEW_HOST_NAME, NEW_IPC = 0x0002_0000, 0x0400_0000, 0x0800_0000
NEW_USERS, NEW_PROCESSES, NEW_NETWORK = 0x1000_0000, 0x2000_0000, 0x4000_0000
READ_ONLY, BIND, RECURSIVE, PRIVATE = 0x1, 0x1000, 0x4000, 0x4_0000

_MOUNT_SETATTR, _WORKING_FOLDER, _AT_RECURSIVE = 442, -100, 0x8000
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41, "riscv64": 41, "ppc64le": 203, "s390x": 217}
_DETACH = 2


def call(name: str, *args: int | bytes | str | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result = int(function(*map(_in_c, args)))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def _in_c(value: int | bytes | str | None) -> ctypes.c_long | bytes | None:
    if isinstance(value, int):
        return ctypes.c_long(value)
    return os.fsencode(value) if isinstance(value, str) else value


def mount(source: str, target: str, kind: str | None = None, *, flags: int = 0, options: str | None = None) -> None:
    call("mount", source, target, kind, flags, options)


def bind_read_only(source: str, target: str) -> None:
    """Shows `source`, with all that is mounted below it, read-only at `target`."""
    mount(source, target, flags=BIND | RECURSIVE)
    attributes = struct.pack("=4Q", READ_ONLY, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, _WORKING_FOLDER, target, _AT_RECURSIVE, attributes, len(attributes))


def replace_root(folder: str) -> None:
    """Make this mount the root, and drop the old one, so that no path leads back to it."""
    if platform.machine() not in _PIVOT_ROOT:
        raise OSError(f"pivot_root is not known on {platform.machine()}")
    os.chdir(folder)
    call("syscall", _PIVOT_ROOT[platform.machine()], ".", ".")
    call("umount2", ".", _DETACH)
