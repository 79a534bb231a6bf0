"""The replicas that a plan for a rate may choose from."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runcast.base.errors import RuncastError
from runcast.jobs.planning.serving_options import ServingSearch
from runcast.jobs.serving.replica import Replica, replica_of
from runcast.jobs.serving.traffic import Traffic
from runcast.runtimes.layout import Layout
from runcast.runtimes.routed_experts import LOW_LATENCY_TOKENS, dispatches_tokens
from runcast.step.job import Job
from runcast.step.serving import cache_dtype_of, model_on

# The devices of one replica, or of replicas that share experts. The last is a rack.
GROUP_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 72)
_MAX_TP = 8
_MOST_REDUNDANT_SHARE = 1 / 8  # of the experts, copied to fill a part of a rack. DeepSeek add 32 to V3's 256
_DRAFT_TOKENS = (1, 3)
# Tried where the user has left them open.
_STEP_LIMITS = (
    {"max_num_batched_tokens": 2048},
    {"max_num_batched_tokens": 8192, "max_num_seqs": 1024},
    {"max_num_batched_tokens": 16384},
)
# Engines' kernels for an fp8 cache, and for sending tokens straight to their experts, leave these out.
_WITHOUT_FP8_CACHE = ("pascal", "volta", "turing")
_WITHOUT_DISPATCH = (*_WITHOUT_FP8_CACHE, "ampere", "ampere-rtx", "ada", "blackwell-rtx")
_FAST_LINKS = ("nvlink", "infinity-fabric")


def variants(job: Job, search: ServingSearch) -> list[Job]:
    """The job as it was asked for, and then with each kind of cache and of speculation that may be tried."""
    caches: list[dict[str, Any]] = [{}]
    if search.try_fp8_cache and cache_dtype_of(job) == "auto" and job.device.architecture not in _WITHOUT_FP8_CACHE:
        caches.append({"kv_cache_dtype": "fp8"})
    drafts: list[dict[str, Any]] = [{}]
    if may_speculate(job, search):
        drafts += [
            {"num_speculative_tokens": tokens, "acceptance_rate": search.draft_acceptance} for tokens in _DRAFT_TOKENS
        ]
    return [job.changed(**cache, **draft) for cache in caches for draft in drafts]


def may_speculate(job: Job, search: ServingSearch) -> bool:
    """By default, only where a draft model is known to exist."""
    if job.server.num_speculative_tokens or not job.engine.facts.serves_at_scale:
        return False
    if search.try_speculation is not None:
        return search.try_speculation
    return job.trace.checkpoint.has_draft_layers or search.draft_acceptance is not None


def may_separate(job: Job, search: ServingSearch) -> bool:
    """By default, only on devices that come with a network for caches, or where the user has named one."""
    if search.separate_prefill and not job.engine.facts.serves_at_scale:
        raise RuncastError(
            f"separate pools are not planned for {job.runtime.name} {job.engine.version or ''}".strip() + "."
        )
    if search.separate_prefill is not None:
        return search.separate_prefill
    return job.engine.facts.serves_at_scale and _has_fast_network(job)


def _has_fast_network(job: Job) -> bool:
    return bool(job.wiring.network or (job.device.link in _FAST_LINKS and job.device.network_bytes_per_second))


def tensor_layouts(job: Job, size: int) -> list[Layout]:
    """Of one replica on that many devices. A pipeline goes on where a node ends, or the heads divide no further."""
    if size & (size - 1):
        return []
    tp = max(each for each in _tensor_sizes(job, size))
    model, pp = model_on(job, tp), size // tp
    if pp > len(model.blocks):
        return []
    spreads_experts = tp > 1 and model.experts and model.experts % tp == 0
    return [Layout(tp=tp, pp=pp, ep=ep) for ep in ((1, tp) if spreads_experts else (1,))]


def shared_expert_layouts(job: Job, size: int) -> Iterator[Layout]:
    """Data-parallel attention: replicas on that many devices in all, which share the experts. Least tp first."""
    experts = model_on(job, 1).experts
    if experts < size or not job.engine.facts.serves_at_scale:
        return
    spans_network = job.cluster.tier_of(size).fabric == "network"
    if spans_network and not _has_fast_network(job):
        return
    redundant = -experts % size
    if redundant and (spans_network or redundant > _MOST_REDUNDANT_SHARE * experts):
        return
    for tp in _tensor_sizes(job, size // 2):
        layout = Layout(tp=tp, ep=size, dp=size // tp)
        can_dispatch = job.device.link in _FAST_LINKS and job.device.architecture not in _WITHOUT_DISPATCH
        if can_dispatch or not dispatches_tokens(model_on(job, tp), layout):
            yield layout


def _tensor_sizes(job: Job, most: int) -> Iterator[int]:
    for tp in GROUP_SIZES:
        if tp <= min(most, _MAX_TP, job.cluster.node_devices):
            with suppress(RuncastError):
                model_on(job, tp)
                yield tp


def planned_replica(job: Job, layout: Layout, traffic: Traffic) -> Replica:
    """Raises RuncastError if it cannot serve the load."""
    job = job.changed(tp=layout.tp, pp=layout.pp, ep=layout.ep, dp=layout.dp)
    facts, settings = job.engine.facts, job.server
    if not (facts.chunked_prefill or settings.max_num_batched_tokens):
        # A step need only hold the longest request of this load, or of the context that the user has set.
        longest = settings.max_model_len or sum(traffic.longest)
        job = job.changed(max_num_batched_tokens=max(facts.max_num_batched_tokens, longest))
    replica = replica_of(job)
    if not settings.max_num_seqs and dispatches_tokens(model_on(job, layout.tp), layout):
        # The buffers of the exchange for decoding are made for the largest batch.
        requests = LOW_LATENCY_TOKENS // replica.policy.decode_tokens
        if requests < replica.policy.max_requests:
            replica = replica_of(job.changed(max_num_seqs=requests))
    replica.check_fits(*traffic.longest)
    return replica


def with_other_limits(job: Job, replica: Replica, traffic: Traffic) -> Iterator[Replica]:
    """The replica that was planned for the job, with other limits on a step."""
    layout, tried = replica.job.layout, {replica.policy}
    # The cache for recurrent states, or the exchange, then decides how many requests a step may have.
    has_fixed_requests = model_on(job, layout.tp).state_layers or replica.job.server.max_num_seqs
    for limits in _STEP_LIMITS:
        if has_fixed_requests:
            limits = {"max_num_batched_tokens": limits["max_num_batched_tokens"]}
        if any(getattr(job.server, name) is not None for name in limits):
            continue
        try:
            other = planned_replica(job.changed(**limits), layout, traffic)
        except RuncastError:  # larger steps may leave too little cache
            continue
        if other.policy not in tried:
            tried.add(other.policy)
            yield other
