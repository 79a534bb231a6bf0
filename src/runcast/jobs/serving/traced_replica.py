"""A replica of an embedder, a reranker or a classifier, or of a model with an encoder, such as speech to text."""

from dataclasses import dataclass
from math import ceil
from typing import cast

from runcast.base.errors import RuncastError
from runcast.base.units import format_apart, format_bytes
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.request_files import MAX_TOKENS
from runcast.jobs.serving.scheduler import Policy
from runcast.jobs.serving.step_table import StepTable
from runcast.jobs.serving.traced_steps import (
    Batches,
    TracedSteps,
    fits,
    lengths_between,
    priced_batches,
    takes_text,
)
from runcast.jobs.serving.traffic import Traffic
from runcast.runtimes.caching_allocator import ALLOCATOR
from runcast.runtimes.server_settings import ServerSettings
from runcast.runtimes.serving_fit import Intervals
from runcast.step.caveats import caveats
from runcast.step.job import Job
from runcast.step.kv_cache import CacheShape
from runcast.step.serving import widened
from runcast.step.step import Step

USUAL_BATCH = 32  # where no engine has a default
_SETTINGS = ("routing", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "max_queue_delay_seconds")
_OF_A_TRACE = ("Shapes are rescaled", "Peak memory assumes", "decode steps were traced")  # notes on no step of a load


@dataclass(frozen=True, eq=False)
class TracedReplica(Replica):
    """Its `table` is a `TracedSteps`."""

    def front_end_seconds(self, prompt_tokens: int) -> float:
        return 0.0

    def check_fits(self, prompt: int, output: int) -> None:
        """The longest request was priced as the replica was made."""


def check_settings(job: Job) -> None:
    """Refuses what only an engine's own steps can do."""
    generates, name = job.workload.mode == "generate", job.trace.name
    kind = "has an encoder" if generates else "does not generate"
    unchanged = vars(ServerSettings())
    changed = [setting for setting, value in vars(job.server).items() if value != unchanged[setting]]
    refused = [each for each in changed if each not in _SETTINGS or (generates and each == "max_queue_delay_seconds")]
    refused += [axis for axis in ("pp", "ep") if getattr(job.layout, axis) > 1]
    if refused:
        raise RuncastError(f"{name} {kind}, so it is simulated without {refused[0]}. Leave that out.")


def traced_replica(job: Job, traffic: Traffic) -> TracedReplica:
    is_text, (longest, _) = takes_text(job.trace), traffic.longest
    policy = _policy(job, longest, is_text=is_text)
    lengths = lengths_between(traffic.shortest_prompt, longest) if "input_tokens" in traffic.lengths else [longest]
    batches = [
        priced_batches(_at_length(job, traffic, length), _largest_batch(policy, length, traffic)) for length in lengths
    ]
    largest = batches[-1].largest
    if not fits(largest):
        needed, held = format_apart(format_bytes, ALLOCATOR.needed_bytes(largest.memory), job.device.memory_bytes)
        raise RuncastError(
            f"{job.trace.name} needs {needed} for one request, and {job.device.name} has {held}. "
            "Raise tp, or use a smaller type."
        )
    notes = [_what_is_counted(job, traffic, is_text=is_text)]
    if not traffic.generates and any(each.is_cut for each in batches):
        policy = _within_memory(policy, lengths, batches, is_text=is_text)
        limit = f"{policy.max_tokens:,} tokens" if is_text else f"{policy.max_requests:,} requests"
        notes.insert(0, f"Batches are held to {limit}, since twice that does not fit the memory.")
    notes += [note for note in caveats(largest) if not any(words in note for words in _OF_A_TRACE)]
    steps = TracedSteps(lengths, batches, round(traffic.mean_output), pads=not job.runtime.server)
    return TracedReplica(
        job=job.without_model(),
        policy=policy,
        cache=_cache(largest, traffic),
        table=cast(StepTable, steps),
        max_model_len=None,
        kv_cache_dtype="auto",
        intervals=_intervals(largest),
        notes=tuple(notes),
    )


def _at_length(job: Job, traffic: Traffic, length: int) -> Job:
    """A decoder's own attention is priced for an answer of the mean length."""
    if "input_tokens" in traffic.lengths and set(job.trace.options.lengths) != {length}:
        job = job.changed(seq=length)
    if traffic.generates and not job.source.is_fixed:
        job = job.changed(new_tokens=max(round(traffic.mean_output), 2))
    return job


def _policy(job: Job, longest: int, *, is_text: bool) -> Policy:
    """An engine limits the tokens of a step, and counts an encoder's positions among them."""
    settings, tokens, requests = job.server, MAX_TOKENS, USUAL_BATCH
    if job.runtime.server and (is_text or job.workload.mode == "generate"):
        tokens, requests = max(job.engine.facts.max_num_batched_tokens, longest), job.engine.facts.max_num_seqs
    tokens, requests = settings.max_num_batched_tokens or tokens, settings.max_num_seqs or requests
    if longest > tokens:
        raise RuncastError(f"a request of {longest:,} tokens is longer than max_num_batched_tokens of {tokens:,}.")
    return Policy(tokens, requests, chunked=False, mixed_batches=False, reserve_full_kv=True, prefix_caching=False)


def _largest_batch(policy: Policy, length: int, traffic: Traffic) -> int:
    if traffic.generates:  # all that run decode together
        return min(policy.max_requests, MAX_TOKENS // length)
    return min(policy.max_requests, ceil(policy.max_tokens / length), MAX_TOKENS // length)


def _within_memory(policy: Policy, lengths: list[int], batches: list[Batches], *, is_text: bool) -> Policy:
    cut = [(each.sizes[-1], length) for length, each in zip(lengths, batches, strict=True) if each.is_cut]
    if is_text:
        return policy._replace(max_tokens=max(min(size * length for size, length in cut), lengths[-1]))
    return policy._replace(max_requests=min(size for size, _ in cut))


def _cache(largest: Step, traffic: Traffic) -> CacheShape:
    """A decoder keeps the keys of the encoder's output as it does those of its own tokens."""
    memory, options = largest.memory, largest.trace.options
    if not (traffic.generates and memory.kv_cache_bytes):
        return CacheShape(1.0, (), weights_bytes=memory.weights_bytes)
    tokens = (options.batch or 1) * (traffic.longest[0] + (options.new_tokens or 0))
    usable_bytes = (largest.job.server.gpu_memory_utilization or 1) * largest.job.device.memory_bytes
    capacity_bytes = usable_bytes - ALLOCATOR.needed_bytes(memory) + memory.kv_cache_bytes
    return CacheShape(capacity_bytes, ((memory.kv_cache_bytes / tokens, 0),), weights_bytes=memory.weights_bytes)


def _intervals(step: Step) -> Intervals:
    """Those of a single step, and wider, since no measured run checks these models under load."""
    low, high = widened(step.interval())
    return {"ttft": [low, high], "tpot": [low, high], "e2el": [low, high], "throughput": [1 / high, 1 / low]}


def _what_is_counted(job: Job, traffic: Traffic, *, is_text: bool) -> str:
    preparing = "tokenising" if is_text else "decoding and resizing its input"
    counted = f"No measured server checks such a model. A request's time leaves out the network and {preparing}."
    if traffic.generates and not is_text:
        return f"{counted} Each request is one input of the model's own size, such as 30 s of sound for Whisper."
    return counted
