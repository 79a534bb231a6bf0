"""Work on many items that is shared among forks of this process, where the command line has allowed that."""

import io
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Only a process that is runcast's own may be forked. A user's program may hold locks, sockets or a GPU.
allowed: ContextVar[bool] = ContextVar("forking_allowed", default=False)

_MOST_WORKERS = 8
_LEAST_ITEMS_EACH = 2  # each worker fills the same caches first

_work: Callable[[int], bytes]  # in a worker


@contextmanager
def results_of(
    function: Callable[[Item], Result], items: Sequence[Item], *, shared: Sequence[object] = ()
) -> Iterator[Iterator[Result]]:
    """Yields what `map` would. Results are pickled, but those that refer to a `shared` object get the very same."""
    if (workers := _workers_for(len(items))) < 2:
        yield map(function, items)
        return
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    def work(number: int) -> bytes:
        return _pickled(function(items[number]), shared)

    try:
        pool = ProcessPoolExecutor(workers, get_context("fork"), initializer=_start, initargs=(work,))
    except (OSError, NotImplementedError):  # some sandboxes have no semaphores
        yield map(function, items)
        return
    try:
        yield map(partial(_unpickled, shared=shared), pool.map(_run, range(len(items))))
    finally:
        pool.shutdown(cancel_futures=True)


def _workers_for(items: int) -> int:
    """macOS's libraries do not survive a fork, Windows has none, and another thread may hold a lock."""
    if not allowed.get() or sys.platform != "linux" or threading.active_count() > 1:
        return 1
    from runcast.base.timing.cores import usable_cores  # only here, since it imports psutil

    return min(len(usable_cores()), items // _LEAST_ITEMS_EACH, _MOST_WORKERS)


def _start(work: Callable[[int], bytes]) -> None:
    global _work
    _work = work
    allowed.set(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches every worker, and the parent alone answers it
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _run(number: int) -> bytes:
    return _work(number)


def _pickled(result: object, shared: Sequence[object]) -> bytes:
    places = {id(each): place for place, each in enumerate(shared)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return places.get(id(value))

    Pickler(file := io.BytesIO()).dump(result)
    return file.getvalue()


def _unpickled(content: bytes, shared: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return shared[place]

    return Unpickler(io.BytesIO(content)).load()
