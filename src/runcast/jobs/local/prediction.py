"""From a local engine's job to its `LocalPrediction`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from runcast.base.errors import RuncastError
from runcast.jobs.local.result import LocalPrediction
from runcast.jobs.prediction.result import price_fields
from runcast.runtimes.local.lowering import PARTS
from runcast.runtimes.local.model import LocalModel
from runcast.runtimes.local_facts import CommandModel
from runcast.runtimes.peak import Memory
from runcast.sources.gguf.source import UNQUANTISED_NOTE
from runcast.step.job import Job, LocalWeights
from runcast.step.local import LocalStart, context_of, generation_of, model_of, start_local
from runcast.step.pricing import price
from runcast.step.step import Step

PHASES = ("prefill", "decode")
SITUATIONS = ("gpu", "cpu", "split")
CORRECTED = "corrected"  # marks the interval of a prediction that a run of the same model on the same machine corrects


class Correction(NamedTuple):
    ratios: Mapping[str, float]  # measured over predicted, by phase
    basis: str


class _Phase(NamedTuple):
    seconds: float
    low_seconds: float
    high_seconds: float


def predict_local(job: Job, correction: Correction | None = None) -> LocalPrediction:
    """What only this device cannot do becomes the prediction's `error`. Anything else raises RuncastError."""
    model, generation = model_of(job), generation_of(job)
    context_of(job)
    blank = LocalPrediction(
        device=job.device.name,
        engine=job.runtime.name,
        batch=job.workload.batch or 1,
        model=model.name,
        quantize=model.quantize,
        file_bytes=model.file_bytes,
        params=stored_params(model),
        depth=generation.depth,
        prompt_tokens=generation.prompt_tokens,
        new_tokens=generation.new_tokens,
    )
    try:
        start, step = start_local(job), price(job)
    except RuncastError as error:
        return replace(blank, error=str(error))
    return replace(
        blank,
        **_times(start, step, correction.ratios if correction else {}),
        **_memory(start),
        **_settings(start),
        basis=f"{correction.basis if correction else ''} {step.model.basis()}".strip(),
        notes=tuple(dict.fromkeys((*_model_notes(start), *start.assumptions(), *step.costs.notes, *model.notes))),
    )


@lru_cache(maxsize=64)
def stored_params(model: LocalModel) -> int:
    outputs = [each for each in model.outputs if not (model.ties_head and each.name == "output.weight")]
    in_layers = [each for layer in model.layers for each in layer.tensors]
    return sum(each.elements for each in (*model.inputs, *in_layers, *outputs))


def situation_of(start: LocalStart) -> str:
    """The kind of prediction, as far as its error goes."""
    if start.is_split:
        return "split"
    return "cpu" if start.device.is_cpu else "gpu"


def _phase(start: LocalStart, step: Step, phase: str, ratio: float | None) -> _Phase:
    seconds = step.seconds(phase) * (ratio or 1)
    low, high = step.model.interval(f"{phase} {situation_of(start)} {CORRECTED if ratio else ''}".strip())
    return _Phase(seconds, seconds * low, seconds * high)


def _times(start: LocalStart, step: Step, ratios: Mapping[str, float]) -> dict[str, Any]:
    prefill, decode = (_phase(start, step, phase, ratios.get(phase)) for phase in PHASES)
    generation = start.generation
    later_share = (generation.new_tokens - 1) / generation.decode_steps
    seconds, low_seconds, high_seconds = (
        first + later_share * rest for first, rest in zip(prefill, decode, strict=True)
    )
    prompt_tokens = generation.sequences * generation.prompt_tokens
    output_tokens = generation.sequences * generation.decode_steps
    limits = {name: own * seconds / step.seconds() for name, own in step.by_limit().items()}
    times: dict[str, Any] = {
        "seconds": seconds,
        "low_seconds": low_seconds,
        "high_seconds": high_seconds,
        "prefill_seconds": prefill.seconds,
        "decode_step_seconds": decode.seconds / generation.decode_steps,
        "prompt_tokens_per_second": prompt_tokens / prefill.seconds,
        "low_prompt_tokens_per_second": prompt_tokens / prefill.high_seconds,
        "high_prompt_tokens_per_second": prompt_tokens / prefill.low_seconds,
        "output_tokens_per_second": output_tokens / decode.seconds,
        "low_output_tokens_per_second": output_tokens / decode.high_seconds,
        "high_output_tokens_per_second": output_tokens / decode.low_seconds,
        "token_seconds": _by_part(step, decode.seconds / generation.decode_steps),
        "tokens_per_second": generation.sequences * generation.new_tokens / seconds,
        "samples_per_second": generation.sequences / seconds,
        "bound": max(limits, key=limits.__getitem__),
        "bound_seconds": limits,
    }
    return times | _costs(start, times["tokens_per_second"])


def _by_part(step: Step, token_seconds: float) -> dict[str, float]:
    schedules = step.lowered.schedules
    is_decode = np.array([each.phase == "decode" for each in schedules])[step.timeline.schedule_of]
    seconds = np.bincount(np.concatenate([each.module for each in schedules]), step.launch_seconds() * is_decode)
    return {part: float(own * token_seconds / seconds.sum()) for part, own in zip(PARTS, seconds, strict=False) if own}


def _costs(start: LocalStart, tokens_per_second: float) -> dict[str, Any]:
    costs: dict[str, Any] = {}
    rental, tokens = start.job.rental, start.job.terms.tokens
    if tokens:
        costs["job_hours"] = tokens / tokens_per_second / 3600
    if rental:
        per_token = rental.per_hour * max(start.setup.gpus, 1) / 3600 / tokens_per_second
        costs |= price_fields(rental)
        costs |= {"cost_per_million_tokens": per_token * 1e6, "job_cost": tokens and per_token * tokens}
    return costs


def _memory(start: LocalStart) -> dict[str, Any]:
    """The peak is that of the fullest GPU, or of the whole machine where it has one memory."""
    uses = start.memory
    has_one_memory = start.setup.is_unified or not start.setup.gpus
    counted = uses if has_one_memory else [max(uses[:-1], key=lambda each: each.total_bytes)]
    memory = Memory(
        weights_bytes=sum(each.model_bytes for each in counted),
        gradients_bytes=0,
        optimizer_bytes=0,
        activations_bytes=sum(each.compute_bytes for each in counted),
        kv_cache_bytes=sum(each.cache_bytes for each in counted),
    )
    available_bytes = uses[0].available_bytes
    if start.setup.is_unified and start.is_split:
        available_bytes = min(uses[0].total_bytes, available_bytes) + uses[-1].available_bytes
    return {
        "buffers": uses,
        "memory": memory,
        "peak_memory_bytes": sum(each.total_bytes for each in counted),
        "headroom_bytes": start.device.memory_bytes - available_bytes,
        "device_memory_bytes": start.device.memory_bytes,
        "fits": all(each.fits for each in uses),
    }


def _settings(start: LocalStart) -> dict[str, Any]:
    setup, model, weights = start.setup, start.model, start.job.weights or LocalWeights()
    named = CommandModel(model.name, model.quantize, weights.checkpoint)
    if weights.file:
        named = named._replace(location=weights.file.location, is_on_hub=weights.file.is_on_hub)
    command = start.engine.command(named, setup, len(model.layers))
    return {
        "backend": setup.backend,
        "host": start.host.name if start.is_split and not setup.is_unified else None,
        "layers": len(model.layers) + 1,
        "n_gpu_layers": min(setup.n_gpu_layers, len(model.layers) + 1),
        "n_cpu_moe": setup.n_cpu_moe,
        "gpus": setup.gpus,
        "threads": setup.threads,
        "ctx_size": setup.context,
        "ubatch_size": setup.ubatch_size,
        "cache_type": setup.cache_type,
        "command": command.text,
        "command_notes": command.notes,
    }


def _model_notes(start: LocalStart) -> Iterator[str]:
    if start.job.weights and start.job.weights.file:  # how its tensors differ from the model that was built
        yield from (note for note in start.job.trace.checkpoint.notes if note != UNQUANTISED_NOTE)
    most = start.model.max_context
    if most and start.generation.context > most:
        yield f"{start.model.name} was made for {most:,} tokens, and each sequence has {start.generation.context:,}."
    if start.job.local.n_cpu_moe and not start.model.experts_per_token:
        yield f"{start.model.name} has no experts, so n_cpu_moe changes nothing."
