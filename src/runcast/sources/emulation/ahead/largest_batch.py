"""Where a loader's batches vary, finding its largest without running the model, and serving that for a step."""

from time import perf_counter
from typing import Any

from torch.utils.data import dataloader

from runcast.sources.workloads.tensors import tensors_in

_SEARCH_SECONDS = 1.0


def _elements(batch: Any) -> int:
    return sum(each.numel() for each in tensors_in(batch))


class LargestBatch:
    def __init__(self) -> None:
        self.searched = 0  # batches
        self.searched_all = False
        self._iterator: Any = None  # that loaded the latest batch
        self._most_elements: dict[int, int] = {}  # by dataset
        self._indices: Any = None  # of the batch to serve

    @property
    def is_served(self) -> bool:
        return self._indices is not None

    def note(self, iterator: Any, batch: Any) -> None:
        self._iterator, dataset = iterator, id(iterator._dataset)
        self._most_elements[dataset] = max(self._most_elements.get(dataset, 0), _elements(batch))

    def search(self) -> None:
        """The latest loader is the one that feeds the steps. Only a batch that beats those it has served is kept."""
        iterator, deadline = self._iterator, perf_counter() + _SEARCH_SECONDS
        if iterator is None or iterator._dataset_kind != dataloader._DatasetKind.Map:
            return
        most_elements = self._most_elements[id(iterator._dataset)]
        try:
            for indices in iterator._index_sampler:
                if perf_counter() > deadline:
                    return
                if (elements := _elements(iterator._dataset_fetcher.fetch(indices))) > most_elements:
                    most_elements, self._indices = elements, indices
                self.searched += 1
        except Exception:  # the data may be there only in part
            return
        self.searched_all = True

    def indices_for(self, iterator: Any) -> Any:
        """The indices of the largest batch, or None unless this iterator is to serve it."""
        return self._indices if self._iterator is not None and iterator._dataset is self._iterator._dataset else None

    def stop_serving(self) -> None:
        self._indices = None
