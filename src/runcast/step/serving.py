"""How a job's serving engine takes its model, and which parts of that no measurement checks."""

from collections.abc import Sequence

from runcast.runtimes.kernels import DTYPE_BYTES
from runcast.runtimes.layout import Layout
from runcast.runtimes.parallel.expert_parallel import check_ep
from runcast.runtimes.passes.quantize import checkpoint_cache_dtype, is_as_stored
from runcast.runtimes.served_model import NotServable, ServedModel, served_model
from runcast.runtimes.served_replica import Serving
from runcast.runtimes.server_settings import USUAL_ACCEPTANCE
from runcast.runtimes.serving_facts import ExpertsLibraries
from runcast.runtimes.serving_fit import Intervals
from runcast.runtimes.target import Target
from runcast.step.costs.choosing import cost_model_for
from runcast.step.job import Job

_FLASH_2 = ("ampere", "ampere-rtx", "ada", "blackwell-rtx")
_WIDEST_HEAD = 256  # that FlashAttention and its kin take


def model_on(job: Job, tp: int) -> ServedModel:
    """Raises NotServable if the job's steps can only be priced as they were traced."""
    if job.device.architecture == "cpu":
        raise NotServable(f"{job.device.name} is a CPU, and only GPU engines are simulated. Use predict.")
    return served_model(job.trace, cost_model_for(job.device).targeting(Target(job.runtime, Layout(tp=tp))))


def serving_of(job: Job) -> Serving:
    layout, model = job.layout, model_on(job, job.layout.tp)
    check_ep(layout, model.name, has_experts=bool(model.experts))
    own_bytes = DTYPE_BYTES[job.trace.options.compute_dtype]
    has_flash_2 = job.device.architecture in _FLASH_2
    return Serving(
        model,
        Layout(tp=layout.tp, pp=layout.pp, ep=layout.ep, dp=layout.dp_attention_size),
        cache_share=DTYPE_BYTES.get(cache_dtype_of(job).partition("-")[0], own_bytes) / own_bytes,
        drafts=job.server.num_speculative_tokens or 0,
        pads_decodes=job.engine.facts.pads_decodes and has_flash_2 and not model.sinks,
        experts_libraries=_experts_libraries(job),
        copies_cache=not job.engine.facts.pages_cache,
        attention_library="triton" if _attends_in_triton(job, model) else "",
    )


def _experts_libraries(job: Job) -> ExpertsLibraries:
    """Blackwell's usual kernel for fp8 blocks is made for few tokens. Replicas that share experts run DeepGEMM's."""
    libraries = job.engine.facts.experts_libraries
    if job.device.architecture == "blackwell" and job.layout.dp_attention_size > 1:
        return libraries._replace(fp8_block="deepgemm")
    return libraries


def _attends_in_triton(job: Job, model: ServedModel) -> bool:
    """Engines fall back on it where their faster kernels do not take a layer. FlashAttention 2 takes no sinks."""
    if job.server.attention_backend == "triton":
        return True
    if any(layer.decode.head_dim > _WIDEST_HEAD and not layer.is_latent for layer in model.attention):
        return True
    return model.sinks and job.device.architecture in _FLASH_2


def cache_dtype_of(job: Job) -> str:
    """The type of its cache, or "auto" for the model's own."""
    facts, trace = job.engine.facts, job.trace
    if job.server.kv_cache_dtype != "auto" or not facts.reads_cache_dtype:
        return job.server.kv_cache_dtype
    if trace.options.quantize in facts.fp8_cache_formats and not is_as_stored(trace):
        return "fp8"
    return checkpoint_cache_dtype(trace) or "auto"


def interval_kind(job: Job, model: ServedModel) -> str:
    """The kind of deployment whose errors set this one's intervals."""
    if job.device.vendor != "nvidia":  # how fast they are depends far more on which kernels a release has tuned
        return "other vendors"
    return "experts" if model.experts else "dense"


def engine_intervals(job: Job, model: ServedModel) -> Intervals:
    """They are wider where something is unchecked."""
    intervals = job.engine.fit.intervals[interval_kind(job, model)]
    if not _unchecked(job, model):
        return intervals
    return {name: widened(ends) for name, ends in intervals.items()}


def widened(interval: Sequence[float]) -> list[float]:
    """Half as wide again, on a log scale."""
    return [end**1.5 for end in interval]


def engine_notes(job: Job, model: ServedModel) -> list[str]:
    notes = []
    if unchecked := _unchecked(job, model):
        notes.append(f"Too few measured runs check {' or '.join(unchecked)}, so the intervals are wider.")
    if job.server.num_speculative_tokens and job.server.acceptance_rate is None:
        notes.append(f"Each drafted token is taken to be accepted with a chance of {USUAL_ACCEPTANCE}.")
    if redundant := serving_of(job).redundant_experts:
        notes.append(f"Each layer has {redundant} redundant experts, since ep={job.layout.ep} does not divide its own.")
    if job.engine.is_newer_than_known:
        notes.append(f"The defaults are those of {job.runtime.name} {job.engine.server.newest_release}.")
    return notes


def _unchecked(job: Job, model: ServedModel) -> list[str]:
    layout, settings = job.layout, job.server
    used = {
        "this engine": not job.engine.is_fitted,
        "layers that span a network": job.cluster.tier_of(max(layout.tp, layout.ep)).fabric == "network",
        "speculative decoding": settings.num_speculative_tokens,
        "layers that are priced as their reference code": model.reference_layers,
    }
    return [name for name, is_used in used.items() if is_used]
