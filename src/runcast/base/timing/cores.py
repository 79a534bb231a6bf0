"""Which cores a measurement runs on, and with how many threads."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from runcast.base.errors import RuncastError

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def usable_cores() -> list[int]:
    """The logical CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_cores() -> list[int]:
    """One usable logical CPU of each core, since two timings on sibling threads slow each other."""
    usable = usable_cores()
    first_of_core: dict[str, int] = {}
    try:
        for cpu in usable:
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
            first_of_core.setdefault(siblings, cpu)
    except OSError:
        return usable[: psutil.cpu_count(logical=False) or len(usable)]
    return list(first_of_core.values())


def check_threads(threads: int | None) -> int:
    """Checks a number of threads against this machine. None means one thread per physical core, as in torch."""
    if threads is None:
        return len(physical_cores())
    if not 1 <= threads <= len(usable_cores()):
        raise RuncastError(f"cannot time on {threads} threads: choose from 1 to {len(usable_cores())}, the CPUs here.")
    return threads


def thread_environment(threads: int) -> dict[str, str]:
    """Variables that size the thread pools of a process that has yet to start."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def pin(cores: Iterable[int]) -> None:
    """Keep all of this process's threads on these logical CPUs. Only Linux can; elsewhere nothing changes."""
    if hasattr(os, "sched_setaffinity"):
        chosen = set(cores)
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):  # the thread has just ended
                os.sched_setaffinity(thread.id, chosen)


@contextmanager
def pinned(cores: Iterable[int]) -> Iterator[None]:
    before = usable_cores()
    pin(cores)
    try:
        yield
    finally:
        pin(before)
