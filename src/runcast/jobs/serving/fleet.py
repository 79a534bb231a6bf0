"""All the replicas of a deployment under a load."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, gcd, inf
from typing import NamedTuple

import numpy as np

from runcast.base.errors import RuncastError
from runcast.jobs.serving.pools import Pool, Pools, pools_of
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.request_files import MAX_REQUESTS
from runcast.jobs.serving.scheduler import Request, Scheduler
from runcast.jobs.serving.traffic import Audience, Traffic
from runcast.step.costs.cost_model import Array

# Closer to saturation than this, a queue takes so long to settle that its length says how long the run was.
STABLE_SHARE = 0.95
STEADY_REQUESTS = 2000
CLIENT_DRIFT = 0.25
_MOST_STEADY_REQUESTS = 100_000
_LONGER_WITH_PREFIXES = 10
_MOST_PROMPT_STEPS = 5_000_000


@dataclass(frozen=True, eq=False)
class Served:
    """A finished run of `1 / copies` of the deployment."""

    requests: Sequence[Request]  # those that count
    schedulers: Sequence[Scheduler]  # the decoding ones first
    sent: Sequence[Request]
    copies: int = 1
    rate: float | None = None  # of the whole deployment, if this is a stretch of its steady state


class Latencies(NamedTuple):
    """Of each request, in seconds."""

    ttft: Array
    tpot: Array  # 0 where it has only one token
    e2el: Array


def latencies(served: Served) -> Latencies:
    arrival = np.array([each.arrival for each in served.requests])
    first_token = np.array([each.first_token for each in served.requests])
    finish = np.array([each.finish for each in served.requests])
    later_tokens = np.array([each.output - 1 for each in served.requests])
    tpot = np.where(later_tokens > 0, (finish - first_token) / np.maximum(later_tokens, 1), 0)
    return Latencies(ttft=first_token - arrival, tpot=tpot, e2el=finish - arrival)


def _requests(
    replica: Replica, traffic: Traffic, count: int, rate: float | None = None, *, one_in: int = 1
) -> list[Request]:
    """Those that reach a part of the deployment which gets one in so many."""
    prompt, output = traffic.longest
    replica.check_fits(prompt, output)
    if replica.policy.chunked and count * traffic.mean_prompt / replica.policy.max_tokens > _MOST_PROMPT_STEPS:
        raise RuncastError(
            f"{count:,} such prompts are over the limit of {_MOST_PROMPT_STEPS:,} steps. "
            "Raise max_num_batched_tokens, or set a lower num_requests."
        )
    # Where prompts share steps with decoding, a client that falls behind stays behind, so clients drift apart.
    # Where decoding waits for prompts, they stay in step. No answer grows past the room that there is.
    drift = CLIENT_DRIFT if replica.policy.mixed_batches else 0.0
    room = 2 * (prompt + output)
    fits = replica.cache.bytes_of(room + 2 * replica.policy.decode_tokens) <= replica.cache.capacity_bytes
    room = min(replica.max_model_len or room, room if fits else prompt + output)
    audience = Audience(one_in, replica.policy.dp_attention_size, replica.cache.page_tokens)
    return traffic.requests(count, rate, audience, drift=drift, room=room)


class _Router:
    """Requests go to the schedulers in turn. Each client sends its next request when its last one ends."""

    def __init__(self, pools: Pools, requests: list[Request], clients: int) -> None:
        longest, count = max(each.prompt + each.output for each in requests), len(requests)
        self.pools = pools
        self.decode_workers, self.prefill_workers = (
            [pool.scheduler(longest) for _ in range(min(pool.schedulers, count))] if pool else [] for pool in pools
        )
        for scheduler in (*self.decode_workers, *self.prefill_workers):
            scheduler.done = self._done
        self._client_of: dict[Request, int] = {}
        self.unsent: list[deque[Request]] = [deque() for _ in self.decode_workers]
        for number in range(clients, count):
            self.unsent[number % clients % len(self.decode_workers)].append(requests[number])
        for client, request in enumerate(requests[:clients]):
            self._send(request, client)

    def _send(self, request: Request, client: int) -> None:
        self._client_of[request] = client
        workers = self.prefill_workers or self.decode_workers
        ready = request.arrival + self.pools.entry.replica.front_end_seconds(request.prompt)
        workers[client % len(workers)].submit(request, ready)

    def _done(self, request: Request, now: float) -> None:
        client = self._client_of[request]
        worker = client % len(self.decode_workers)
        if request.finish == inf:  # only its prompt is done
            self.decode_workers[worker].submit(request, self.pools.hand_over(request, now))
        elif self.unsent[worker]:
            following = self.unsent[worker].popleft()
            following.arrival = now
            self._send(following, client)


def serve(pools: Pools, requests: list[Request], clients: int | None = None) -> list[Scheduler]:
    """Without `clients`, every request is sent at its own time."""
    router = _Router(pools, requests, clients or len(requests))
    schedulers = [*router.prefill_workers, *router.decode_workers]
    # Where one scheduler's clients feed another, none may get ahead by more than the shortest step.
    stride = pools.decode.replica.step_seconds(1, 1, ()) / 2 if router.prefill_workers and any(router.unsent) else inf
    while (now := min(each.next_time for each in schedulers)) < inf:
        for scheduler in schedulers:
            scheduler.run(now + stride)
    return [*router.decode_workers, *router.prefill_workers]


def run_load(replica: Replica, traffic: Traffic) -> Served:
    """Of a load with a stated number of requests."""
    assert traffic.count is not None
    requests = _requests(replica, traffic, traffic.count, traffic.load.rate)
    return Served(requests, serve(pools_of(replica), requests, traffic.load.concurrency), requests)


def run_brief(replica: Replica, traffic: Traffic, rate: float, count: int = STEADY_REQUESTS) -> Served:
    """The middle of a run of that many requests. Alike replicas are simulated once, and get requests at random."""
    pools = pools_of(replica)
    copies = gcd(pools.decode.replicas, pools.entry.replicas)
    if traffic.has_prefixes:  # a cache takes long to warm
        count = max(count, min(len(traffic.listed) // copies, _LONGER_WITH_PREFIXES * count, _MOST_STEADY_REQUESTS))
    requests = _requests(replica, traffic, count, rate / copies, one_in=copies)
    decode, prefill = (pool and pool._replace(replicas=pool.replicas // copies) for pool in pools)
    assert decode is not None
    schedulers = serve(Pools(decode, prefill), requests)
    return Served(requests[count * 3 // 10 : count * 9 // 10], schedulers, requests, copies, rate)


def run_steady(replica: Replica, traffic: Traffic, rate: float, least: int = STEADY_REQUESTS) -> Served:
    """A run that is many times longer than a request."""
    count = least
    while True:
        served = run_brief(replica, traffic, rate, count)
        in_flight = rate / served.copies * float(latencies(served).e2el.mean())
        if count >= min(10 * in_flight, _MOST_STEADY_REQUESTS):
            return served
        count = min(ceil(15 * in_flight), _MOST_STEADY_REQUESTS)


def saturation_rate(replica: Replica, traffic: Traffic) -> float:
    """The requests per second that the deployment ends when its queue is never empty."""
    pools = pools_of(replica)
    return min(pool_rate(pool, traffic, prefills=pool is pools.entry) for pool in pools if pool)


def pool_rate(pool: Pool, traffic: Traffic, *, prefills: bool = True) -> float:
    """The same for one pool. One that `prefills` nothing gets its requests with their caches."""
    backlog = _backlog(pool, traffic, prefills=prefills, staggered=not pool.prefill_only)
    rate = backlog.rate
    if backlog.fills_cache and not pool.prefill_only:
        # Requests that start together outgrow the cache together, and a backlog never leaves that rhythm.
        rate = min(rate, _backlog(pool, traffic, prefills=prefills).rate)
    return pool.schedulers * rate


class _Backlog(NamedTuple):
    rate: float  # of one scheduler
    fills_cache: bool


def _backlog(pool: Pool, traffic: Traffic, *, prefills: bool, staggered: bool = False) -> _Backlog:
    """One scheduler with all its requests waiting from the start. `staggered` first ones are met part of the way."""
    replica = pool.replica
    sample = _requests(replica, traffic, min(len(traffic.listed), 256))
    request_bytes = float(np.mean([replica.cache.bytes_of(each.prompt + each.output // 2) for each in sample]))
    scheduler = pool.scheduler(sum(traffic.longest))
    slots = scheduler.policy.max_requests * scheduler.policy.dp_attention_size
    if not sample[0].blocks:
        slots = min(slots, ceil(scheduler.cache.capacity_bytes / request_bytes))
    count = min(max(4 * slots, 400, min(len(traffic.listed), 4000)), MAX_REQUESTS // 10)
    for number, request in enumerate(_requests(replica, traffic, count, one_in=pool.replicas)):
        if staggered and number < slots:
            decoded = request.output * (slots - 1 - number) // slots
            request.prompt, request.output = request.prompt + decoded, request.output - decoded
        if not prefills and request.output > 1:
            request.num_output_tokens, request.num_computed_tokens = 1, request.prompt
        scheduler.submit(request, 0.0)
    ends: list[float] = []
    scheduler.done = lambda _, now: ends.append(now)
    scheduler.run()
    peak_bytes = max(each.used_bytes for each in scheduler.log)
    return _Backlog(
        rate=_steady_rate(
            ends, ends[min(slots, count // 4)], next(each.end for each in scheduler.log if not each.waiting)
        ),
        fills_cache=peak_bytes + 2 * request_bytes > 0.8 * scheduler.cache.capacity_bytes,
    )


def _steady_rate(ends: Sequence[float], warm: float, dry: float) -> float:
    """From when the first batch has gone until the queue runs dry, and between moments at which requests end."""
    first, last = bisect_right(ends, warm) - 1, bisect_right(ends, dry) - 1
    if last > first and ends[last] > ends[first]:
        return (last - first) / (ends[last] - ends[first])
    return len(ends) / ends[-1]
