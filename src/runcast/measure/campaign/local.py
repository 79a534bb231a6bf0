"""Running tasks on this machine's cores or GPUs."""

import os
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace

from runcast.base.errors import RuncastError
from runcast.base.timing.cores import physical_cores, usable_cores
from runcast.measure.campaign.outcomes import Outcome, Task
from runcast.measure.campaign.worker import Worker, WorkerSpec


def share_out(spec: WorkerSpec, *, workers: int | None, threads: int, gpus: int) -> list[WorkerSpec]:
    """Each worker gets cores of its own, or a GPU of its own."""
    if workers is not None and workers < 1:
        raise RuncastError(f"the number of workers must be at least 1, not {workers}.")
    if gpus:
        if workers is not None and workers > gpus:
            raise RuncastError(f"{workers} workers would share {gpus} GPUs and slow each other. Use at most {gpus}.")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        names = (visible.split(",") if visible else [str(index) for index in range(gpus)])[: workers or gpus]
        return [replace(spec, environment={**spec.environment, "CUDA_VISIBLE_DEVICES": name}) for name in names]
    cores = physical_cores()
    count = workers or max(1, len(cores) // threads)
    cores += [cpu for cpu in usable_cores() if cpu not in cores]
    if count * threads > len(cores):  # they must share, and the system spreads them better than a fixed plan
        return [spec] * count
    return [replace(spec, cores=tuple(cores[index * threads : (index + 1) * threads])) for index in range(count)]


def run_locally(specs: Sequence[WorkerSpec], tasks: Iterator[Task]) -> Generator[Outcome, None, None]:
    workers = [Worker(spec) for spec in specs]
    idle = workers[::-1]
    running: dict[Future[Outcome], Worker] = {}
    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            while True:
                while idle and (task := next(tasks, None)) is not None:
                    worker = idle.pop()
                    running[pool.submit(worker.run, task)] = worker
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    idle.append(running.pop(future))
                    yield future.result()
        finally:
            for worker in workers:
                worker.close()
