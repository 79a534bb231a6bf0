"""One replica of a model on a device, with every setting resolved."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache

from runcast.base.errors import RuncastError
from runcast.base.units import format_bytes
from runcast.hardware.device import Device
from runcast.jobs.serving.deployment import devices_of
from runcast.jobs.serving.scheduler import Policy, StepSeconds
from runcast.jobs.serving.step_table import StepTable
from runcast.runtimes.served_model import ServedModel
from runcast.runtimes.served_replica import Serving
from runcast.runtimes.server_settings import PREFILL_POOL, ServerSettings
from runcast.runtimes.serving_facts import ServingFacts
from runcast.runtimes.serving_fit import Intervals
from runcast.step.job import Job
from runcast.step.kv_cache import CacheShape, StepLimits, cache_shape, memory_sum, state_blocks
from runcast.step.serving import cache_dtype_of, engine_intervals, engine_notes, serving_of, widened
from runcast.trace.trace import Trace

# Jobs that differ only in these settings share a table of steps.
_NOT_IN_A_STEP = dict.fromkeys(
    (
        *("max_num_seqs", "max_num_batched_tokens", "max_model_len", "gpu_memory_utilization"),
        *("routing", "cpu_cache", "max_queue_delay_seconds", *PREFILL_POOL),
    )
)
_table = lru_cache(maxsize=16)(StepTable)


@dataclass(frozen=True, eq=False)
class Replica:
    job: Job
    policy: Policy
    cache: CacheShape
    table: StepTable
    max_model_len: int | None
    kv_cache_dtype: str  # "auto" is the model's own type
    intervals: Intervals
    notes: tuple[str, ...] = ()
    slowdown: float = 1.0  # on every time
    prefill: "Replica | None" = None  # one of those that only prefill for it

    @property
    def trace(self) -> Trace:
        return self.job.trace

    @property
    def device(self) -> Device:
        return self.job.device

    @property
    def devices(self) -> int:
        """Of all the replicas of its job."""
        return devices_of(self.job.layout, self.job.server)

    @property
    def groups(self) -> int:
        """The replicas of its pool, where those that step together count as one."""
        return self.job.layout.dp // self.job.layout.dp_attention_size

    @property
    def group_devices(self) -> int:
        return self.job.layout.devices // self.groups

    def with_groups(self, groups: int) -> "Replica":
        return replace(self, job=self.job.changed(dp=groups * self.job.layout.dp_attention_size))

    def with_prefill(self, prefill: "Replica") -> "Replica":
        """With those replicas to prefill for it."""
        layout = prefill.job.layout
        job = self.job.changed(
            prefill_replicas=layout.dp,
            prefill_tp=layout.tp,
            prefill_pp=layout.pp,
            prefill_ep=layout.ep,
            prefill_max_num_seqs=prefill.policy.max_requests,
            prefill_max_num_batched_tokens=prefill.policy.max_tokens,
        )
        own_notes = (f"On the replicas that prefill: {note}" for note in prefill.notes if note not in self.notes)
        notes = tuple(dict.fromkeys((*self.notes, *own_notes)))
        # The first token also waits for a router and for the pools to find each other.
        intervals = {**self.intervals, "ttft": widened(prefill.intervals["ttft"])}
        return replace(self, job=job, prefill=prefill, intervals=intervals, notes=notes)

    @property
    def formats(self) -> tuple[str, ...]:
        options = self.trace.options
        formats = [options.compute_dtype]
        if options.quantize:
            formats.append(f"{options.quantize} weights")
        if self.kv_cache_dtype != "auto":
            formats.append(f"{self.kv_cache_dtype} cache")
        return tuple(formats)

    def longest_cached(self, share: float = 1.0) -> int | None:
        """The longest request that this share of the cache holds, if the context is longer."""
        lengths = range(1, (self.max_model_len or 0) + 1)
        longest = bisect_right(lengths, share * self.cache.capacity_bytes, key=self.cache.bytes_of)
        return longest if longest < len(lengths) else None

    def slowed(self, factor: float) -> "Replica":
        return replace(self, slowdown=self.slowdown * factor, prefill=self.prefill and self.prefill.slowed(factor))

    @property
    def step_seconds(self) -> StepSeconds:
        seconds, slowdown = self.table.seconds, self.slowdown
        if slowdown == 1:
            return seconds
        return lambda decoding, context, chunks: slowdown * seconds(decoding, context, chunks)

    def front_end_seconds(self, prompt_tokens: int) -> float:
        """From a request's arrival until the scheduler has it."""
        fitted = self.job.engine.fitted
        return self.slowdown * (fitted["request_ms"] * 1e-3 + fitted["prompt_token_us"] * 1e-6 * prompt_tokens)

    def check_fits(self, prompt: int, output: int) -> None:
        check_context(self.job, prompt, output)
        needed = _step_tokens_needed(self.job.engine.facts, prompt, output)
        if needed > self.policy.max_tokens:
            raise RuncastError(
                f"{_asked(prompt, output)} is longer than a step of {self.policy.max_tokens:,} tokens, which "
                f"{self.job.runtime.name} refuses without chunked prefill. Turn enable_chunked_prefill on, or raise "
                f"max_num_batched_tokens to {needed:,}."
            )
        if (size := self.cache.bytes_of(prompt + output + 2 * self.policy.decode_tokens)) > self.cache.capacity_bytes:
            raise RuncastError(
                f"{_asked(prompt, output)} needs {format_bytes(size)} of cache, and {self.device.name} has "
                f"{format_bytes(self.cache.capacity_bytes)}. {_more_memory(self.job.engine.facts)}, or use an fp8 "
                "cache."
            )


def check_context(job: Job, prompt: int, output: int) -> None:
    if (limit := job.server.max_model_len or job.trace.max_context) and prompt + output > limit:
        name = "max_model_len" if job.server.max_model_len else "the model's context"
        raise RuncastError(f"{_asked(prompt, output)} is longer than {name} of {limit:,} tokens.")


def _step_tokens_needed(engine: ServingFacts, prompt: int, output: int) -> int:
    """The smallest token budget under which the engine takes such a request."""
    if engine.chunked_prefill:
        return 1
    if engine.budget_covers_context:
        return prompt + output
    return prompt if engine.refuses_long_prompts else 1


def _more_memory(engine: ServingFacts) -> str:
    return "Raise tp" if engine.gpu_memory_utilization == 1 else "Raise tp or gpu_memory_utilization"


def _asked(prompt: int, output: int) -> str:
    return f"a request of {prompt:,} tokens with {output:,} new ones"


def replica_of(job: Job) -> Replica:
    """Of the pool that decodes. `needed_settings.replica_for` also gives it the replicas that prefill."""
    job = job.without_model()  # a simulation keeps its replica, and tables of steps are cached
    trace, facts = job.trace, job.engine.facts
    if trace.max_context and (job.server.max_model_len or 0) > trace.max_context:
        raise RuncastError(f"max_model_len is past {trace.name}'s limit of {trace.max_context:,} tokens.")
    serving, cache_dtype = serving_of(job), cache_dtype_of(job)
    model, notes = serving.model, list(serving.model.notes)
    if cache_dtype != job.server.kv_cache_dtype:
        notes.append(f"The cache is in {cache_dtype}, as the checkpoint asks.")
    limits = _step_limits(job)
    cache = _cache(job, serving, limits)
    if facts.needs_state_blocks and model.state_layers:
        requests = _requests_with_states(model, cache, job.server, limits.requests)
        if requests < limits.requests:
            notes.append(
                f"max_num_seqs is {requests:,}, as many requests as the cache has recurrent states for. Start vLLM so, "
                f"since it may refuse its default of {limits.requests:,}."
            )
            limits = limits._replace(requests=requests)
            cache = _cache(job, serving, limits)
    table = _table(job.changed(dp=job.layout.dp_attention_size, **_NOT_IN_A_STEP))
    notes += [*table.notes, *engine_notes(job, model)]
    replica = Replica(
        job, _policy(job, limits), cache, table, limits.context, cache_dtype, engine_intervals(job, model)
    )
    if facts.needs_room_for_context and (longest := replica.longest_cached()):
        notes.append(
            f"vLLM starts only with a max_model_len that its cache holds, which is up to about {longest:,} tokens."
        )
    return replace(replica, notes=tuple(notes))


def _cache(job: Job, serving: Serving, limits: StepLimits) -> CacheShape:
    cache, device = cache_shape(job, serving, limits), job.device
    if cache.capacity_bytes <= 0:
        assert cache.needs is not None
        raise RuncastError(
            f"there is no room for a cache on {device.name}: {memory_sum(job, cache.needs)}. "
            f"{_more_memory(job.engine.facts)}, or quantize the weights."
        )
    return cache


def _policy(job: Job, limits: StepLimits) -> Policy:
    facts = job.engine.facts
    drafts = job.server.num_speculative_tokens or 0
    return Policy(
        max_tokens=limits.tokens,
        max_requests=limits.requests,
        chunked=facts.chunked_prefill,
        mixed_batches=facts.mixed_batches,
        reserve_full_kv=facts.reserve_full_kv,
        async_scheduling=facts.async_scheduling,
        max_waiting_steps=facts.max_waiting_steps,
        prefix_caching=facts.prefix_caching,
        decode_tokens=1 + drafts,
        accepted_tokens=job.server.accepted_tokens,
        dp_attention_size=job.layout.dp_attention_size,
    )


def _step_limits(job: Job) -> StepLimits:
    trace, settings, engine = job.trace, job.server, job.engine.facts
    tokens = settings.max_num_batched_tokens or engine.max_num_batched_tokens
    context = settings.max_model_len or trace.max_context
    if engine.budget_covers_context and not engine.chunked_prefill and context and context > tokens:
        if not settings.max_num_batched_tokens:
            tokens = context
        elif not settings.max_model_len:
            context = tokens
        else:
            raise RuncastError(
                f"without chunked prefill, {job.runtime.name} needs max_num_batched_tokens of at least max_model_len, "
                f"which is {context:,}."
            )
    width = 1 + (settings.num_speculative_tokens or 0)
    if tokens < width:
        raise RuncastError("max_num_batched_tokens must be above num_speculative_tokens.")
    return StepLimits(tokens, min(settings.max_num_seqs or engine.max_num_seqs, tokens // width), context)


def _requests_with_states(model: ServedModel, cache: CacheShape, settings: ServerSettings, requests: int) -> int:
    """vLLM captures a graph for a full batch, in which each request needs a block for its recurrent state."""
    blocks = state_blocks(model, cache, settings.num_speculative_tokens or 0)
    if not settings.max_num_seqs:
        return max(1, min(requests, blocks.total // blocks.per_request))
    if requests > blocks.total and not settings.enforce_eager:
        raise RuncastError(
            f"vLLM does not start with max_num_seqs of {requests:,}, since its cache has about {blocks.total:,} blocks "
            f"for recurrent states. Leave max_num_seqs out, or make it {max(1, blocks.total // blocks.per_request):,}."
        )
    return requests
