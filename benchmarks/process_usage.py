"""What a whole process uses, from its start to its end."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from tempfile import TemporaryFile
from typing import NamedTuple


class Usage(NamedTuple):
    cpu_seconds: float
    peak_bytes: int  # resident
    wall_seconds: float


def usage_of(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Usage:
    """If the command fails, the benchmark ends with its errors."""
    words = list(map(str, command))
    with TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(words)} failed.\n{errors.read()}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(usage.ru_utime + usage.ru_stime, peak_bytes, wall_seconds)
