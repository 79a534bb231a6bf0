"""All the replicas of a deployment under a load."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, gcd, inf

import numpy as np

from runcast.base.errors import RuncastError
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


def latencies(served: Served) -> tuple[Array, Array, Array]:
    """Each request's time to its first token, for each later one (0 if it has none), and in all."""
    arrival, first, finish, output = np.array(
        [(each.arrival, each.first_token, each.finish, each.output) for each in served.requests]
    ).T
    return first - arrival, (finish - first) / np.maximum(output - 1, 1) * (output > 1), finish - arrival


def _scheduler(replica: Replica, longest: int, *, prefill_only: bool = False) -> Scheduler:
    """A pipeline keeps as many batches in flight as it has stages. Each is scheduled on its own, with its share."""
    policy, cache, stages = replica.policy, replica.cache, replica.job.layout.pp
    capacity = max(
        cache.capacity_bytes * policy.dp_attention_size / stages, cache.bytes_of(longest + 2 * policy.decode_tokens)
    )
    policy = policy._replace(max_requests=ceil(policy.max_requests / stages), prefill_only=prefill_only)
    return Scheduler(policy, replace(cache, capacity_bytes=capacity), replica.step_seconds)


def _lanes(replica: Replica) -> tuple[int, int]:
    """How many schedulers decode, and how many only prefill."""
    layout = replica.job.layout
    return layout.dp // replica.policy.dp_attention_size * layout.pp, (
        replica.job.server.prefill_replicas or 0
    ) * layout.pp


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
    drift, room = CLIENT_DRIFT * replica.policy.mixed_batches, 2 * (prompt + output)
    fits = replica.cache.bytes_of(room + 2 * replica.policy.decode_tokens) <= replica.cache.capacity_bytes
    room = min(replica.max_model_len or room, room if fits else prompt + output)
    audience = Audience(one_in, replica.policy.dp_attention_size, replica.cache.page_tokens)
    return traffic.requests(count, rate, audience, drift=drift, room=room)


def serve(
    replica: Replica, requests: list[Request], lanes: tuple[int, int], clients: int | None = None
) -> list[Scheduler]:
    """Requests go to the schedulers in turn. With `clients`, each later one is sent when an earlier one ends."""
    longest = max(each.prompt + each.output for each in requests)
    decoders = [_scheduler(replica, longest) for _ in range(min(lanes[0], len(requests)))]
    fillers = [_scheduler(replica, longest, prefill_only=True) for _ in range(min(lanes[1], len(requests)))]
    clients, client_of = clients or len(requests), {}
    unsent: list[deque[Request]] = [deque() for _ in decoders]
    for number in range(clients, len(requests)):
        unsent[number % clients % len(decoders)].append(requests[number])

    def send(request: Request, client: int) -> None:
        entries, client_of[request] = fillers or decoders, client
        entries[client % len(entries)].submit(request, request.arrival + replica.front_end_seconds(request.prompt))

    def done(request: Request, now: float) -> None:
        if request.finish == inf:
            request.first_token = now + replica.table.kv_transfer_seconds(request.prompt)
            decoders[client_of[request] % len(decoders)].submit(request, request.first_token)
        elif queue := unsent[client_of[request] % len(decoders)]:
            following = queue.popleft()
            following.arrival = now
            send(following, client_of[request])

    for client, request in enumerate(requests[:clients]):
        send(request, client)
    schedulers = [*fillers, *decoders]
    for scheduler in schedulers:
        scheduler.done = done
    # Where one scheduler's clients feed another, none may get ahead by more than the shortest step.
    stride = replica.step_seconds(1, 1, ()) / 2 if fillers and any(unsent) else inf
    while (now := min(each.next_time for each in schedulers)) < inf:
        for scheduler in schedulers:
            scheduler.run(now + stride)
    return [*decoders, *fillers]


def run_load(replica: Replica, traffic: Traffic) -> Served:
    """Of a load with a stated number of requests."""
    assert traffic.count is not None
    requests = _requests(replica, traffic, traffic.count, traffic.load.rate)
    return Served(requests, serve(replica, requests, _lanes(replica), traffic.load.concurrency), requests)


def run_brief(replica: Replica, traffic: Traffic, rate: float, count: int = STEADY_REQUESTS) -> Served:
    """The middle of a run of that many requests. Alike replicas are simulated once, and get requests at random."""
    lanes = _lanes(replica)
    copies = gcd(*lanes) // replica.job.layout.pp
    if traffic.has_prefixes:  # a cache takes long to warm
        count = max(count, min(len(traffic.listed) // copies, _LONGER_WITH_PREFIXES * count, _MOST_STEADY_REQUESTS))
    requests = _requests(replica, traffic, count, rate / copies, one_in=copies)
    schedulers = serve(replica, requests, (lanes[0] // copies, lanes[1] // copies))
    return Served(requests[count * 3 // 10 : count * 9 // 10], schedulers, requests, copies, rate)


def run_steady(replica: Replica, traffic: Traffic, rate: float, least: int = STEADY_REQUESTS) -> Served:
    """A run that is many times longer than a request."""
    count = least
    while True:
        served = run_brief(replica, traffic, rate, count)
        in_flight = rate / served.copies * float(latencies(served)[2].mean())
        if count >= min(10 * in_flight, _MOST_STEADY_REQUESTS):
            return served
        count = min(ceil(15 * in_flight), _MOST_STEADY_REQUESTS)


def saturation_rate(replica: Replica, traffic: Traffic) -> float:
    """The requests per second that the deployment ends when its queue is never empty."""
    decoders, fillers = _lanes(replica)
    rate, fills = _backlog(replica, traffic, staggered=True)
    if fills:  # requests that start together outgrow the cache together, and a backlog never leaves that rhythm
        rate = min(rate, _backlog(replica, traffic)[0])
    return min(decoders * rate, fillers * _backlog(replica, traffic, prefill_only=True)[0] if fillers else inf)


def _backlog(
    replica: Replica, traffic: Traffic, *, staggered: bool = False, prefill_only: bool = False
) -> tuple[float, bool]:
    """The rate of one scheduler, and whether its cache fills. `staggered` first requests are met part of the way."""
    sample = _requests(replica, traffic, min(len(traffic.listed), 256))
    held = float(np.mean([replica.cache.bytes_of(each.prompt + each.output // 2) for each in sample]))
    scheduler = _scheduler(replica, sum(traffic.longest), prefill_only=prefill_only)
    slots = scheduler.policy.max_requests * scheduler.policy.dp_attention_size
    if not sample[0].blocks:
        slots = min(slots, ceil(scheduler.cache.capacity_bytes / held))
    count = min(max(4 * slots, 400, min(len(traffic.listed), 4000)), MAX_REQUESTS // 10)
    decoders, fillers = _lanes(replica)
    replicas = (fillers if prefill_only else decoders) // replica.job.layout.pp
    for number, request in enumerate(_requests(replica, traffic, count, one_in=replicas)):
        if staggered and number < slots:
            made = request.output * (slots - 1 - number) // slots
            request.prompt, request.output = request.prompt + made, request.output - made
        if replica.job.server.prefill_replicas and not prefill_only and request.output > 1:
            request.made, request.computed = 1, request.prompt
        scheduler.submit(request, 0.0)
    ends: list[float] = []
    scheduler.done = lambda _, now: ends.append(now)
    scheduler.run()
    # From when the first batch has gone until the queue runs dry, and between moments at which requests end.
    dry = next(each.end for each in scheduler.log if not each.waiting)
    first, last = (bisect_right(ends, moment) - 1 for moment in (ends[min(slots, count // 4)], dry))
    steady = last > first and ends[last] > ends[first]
    fills = max(each.used_bytes for each in scheduler.log) + 2 * held > 0.8 * scheduler.cache.capacity_bytes
    rate = (last - first) / (ends[last] - ends[first]) if steady else count / ends[-1]
    return rate, fills
