"""Keeping a stranger's config from reaching this machine's files or its network.

A config can name a backbone or a checkpoint, which its library would then look for on the disk or download.
"""

import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from runcast.base.errors import RuncastError
from runcast.base.files.home import home
from runcast.hardware.price_list import updated_path

MAX_MEMORY_BYTES = 6 * 2**30

_SYSTEM = ("/dev/null", "/dev/urandom", "/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu")
_active = False


@contextmanager
def confined() -> Iterator[None]:
    """For a process that does nothing else. Only its libraries and runcast's own data can be opened in the block."""
    global _active
    _set_up()
    _active = True
    try:
        yield
    finally:
        _active = False


@cache
def _set_up() -> None:
    os.chdir(scratch := tempfile.gettempdir())
    with suppress(AttributeError, ValueError):  # only Linux has such a limit, and it may be lower already
        psutil.Process().rlimit(psutil.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    libraries = (
        Path(os.__file__).parent,
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parents[1],
    )
    own = (home() / "cache", home() / "devices", updated_path(), os.environ.get("RUNCAST_PARAMETERS") or scratch)
    roots = [Path(str(root)).resolve() for root in (*libraries, *own, *_SYSTEM, scratch)]

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if not _active:
            return
        if event in ("socket.connect", "socket.getaddrinfo"):
            raise RuncastError("the config names something to download, which this server does not do.")
        if event == "open" and not isinstance(args[0], int):
            path = Path(os.fsdecode(args[0])).resolve()
            # Libraries import what they need as they go, from wherever it is installed.
            if path.suffix not in (".py", ".pyc") and not any(map(path.is_relative_to, roots)):
                raise PermissionError("this server opens no file that a config names")

    sys.addaudithook(audit)
