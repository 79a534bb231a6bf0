"""One replica of a model on a device, with every setting resolved."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache

from runcast.base.errors import RuncastError
from runcast.base.units import format_bytes
from runcast.hardware.cluster import Wiring
from runcast.hardware.device import Device
from runcast.jobs.serving.deployment import devices_of
from runcast.jobs.serving.paged_cache import CacheShape, StepLimits, cache_shape, state_blocks
from runcast.jobs.serving.scheduler import Policy
from runcast.jobs.serving.served_model import ServedModel, served_model
from runcast.jobs.serving.step_costs import StepCosts
from runcast.jobs.serving.step_tables import Spread, StepTables, step_tables
from runcast.runtimes.kernels import DTYPE_BYTES
from runcast.runtimes.layout import Layout
from runcast.runtimes.passes.quantize import checkpoint_cache_dtype
from runcast.runtimes.server_settings import ServerSettings
from runcast.runtimes.serving_facts import ServingFacts
from runcast.runtimes.serving_fit import Intervals
from runcast.runtimes.target import Target
from runcast.step.costs.choosing import cost_model_for
from runcast.step.job import Job
from runcast.trace.trace import Trace


@dataclass(frozen=True, eq=False)
class Replica:
    job: Job
    policy: Policy
    cache: CacheShape
    costs: StepCosts
    max_model_len: int | None
    kv_cache_dtype: str  # "auto" is the model's own type
    intervals: Intervals
    notes: tuple[str, ...]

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

    def with_replicas(self, dp: int) -> "Replica":
        return replace(self, job=self.job.changed(dp=dp))

    @property
    def formats(self) -> tuple[str, ...]:
        options, cache = self.trace.options, self.kv_cache_dtype
        weights = [f"{options.quantize} weights"] * bool(options.quantize)
        return options.compute_dtype, *weights, *[f"{cache} cache"] * (cache != "auto")

    @property
    def what_if(self) -> str | None:
        """How the weights are taken to be stored, if the checkpoint has them otherwise."""
        kind = self.trace.options.quantize
        return None if any(each.quantized == kind for each in self.trace.parameters) else kind

    def longest_cached(self, share: float = 1.0) -> int | None:
        """The longest request that this share of the cache holds, if the context is longer."""
        lengths = range(1, (self.max_model_len or 0) + 1)
        longest = bisect_right(lengths, share * self.cache.capacity_bytes, key=self.cache.bytes_of)
        return longest if longest < len(lengths) else None

    def slowed(self, factor: float) -> "Replica":
        old = self.costs
        costs = StepCosts(
            old.tables,
            old.engine,
            dp_attention_size=old.dp_attention_size,
            drafts=old.drafts,
            slowdown=old.slowdown * factor,
        )
        return replace(self, costs=costs)

    def check_fits(self, prompt: int, output: int) -> None:
        check_context(self.job, prompt, output)
        needed = _step_tokens_needed(self.costs.engine.facts, prompt, output)
        if needed > self.policy.max_tokens:
            raise RuncastError(
                f"{_asked(prompt, output)} is longer than a step of {self.policy.max_tokens:,} tokens, which "
                f"{self.job.runtime.name} refuses without chunked prefill. Turn enable_chunked_prefill on, or raise "
                f"max_num_batched_tokens to {needed:,}."
            )
        if (size := self.cache.bytes_of(prompt + output + 2 * self.policy.width)) > self.cache.capacity_bytes:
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


def model_on(job: Job, tp: int) -> ServedModel:
    device = job.device
    if device.calibration is not None and device.architecture == "cpu":
        raise RuncastError(f"{device.name} is a CPU, and only GPU engines are simulated. Use predict.")
    return served_model(job.trace, cost_model_for(device).targeting(Target(job.runtime, Layout(tp=tp))))


def replica_of(job: Job) -> Replica:
    trace, device, settings = job.trace, job.device, job.server
    if trace.max_context and (settings.max_model_len or 0) > trace.max_context:
        raise RuncastError(f"max_model_len is past {trace.name}'s limit of {trace.max_context:,} tokens.")
    engine = job.engine.facts
    spread = Spread(job.layout.tp, job.layout.pp, job.layout.ep)
    model = model_on(job, spread.tp)
    experts = [each.routed.groups for each in model.launches if each.routed]
    if spread.ep > 1 and (not experts or min(experts) % spread.ep):
        raise RuncastError(f"ep={spread.ep} does not divide the {min(experts, default=0)} experts of {trace.name}.")
    if spread.pp > len(model.blocks):
        raise RuncastError(f"pp={spread.pp} is more than the {len(model.blocks)} attention layers of {trace.name}.")

    drafts, rate = settings.num_speculative_tokens or 0, settings.acceptance_rate or 0
    limits = _step_limits(job)
    notes = list(model.notes)
    cache_dtype = settings.kv_cache_dtype
    if cache_dtype == "auto" and engine.reads_cache_dtype and (asked := checkpoint_cache_dtype(trace)):
        cache_dtype = asked
        notes.append(f"The cache is in {asked}, as the checkpoint asks.")
    own_bytes = DTYPE_BYTES[trace.options.compute_dtype]
    cache_share = DTYPE_BYTES.get(cache_dtype.partition("-")[0], own_bytes) / own_bytes
    cache = cache_shape(model, spread, job.engine, device, cache_share, limits)
    if cache.capacity_bytes <= 0:
        raise RuncastError(
            f"{format_bytes(cache.weights_bytes)} of weights and steps of {limits.tokens:,} tokens leave no room for a "
            f"cache on {device.name}, which has {format_bytes(device.memory_bytes)}. {_more_memory(engine)}, or "
            "quantize the weights."
        )
    if engine.needs_state_blocks and model.state_layers:
        requests = _requests_with_states(model, cache, settings, limits.requests)
        if requests < limits.requests:
            notes.append(
                f"max_num_seqs is {requests:,}, as many requests as the cache has recurrent states for. Start vLLM so, "
                f"since it may refuse its default of {limits.requests:,}."
            )
            limits = limits._replace(requests=requests)
            cache = cache_shape(model, spread, job.engine, device, cache_share, limits)
    policy = Policy(
        max_tokens=limits.tokens,
        max_requests=limits.requests,
        chunked=engine.chunked_prefill,
        mixed_batches=engine.mixed_batches,
        reserve_full_kv=engine.reserve_full_kv,
        async_scheduling=engine.async_scheduling,
        max_waiting_steps=engine.max_waiting_steps,
        prefix_caching=engine.prefix_caching,
        width=1 + drafts,
        gain=sum(rate**accepted for accepted in range(1 + drafts)),
        dp_attention_size=spread.dp_attention_size,
    )
    tables = _tables(model, device, job.wiring, spread, cache_share)
    costs = StepCosts(tables, job.engine, dp_attention_size=spread.dp_attention_size, drafts=drafts)
    notes += tables.notes
    intervals = job.engine.intervals
    if unmeasured := _unmeasured(job, model):
        notes.append(f"No measured run checks {' or '.join(unmeasured)}, so the intervals are twice as wide.")
        intervals = {name: [end**2 for end in ends] for name, ends in intervals.items()}
    if job.engine.is_newer_than_known:
        notes.append(f"The defaults are those of {job.runtime.name} {job.engine.server.newest_release}.")
    replica = Replica(job, policy, cache, costs, limits.context, cache_dtype, intervals, ())
    if engine.needs_room_for_context and (longest := replica.longest_cached()):
        notes.append(
            f"vLLM starts only with a max_model_len that its cache holds, which is up to about {longest:,} tokens."
        )
    return replace(replica, notes=tuple(notes))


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
    blocks = state_blocks(model, cache)
    if not settings.max_num_seqs:
        return max(1, min(requests, blocks.total // blocks.per_request))
    if requests > blocks.total and not settings.enforce_eager:
        raise RuncastError(
            f"vLLM does not start with max_num_seqs of {requests:,}, since its cache has about {blocks.total:,} blocks "
            f"for recurrent states. Leave max_num_seqs out, or make it {max(1, blocks.total // blocks.per_request):,}."
        )
    return requests


def _unmeasured(job: Job, model: ServedModel) -> list[str]:
    layout, settings, node = job.layout, job.server, job.cluster.node_devices
    used = {
        "pipelines": layout.pp > 1,
        "layers that span nodes": max(layout.tp, layout.ep) > node,
        "speculative decoding": settings.num_speculative_tokens,
        "prefill on separate devices": settings.prefill_replicas,
        "the speed of latent attention": any(each.decode.kv_heads != each.prefill.kv_heads for each in model.attention),
        "recurrent layers": model.state_layers,
    }
    return [name for name, is_used in used.items() if is_used]


@lru_cache(maxsize=256)
def _tables(model: ServedModel, device: Device, wiring: Wiring, spread: Spread, share: float) -> StepTables:
    return step_tables(model, cost_model_for(device, wiring), spread, share)
