"""Data loaders run for real, in the script's own process, where their time can be taken."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from time import perf_counter
from typing import Any
from unittest.mock import patch

from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import worker

from runcast.sources.emulation.ahead.iterators import SKIPPING
from runcast.sources.emulation.patching import around, assign, on_import
from runcast.sources.emulation.steps.watch import Watch

_SLOW_SECONDS = 0.1  # for a batch
_FEW_SAMPLES = 4


def time_loaders(watch: Watch) -> None:
    _load_in_process()
    _time_batches(watch)


def _load_in_process() -> None:
    def in_process(original: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        workers = loader.num_workers
        if workers and loader.worker_init_fn is not None:
            own = worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=loader.dataset)
            with patch.object(worker, "_worker_info", own):
                loader.worker_init_fn(0)
        with patch.dict(vars(loader), num_workers=0, timeout=0, pin_memory=False, prefetch_factor=None):
            iterator = original(loader, *args, **kwargs)
        iterator.runcast_workers = min(workers, os.cpu_count() or 1)
        iterator._pin_memory = loader.pin_memory  # which only marks each batch as pinned
        return iterator

    @around(DataLoader, "__init__")
    def initialize(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        vars(loader)["persistent_workers"] = False

    around(DataLoader, "_get_iterator")(in_process)
    assign(DataLoader, check_worker_number_rationality=lambda self: None)

    @on_import("torchdata.stateful_dataloader.stateful_dataloader")
    def stateful(module: Any) -> None:
        around(module.StatefulDataLoader, "_get_iterator")(in_process)


def _time_batches(watch: Watch) -> None:
    slow_datasets: set[int] = set()

    @around(dataloader._BaseDataLoaderIter, "__next__")
    def timed(original: Any, iterator: Any) -> Any:
        rest = watch.rest
        if SKIPPING.is_on:
            return _passed_over(load, original, iterator)
        vars(iterator).pop("runcast_spare", None)
        start = perf_counter()
        batch = load(original, iterator)
        seconds = perf_counter() - start
        watch.loaded(seconds, getattr(iterator, "runcast_workers", 0) or 1)
        if seconds > _SLOW_SECONDS:
            slow_datasets.add(id(iterator._dataset))
        if not rest.is_looking:
            rest.largest_batch.note(iterator, batch)
        return batch

    def load(original: Any, iterator: Any) -> Any:
        rest, fetcher = watch.rest, getattr(iterator, "_dataset_fetcher", None)
        if fetcher is None or not rest.is_looking or iterator._dataset_kind != dataloader._DatasetKind.Map:
            return original(iterator)
        if (largest := rest.largest_batch.indices_for(iterator)) is not None:
            fetch = fetcher.fetch
            with patch.object(fetcher, "fetch", lambda indices: fetch(largest)):
                return original(iterator)
        if id(iterator._dataset) in slow_datasets and fetcher.auto_collation and not rest.batches_vary:
            with patch.object(fetcher, "fetch", partial(_from_a_few_samples, fetcher)):
                return original(iterator)
        return original(iterator)


def _from_a_few_samples(fetcher: Any, indices: Sequence[Any]) -> Any:
    """A batch of the same size, for a fraction of the decoding."""
    samples = islice(cycle([fetcher.dataset[index] for index in indices[:_FEW_SAMPLES]]), len(indices))
    return fetcher.collate_fn([each.copy() if isinstance(each, dict | list) else each for each in samples])


def _passed_over(load: Any, original: Any, iterator: Any) -> Any:
    """Skips a batch by moving only the sampler on. Whatever wraps the loader gets the same batch each time."""
    if iterator._dataset_kind != dataloader._DatasetKind.Map or not hasattr(iterator, "runcast_spare"):
        iterator.runcast_spare = load(original, iterator)
    else:
        iterator._next_index()
        iterator._num_yielded += 1
    return iterator.runcast_spare
