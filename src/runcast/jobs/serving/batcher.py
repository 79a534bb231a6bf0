"""Dynamic batching, for a model that answers in one pass: each step takes the requests that wait, up to its limits."""

from bisect import bisect_right, insort
from collections import deque
from math import inf
from operator import itemgetter

from runcast.jobs.serving.scheduler import Policy, Request, Scheduler, StepSeconds
from runcast.step.kv_cache import CacheShape


class Batcher(Scheduler):
    def __init__(self, policy: Policy, cache: CacheShape, seconds: StepSeconds, delay_seconds: float = 0.0) -> None:
        """A batch that is not full starts only when its oldest request has waited for `delay_seconds`."""
        super().__init__(policy, cache, seconds)
        self._delay_seconds = delay_seconds
        self._queue: deque[tuple[float, Request]] = deque()  # by when it gets each

    def submit(self, request: Request, ready: float) -> None:
        if self._queue and ready < self._queue[-1][0]:
            insort(self._queue, (ready, request), key=itemgetter(0))
        else:
            self._queue.append((ready, request))

    @property
    def next_time(self) -> float:
        if not self._queue:
            return inf
        start = self._queue[0][0] + self._delay_seconds
        return max(self.now, self._full_at(start) if self._delay_seconds and start > self.now else start)

    def earliest_departure(self) -> float:
        return self.next_time

    def _full_at(self, latest: float) -> float:
        """When a batch is full, or that time if it is not by then."""
        tokens = 0
        for count, (ready, request) in enumerate(self._queue, 1):
            if ready >= latest:
                break
            tokens += request.prompt
            if count == self.policy.max_requests or tokens >= self.policy.max_tokens:
                return ready
        return latest

    def run(self, until: float = inf) -> None:
        while (start := self.next_time) < until:
            batch = self._next_batch(start)
            chunks = tuple([(request.prompt, 0) for request in batch])
            self.now = start + self.seconds(0, 0.0, chunks)
            self.steps.add(chunks, start, self.now, 0.0, 0.0, 1, 0, self._count_ready(start), len(batch))
            for request in batch:
                request.first_token = request.finish = self.now
                self.done(request, self.now)

    def _next_batch(self, start: float) -> list[Request]:
        queue, policy = self._queue, self.policy
        batch = [queue.popleft()[1]]
        tokens = batch[0].prompt
        while queue and len(batch) < policy.max_requests and queue[0][0] <= start:
            tokens += queue[0][1].prompt
            if tokens > policy.max_tokens:
                break
            batch.append(queue.popleft()[1])
        return batch

    def _count_ready(self, now: float) -> int:
        if not self._queue or self._queue[0][0] > now:
            return 0
        return bisect_right(self._queue, now, key=itemgetter(0))
