"""Run many measurements, resumably, on local processes or a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath
from runcast.base.progress import progress
from runcast.base.timing.cores import thread_environment
from runcast.measure.campaign.dask_workers import connect, run_on_cluster
from runcast.measure.campaign.journal import open_journal
from runcast.measure.campaign.local import run_locally, share_out
from runcast.measure.campaign.outcomes import Task
from runcast.measure.campaign.worker import WorkerSpec


def run_campaign(
    function: Callable[[Any], Any] | str,
    tasks: Iterable[Task],
    journal: StrPath,
    *,
    label: str,
    identity: str = "",
    total: int | None = None,
    weight: Callable[[Any], int] = lambda payload: 1,
    workers: int | None = None,
    threads: int = 1,
    gpus: int = 0,
    scheduler: str | None = None,
    timeout_seconds: float = 120.0,
) -> int:
    """Call `function` on the payload of each task that `journal` lacks, and add the outcome to it.

    The function is a module's own, or "module:name", which spares this process the import. Tasks are read as workers
    come free. `identity` stands for whatever shapes the results but is not in the keys. Progress counts up to `total`
    in the units of `weight`. With `gpus`, each worker gets one of that many CUDA devices.

    Gives the weight that earlier runs had already done. Read the outcomes with `journal.read_outcomes`.
    """
    if not timeout_seconds > 0:
        raise RuncastError("the time limit must be more than zero.")
    name = function if isinstance(function, str) else f"{function.__module__}:{function.__qualname__}"
    spec = WorkerSpec(name, timeout_seconds, thread_environment(threads))
    with ExitStack() as stack:
        client = None if scheduler is None else stack.enter_context(connect(scheduler))
        specs = [] if client else share_out(spec, workers=workers, threads=threads, gpus=gpus)
        done = stack.enter_context(open_journal(journal, identity))
        resumed = done.weight_done()
        advance = stack.enter_context(progress(label, total, done=resumed))
        running: dict[str, tuple[int, int]] = {}

        def remaining() -> Iterator[Task]:
            for position, (key, payload) in enumerate(tasks):
                if key not in running and key not in done:
                    running[key] = position, weight(payload)
                    yield key, payload

        if client:
            outcomes = run_on_cluster(client, spec, remaining(), on_gpu=gpus > 0)
        else:
            outcomes = run_locally(specs, remaining())
        for outcome in stack.enter_context(closing(outcomes)):
            position, size = running.pop(outcome.key)
            done.add(outcome, position, size)
            advance(size)
    return resumed
