"""A source for a search over batches, which rescales one trace where it can, since that is far quicker than tracing."""

from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

from runcast.trace.rescaling import NotRescalable, at_batch
from runcast.trace.source import Source
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options


class RescalingSource:
    def __init__(self, source: Source, original: Options) -> None:
        self.is_fixed, self.runs_user_code = source.is_fixed, source.runs_user_code
        self._source, self._original = source, original
        self._traces: LRUCache[Options, Trace] = LRUCache(maxsize=16)

    def workload(self, given: Mapping[str, Any]) -> Options:
        return self._source.workload(given)

    def at_hand(self, workload: Options) -> Trace | None:
        return self._rescaled(workload) or self._source.at_hand(workload)

    def trace(self, workload: Options) -> Trace:
        return self._rescaled(workload) or self._source.trace(workload)

    def _rescaled(self, workload: Options) -> Trace | None:
        if not workload.batch or workload != self._original.at_batch(workload.batch):
            return None
        if workload not in self._traces:
            try:
                self._traces[workload] = at_batch(self._source.trace(self._original), workload.batch)
            except NotRescalable:
                return None
        return self._traces[workload]
