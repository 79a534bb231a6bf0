"""The settings that a load needs, where an engine's defaults would refuse it and the user has left them open."""

from contextlib import suppress
from dataclasses import replace

from runcast.base.errors import RuncastError
from runcast.jobs.serving.deployment import prefill_job
from runcast.jobs.serving.replica import Replica, replica_of
from runcast.jobs.serving.traffic import Traffic
from runcast.runtimes.serving_facts import GIB
from runcast.step.job import Job

_MOST_MEMORY_SHARE = 0.95
_LEAST_CACHE_SHARE = 0.75  # that larger graphs must leave of a cache
_LEAST_SPARE_BYTES = 4 * GIB  # outside the engine's share, for its graphs and what it does not count


def replica_for(job: Job, traffic: Traffic) -> Replica:
    """Its first notes say what was changed. Raises the RuncastError of the defaults if nothing helps."""
    replica = _pool_replica(job, traffic)
    if (prefilling := prefill_job(job)) is None:
        return replica
    replica = only_decoding(replica)
    try:
        prefill = _pool_replica(prefilling, traffic)
    except RuncastError as error:
        raise RuncastError(f"on the replicas that prefill, {error}") from error
    return replica.with_prefill(prefill)


def only_decoding(replica: Replica) -> Replica:
    """Its full batch gets a CUDA graph, since a large batch is what a pool that only decodes is for."""
    job, policy = replica.job, replica.policy
    is_set = job.server.enforce_eager or job.server.max_cudagraph_capture_size
    tokens = policy.max_requests * policy.decode_tokens
    if is_set or not 0 < job.engine.facts.decode_graph_tokens < tokens:
        return replica
    note = f"Start the replicas that decode with CUDA graphs for steps of up to {tokens:,} tokens."
    try:
        graphed = replica_of(job.changed(max_cudagraph_capture_size=tokens))
    except RuncastError:  # the graphs leave no room for a cache
        return replica
    if graphed.cache.capacity_bytes < _LEAST_CACHE_SHARE * replica.cache.capacity_bytes:
        return replica
    return replace(graphed, notes=(note, *replica.notes), slowdown=replica.slowdown)


def deployed(job: Job) -> Replica:
    """With no setting changed."""
    replica, prefilling = replica_of(job), prefill_job(job)
    return only_decoding(replica).with_prefill(replica_of(prefilling)) if prefilling else replica


def _pool_replica(job: Job, traffic: Traffic) -> Replica:
    job, notes = _with_room_for_prompts(job, traffic)
    try:
        return _checked(job, traffic, notes)
    except RuncastError:
        share = round(min(_MOST_MEMORY_SHARE, 1 - _LEAST_SPARE_BYTES / job.device.memory_bytes), 2)
        if job.server.gpu_memory_utilization is None and share > (job.engine.facts.gpu_memory_utilization or 0):
            note = f"Start {job.runtime.name} with gpu_memory_utilization of {share}, since its default is too little."
            with suppress(RuncastError):
                return _checked(job.changed(gpu_memory_utilization=share), traffic, (*notes, note))
        raise


def _checked(job: Job, traffic: Traffic, notes: tuple[str, ...]) -> Replica:
    replica = replica_of(job)
    replica.check_fits(*traffic.longest)
    return replace(replica, notes=(*notes, *replica.notes))


def _with_room_for_prompts(job: Job, traffic: Traffic) -> tuple[Job, tuple[str, ...]]:
    """Without chunked prefill, a step must hold a whole prompt."""
    facts, settings, (prompt, _) = job.engine.facts, job.server, traffic.longest
    if facts.chunked_prefill or settings.enable_chunked_prefill is not None:
        return job, ()
    if not (facts.refuses_long_prompts or facts.budget_covers_context):
        return job, ()
    if not settings.max_num_batched_tokens:
        if facts.budget_covers_context or prompt <= facts.max_num_batched_tokens:
            return job, ()
        note = f"Start {job.runtime.name} with max_num_batched_tokens of {prompt:,}, since a step must hold a prompt."
        return job.changed(max_num_batched_tokens=prompt), (note,)
    needed = (settings.max_model_len or job.trace.max_context or 0) if facts.budget_covers_context else prompt
    if needed <= settings.max_num_batched_tokens:
        return job, ()
    note = f"Start {job.runtime.name} with chunked prefill, since it otherwise needs steps of {needed:,} tokens."
    return job.changed(enable_chunked_prefill=True), (note,)
