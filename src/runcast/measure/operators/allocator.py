"""Taking page faults out of operator timings, and measuring them apart.

Whether an operator's output is on fresh pages depends on what else the process holds, so a timing in isolation would
include the wrong faults. A prediction adds those of the whole model instead (see `prediction.calibrated.heap`).
"""

import ctypes
import mmap
import platform
import time

import psutil
import torch

from runcast.base.timing.sampling import time_once
from runcast.step.costs.calibrated.heap import MAPPED_BYTES

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_BLOCK_BYTES = MAPPED_BYTES + 2**20
_REFRESH_SECONDS = 2.0


class KeptMemory:
    """Makes this process keep the memory that it frees, for good."""

    def __init__(self) -> None:
        self._changed = False
        self._reading, self._read_at = 0.0, -_REFRESH_SECONDS
        if platform.libc_ver()[0] == "glibc":
            before = _faults_of_a_large_tensor()
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)
            # Under another allocator, such as jemalloc, the settings do nothing, and any faults stay in the timings.
            self._changed = _faults_of_a_large_tensor() < before / 2

    def fresh_byte_seconds(self) -> float:
        """What timings no longer include for each byte of fresh memory. It is measured again every few seconds."""
        if self._changed and time.monotonic() - self._read_at > _REFRESH_SECONDS:
            kept = min(time_once(_fill_kept) for _ in range(2))
            self._reading, self._read_at = max(0.0, time_once(_fill_fresh) - kept) / _BLOCK_BYTES, time.monotonic()
        return self._reading

    def faulted_bytes(self) -> int:
        """A running count. It rises while the heap still grows."""
        return _faulted_bytes() if self._changed else 0

    def reserve(self, size_bytes: int) -> None:
        """Let the heap grow now, rather than during a timing."""
        torch.ones(min(size_bytes, psutil.virtual_memory().available // 4) // 4)


def _fill_kept() -> None:
    torch.ones(_BLOCK_BYTES // 4)


def _fill_fresh() -> None:
    with mmap.mmap(-1, _BLOCK_BYTES, flags=mmap.MAP_PRIVATE) as block:
        torch.frombuffer(block, dtype=torch.float32).fill_(1)


def _faulted_bytes() -> int:
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE


def _faults_of_a_large_tensor() -> int:
    counts = []
    for _ in range(4):
        before = _faulted_bytes()
        _fill_kept()
        counts.append(_faulted_bytes() - before)
    return min(counts)
