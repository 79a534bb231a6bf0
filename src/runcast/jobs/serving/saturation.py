"""The most requests a second that a deployment can end."""

from bisect import bisect_right
from collections.abc import Sequence
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from runcast.jobs.serving.fleet import MOST_WARMING_REQUESTS, audience_of, requests_for, seconds_to_warm
from runcast.jobs.serving.pools import Pool, pools_of
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.request_files import MAX_REQUESTS
from runcast.jobs.serving.traffic import Traffic
from runcast.jobs.serving.workers import scheduler_of

_CLOSE_ENOUGH = 1.03  # of a rate that its own effect on the cache decides
_MOST_FILE_REQUESTS, _MOST_WITH_PREFIXES = 4000, 12_000


def saturation_rate(replica: Replica, traffic: Traffic) -> float:
    """The requests per second that the deployment ends when its queue is never empty."""
    pools = pools_of(replica)
    return min(pool_rate(pool, traffic, prefills=pool is pools.entry) for pool in pools if pool)


def pool_rate(pool: Pool, traffic: Traffic, *, prefills: bool = True) -> float:
    """The same for one pool. One that `prefills` nothing gets its requests with their caches."""
    if traffic.turns > 1:
        return pool.schedulers * _rate_of_conversations(pool, traffic, prefills=prefills)
    backlog = _backlog(pool, traffic, prefills=prefills, staggered=not pool.prefill_only)
    rate = backlog.rate
    if backlog.fills_cache and not pool.prefill_only:
        # Requests that start together outgrow the cache together, and a backlog never leaves that rhythm.
        rate = min(rate, _backlog(pool, traffic, prefills=prefills).rate)
    return pool.schedulers * rate


def _rate_of_conversations(pool: Pool, traffic: Traffic, *, prefills: bool) -> float:
    """The higher the rate, the more conversations pause at once, and the more of them are evicted before they go on.

    So this is the rate that a backlog gives when its turns come in the order that they would at that rate.
    """

    def ended_at(rate: float) -> float:
        return _backlog(pool, traffic, prefills=prefills, rate=rate).rate

    high = ended_at(1e-9)
    if not prefills:
        return high
    low = min(ended_at(high), high)
    while high > low * _CLOSE_ENOUGH:
        middle = sqrt(low * high)
        ended = ended_at(middle)
        low, high = (middle, min(high, ended)) if ended > middle else (max(low, ended), middle)
    return low


class _Backlog(NamedTuple):
    rate: float  # of one scheduler
    fills_cache: bool


def _backlog(
    pool: Pool, traffic: Traffic, *, prefills: bool, staggered: bool = False, rate: float | None = None
) -> _Backlog:
    """One scheduler with all its requests waiting from the start. `staggered` first ones are met part of the way."""
    replica = pool.replica
    scheduler = scheduler_of(pool, traffic, sum(traffic.longest))
    caches = scheduler.policy.dp_attention_size
    audience = audience_of(replica, traffic, pool.replicas if traffic.turns == 1 else pool.schedulers)
    sample = requests_for(replica, traffic, min(len(traffic.listed), 256) * traffic.turns, audience._replace(one_in=1))
    request_bytes = float(np.mean([replica.cache.bytes_of(each.prompt + each.output // 2) for each in sample]))
    slots = scheduler.policy.max_requests * caches
    if request_bytes and (traffic.has_turns or not sample[0].text):
        slots = min(slots, ceil(scheduler.cache.capacity_bytes / request_bytes))
    from_file = min(len(traffic.listed), _MOST_WITH_PREFIXES if traffic.has_prefixes else _MOST_FILE_REQUESTS)
    count = max(4 * slots, 400, from_file)
    if rate:  # a turn then takes as long as a full batch does to go round
        audience = audience._replace(token_seconds=slots / rate / traffic.mean_output)
        warming = rate * seconds_to_warm(replica, traffic, audience.token_seconds)
        count = max(count, min(ceil(2 * warming), MOST_WARMING_REQUESTS))
    count = min(count, MAX_REQUESTS // 10)
    requests = requests_for(replica, traffic, count, audience, rate)
    random = np.random.default_rng(traffic.load.seed)
    for number, request in enumerate(requests):
        if staggered and number < slots:
            decoded = request.output * (slots - 1 - number) // slots
            request.prompt, request.output = request.prompt + decoded, request.output - decoded
        if not prefills and request.output > 1:
            request.num_output_tokens, request.num_computed_tokens = 1, request.prompt
        if request.text and caches > 1 and not audience.by_prefix:
            request.text = request.text.copy(int(random.integers(caches)))
        scheduler.submit(request, 0.0)
    ends: list[float] = []
    scheduler.done = lambda _, now: ends.append(now)
    scheduler.run()
    steps = scheduler.steps.columns
    warm = ends[count // 2 if rate else min(slots, count // 4)]
    return _Backlog(
        rate=_steady_rate(ends, warm, steps["end"][(steps["waiting"] == 0).argmax()]),
        fills_cache=steps["used_bytes"].max() + 2 * request_bytes > 0.8 * scheduler.cache.capacity_bytes,
    )


def _steady_rate(ends: Sequence[float], warm: float, dry: float) -> float:
    """From when the first batch has gone until the queue runs dry, and between moments at which requests end."""
    first, last = bisect_right(ends, warm) - 1, bisect_right(ends, dry) - 1
    if last > first and ends[last] > ends[first]:
        return (last - first) / (ends[last] - ends[first])
    return len(ends) / ends[-1]
