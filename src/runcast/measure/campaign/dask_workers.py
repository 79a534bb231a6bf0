"""Running tasks on a Dask cluster. Each still runs in a process of ours, so a crash or a hang spares Dask's worker."""

import threading
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from runcast.base import extras
from runcast.base.errors import RuncastError, describe
from runcast.measure.campaign.outcomes import Outcome, Task
from runcast.measure.campaign.worker import Worker, WorkerSpec

CONNECT_SECONDS = 5
WORKER_WAIT_SECONDS = 60

_idle: list[Worker] = []  # on a Dask worker, the processes that it keeps between tasks
_idle_lock = threading.Lock()
_gpu_lock = threading.Lock()


@contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yields a client of a cluster that has at least one worker."""
    extras.require("cluster", "--scheduler")
    from distributed import Client

    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise RuncastError(
            f'cannot reach a Dask scheduler at "{address}" ({describe(error)}). '
            "Start one with `dask scheduler --host 127.0.0.1`, and give its address, such as tcp://127.0.0.1:8786."
        ) from error
    try:
        _wait_for_workers(client, address)
        yield client
    finally:
        client.close()


def run_on_cluster(
    client: Any, spec: WorkerSpec, tasks: Iterator[Task], *, on_gpu: bool
) -> Generator[Outcome, None, None]:
    from distributed import KilledWorker, wait

    address = client.scheduler.address
    running: dict[Any, str] = {}
    try:
        while True:
            # A short queue keeps memory flat, and little is left to redo after an interruption.
            room = 2 * _wait_for_workers(client, address) - len(running)
            while room > 0 and (task := next(tasks, None)) is not None:
                running[client.submit(_run, spec, _Opaque(task), on_gpu, pure=False)] = task[0]
                room -= 1
            if not running:
                return
            with suppress(TimeoutError), client.as_current():
                wait(list(running), timeout=5, return_when="FIRST_COMPLETED")
            for future in [future for future in running if future.done()]:
                try:
                    outcome = future.result(timeout=WORKER_WAIT_SECONDS)
                except TimeoutError:  # the worker that held the result has died, and Dask is running the task again
                    continue
                except KilledWorker:
                    outcome = Outcome(running[future], failure="crashed", detail="each Dask worker that tried it died")
                del running[future]
                yield outcome
    except (OSError, CancelledError) as error:
        raise RuncastError(f"lost the Dask scheduler at {address}. Run the same command again to resume.") from error
    finally:
        if client.status == "running":
            with suppress(OSError):
                client.cancel(list(running))
                client.run(_close_idle, on_error="ignore")


def _wait_for_workers(client: Any, address: str) -> int:
    """Gives the number of tasks that the cluster runs at once."""
    if client.status != "running":
        raise OSError("the connection is closed")
    if threads := sum(client.nthreads().values()):
        return threads
    try:
        client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
    except TimeoutError:
        raise RuncastError(
            f"the Dask scheduler at {address} has no workers. Start some with `dask worker {address} --nthreads 1`, "
            "then run the same command again."
        ) from None
    return 1


class _Opaque:
    """Dask would search a tuple or a list for task keys, and rebuild it."""

    def __init__(self, task: Task) -> None:
        self.task = task


def _run(spec: WorkerSpec, wrapped: _Opaque, on_gpu: bool) -> Outcome:
    with _gpu_lock if on_gpu else nullcontext():
        with _idle_lock:
            worker = next((worker for worker in _idle if worker.spec == spec), None) or Worker(spec)
            if worker in _idle:
                _idle.remove(worker)
        try:
            return worker.run(wrapped.task)
        finally:
            with _idle_lock:
                _idle.append(worker)


def _close_idle() -> None:
    with _idle_lock:
        while _idle:
            _idle.pop().close()
