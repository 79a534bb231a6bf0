"""All the replicas of a deployment under a load."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from math import ceil, gcd
from typing import NamedTuple

import numpy as np

from runcast.base.errors import RuncastError
from runcast.jobs.serving.dispatch import Dispatcher, run_pinned
from runcast.jobs.serving.drawn_requests import Drawn, Requests, RequestStream, column
from runcast.jobs.serving.pools import Pool, Pools, pools_of
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.scheduler import Request, Scheduler
from runcast.jobs.serving.traffic import Audience, Traffic
from runcast.jobs.serving.workers import scheduler_of
from runcast.step.costs.cost_model import Array

# Closer to saturation than this, a queue takes so long to settle that its length says how long the run was.
STABLE_SHARE = 0.95
STEADY_REQUESTS = 2000
CLIENT_DRIFT = 0.25
_MOST_STEADY_REQUESTS = 100_000
_LONGER_WITH_PREFIXES = 10
_LONGER_IN_ONE_PASS = 20  # such requests are quick to simulate, and their waits vary more
MOST_WARMING_REQUESTS = 30_000  # of one replica
_MOST_ROUTED_REPLICAS = 4  # that stand for all, in a steady state where the router looks at their loads
_LEAST_OWN_SHARE = 0.25  # a run grows by at most its inverse, for requests that decode elsewhere
_WARM_UP_SHARE, _COOL_DOWN_SHARE = 0.3, 0.1  # of a steady run, which do not count
LONG_RUN_REQUESTS = 200_000
_MOST_PROMPT_STEPS = 5_000_000


@dataclass(frozen=True, eq=False)
class Served:
    """A finished run of `1 / copies` of the deployment."""

    requests: Requests  # those that count
    schedulers: Sequence[Scheduler]  # the decoding ones first
    sent: Requests
    copies: float = 1
    rate: float | None = None  # of the whole deployment, if this is a stretch of its steady state
    is_cold: bool = False  # it was too short for the caches to fill with all that they would hold


class Latencies(NamedTuple):
    """Of each request, in seconds."""

    ttft: Array
    tpot: Array  # 0 where it has only one token
    e2el: Array


def latencies(served: Served) -> Latencies:
    arrival, first_token, finish = (column(served.requests, name) for name in ("arrival", "first_token", "finish"))
    later_tokens = column(served.requests, "output") - 1
    tpot = np.where(later_tokens > 0, (finish - first_token) / np.maximum(later_tokens, 1), 0)
    return Latencies(ttft=first_token - arrival, tpot=tpot, e2el=finish - arrival)


def routing_of(replica: Replica, traffic: Traffic) -> str:
    return replica.job.server.routing or ("random" if traffic.offered_rate else "least-loaded")


def audience_of(replica: Replica, traffic: Traffic, one_in: float = 1) -> Audience:
    """A part of the deployment that gets one in so many requests."""
    token_seconds = replica.step_seconds(1, 1, ()) / replica.policy.accepted_tokens
    return Audience(one_in, routing_of(replica, traffic) == "prefix", replica.cache.page_tokens, token_seconds)


def requests_for(
    replica: Replica, traffic: Traffic, count: int, audience: Audience, rate: float | None = None
) -> list[Request]:
    return _drawn_for(replica, traffic, count, audience, rate).requests()


def _drawn_for(replica: Replica, traffic: Traffic, count: int, audience: Audience, rate: float | None) -> Drawn:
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
    return traffic.draw(count, rate, audience, drift=drift, room=room)


def serve(pools: Pools, traffic: Traffic, requests: Requests, clients: int | None = None) -> list[Scheduler]:
    """Returns the schedulers, those that decode first. Without `clients`, every request is sent at its own time."""
    longest = int((column(requests, "prompt") + column(requests, "output")).max())

    def schedulers_of(pool: Pool) -> list[Scheduler]:
        stages = pool.replica.job.layout.pp
        return [scheduler_of(pool, traffic, longest) for _ in range(min(pool.replicas, len(requests)) * stages)]

    entry, decoders = schedulers_of(pools.entry), schedulers_of(pools.decode) if pools.prefill else []
    if len(requests) > LONG_RUN_REQUESTS:
        for scheduler in (*entry, *decoders):
            scheduler.steps.keep_only_a_sample()
    routing = routing_of(pools.entry.replica, traffic)
    dispatcher = Dispatcher(pools, entry, decoders, routing, traffic.load.seed)
    if isinstance(requests, RequestStream):
        dispatcher.run_on_time(requests.firsts(), has_follow_ups=requests.has_follow_ups)
    elif clients and not decoders and routing != "random" and not any(each.text for each in requests):
        run_pinned(pools, entry, requests, clients)
    else:
        dispatcher.run(requests, clients)
    return [*decoders, *entry]


def run_load(replica: Replica, traffic: Traffic) -> Served:
    """Of a load with a stated number of requests."""
    assert traffic.count is not None
    drawn = _drawn_for(replica, traffic, traffic.count, audience_of(replica, traffic), traffic.load.rate)
    is_long = traffic.count > LONG_RUN_REQUESTS and not traffic.load.concurrency
    requests = RequestStream(drawn) if is_long else drawn.requests()
    return Served(requests, serve(pools_of(replica), traffic, requests, traffic.load.concurrency), requests)


def run_brief(replica: Replica, traffic: Traffic, rate: float, count: int = STEADY_REQUESTS) -> Served:
    """The middle of a run with that many requests for each of the few replicas that stand for all."""
    decode, prefill = pools = pools_of(replica)
    alike = gcd(decode.replicas, pools.entry.replicas)
    shares_text = traffic.has_prefixes or traffic.load.prefix_tokens
    if prefill and alike < decode.replicas and routing_of(replica, traffic) == "random" and not shares_text:
        return _run_one_decoder(decode, prefill, traffic, rate, count)
    simulated = 1 if routing_of(replica, traffic) == "random" else min(alike, _MOST_ROUTED_REPLICAS)
    copies = alike / simulated
    count = min(count * simulated * (1 if traffic.generates else _LONGER_IN_ONE_PASS), _MOST_STEADY_REQUESTS)
    if traffic.listed.sharing:  # a cache takes long to warm
        count = max(count, min(int(len(traffic.listed) / copies), _LONGER_WITH_PREFIXES * count, _MOST_STEADY_REQUESTS))
    audience = audience_of(replica, traffic, copies)
    wanted = ceil(seconds_to_warm(replica, traffic, audience.token_seconds) * rate / copies / _WARM_UP_SHARE)
    count = max(count, min(wanted, MOST_WARMING_REQUESTS * simulated, _MOST_STEADY_REQUESTS))
    requests = requests_for(replica, traffic, count, audience, rate / copies)

    def fewer(pool: Pool) -> Pool:
        return pool._replace(replicas=pool.replicas // alike * simulated)

    schedulers = serve(Pools(fewer(decode), prefill and fewer(prefill)), traffic, requests)
    steady = requests[round(count * _WARM_UP_SHARE) : round(count * (1 - _COOL_DOWN_SHARE))]
    return Served(steady, schedulers, requests, copies, rate, is_cold=wanted > 2 * count)


def _run_one_decoder(decode: Pool, prefill: Pool, traffic: Traffic, rate: float, count: int) -> Served:
    """With the few replicas that prefill for it. Their other requests decode elsewhere, so here they end at once."""
    replica, feeding = decode.replica, ceil(prefill.replicas / decode.replicas)
    own_share = prefill.replicas / (feeding * decode.replicas)
    total = min(ceil(count / max(own_share, _LEAST_OWN_SHARE)), _MOST_STEADY_REQUESTS)
    requests = requests_for(replica, traffic, total, audience_of(replica, traffic), rate * feeding / prefill.replicas)
    is_own = (np.random.default_rng(traffic.load.seed).permutation(total) < ceil(own_share * total)).tolist()
    for request, own in zip(requests, is_own, strict=True):
        if not own:
            request.output = 1
    schedulers = serve(Pools(decode._replace(replicas=1), prefill._replace(replicas=feeding)), traffic, requests)
    sent = list(compress(requests, is_own))
    steady = sent[round(len(sent) * _WARM_UP_SHARE) : ceil(len(sent) * (1 - _COOL_DOWN_SHARE))]
    return Served(steady, schedulers, sent, decode.replicas, rate)


def seconds_to_warm(replica: Replica, traffic: Traffic, token_seconds: float) -> float:
    """The seconds until a replica has seen an earlier turn of most conversations that it ever would."""
    if traffic.turns == 1:
        return 0.0
    entry = pools_of(replica).entry
    caches = entry.schedulers * entry.replica.policy.dp_attention_size
    gaps = 3 if routing_of(replica, traffic) == "prefix" else min(3 * caches, max(traffic.turns, 3))
    return gaps * (traffic.pause_seconds + traffic.mean_output * token_seconds)


def run_steady(replica: Replica, traffic: Traffic, rate: float, least: int = STEADY_REQUESTS) -> Served:
    """A run that is many times longer than a request, or than a conversation's answers."""
    count = least
    while True:
        served = run_brief(replica, traffic, rate, count)
        busy_seconds = float(latencies(served).e2el.mean()) * max(traffic.turns / 3, 1)
        in_flight = rate / served.copies * busy_seconds
        if len(served.sent) >= min(10 * in_flight, _MOST_STEADY_REQUESTS) or count >= _MOST_STEADY_REQUESTS:
            return served
        count = max(ceil(15 * in_flight * count / len(served.sent)), count + 1)
