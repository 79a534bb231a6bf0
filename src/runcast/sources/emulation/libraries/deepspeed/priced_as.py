"""Which options of `predict` a DeepSpeed config comes to, and what of it they leave out."""

from collections.abc import Iterator

import torch

from runcast.base.units import format_bytes
from runcast.sources.emulation.libraries.deepspeed.config import DeepSpeedConfig

PIPELINES = "DeepSpeed's pipeline, whose ranks differ from rank 0. `runcast predict --pp` prices that"

_ZERO = "zero_optimization"
_REFUSED_SIZES = {
    "tensor_parallel.autotp_size": "DeepSpeed's tensor parallelism. `runcast predict --tp` prices that",
    "sequence_parallel_size": "DeepSpeed's sequence parallelism. `runcast predict --cp` prices its like",
    "expert_parallel.autoep_size": "DeepSpeed's expert parallelism. `runcast predict --ep` prices that",
}
_REFUSED_SWITCHES = {
    "hybrid_engine.enabled": "DeepSpeed's hybrid engine",
    "autotuning.enabled": "DeepSpeed's autotuning",
    "amp.enabled": "Apex's AMP under DeepSpeed",
}
# The step is priced as if these were not there.
_PASSED_OVER = (
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients", "zenflow", "reflow"),
    "offload_optimizer.super_offload",
)
_PASSED_OVER_AT_THE_TOP = (
    *("compile.deepcompile", "compression_training", "data_efficiency.enabled", "curriculum_learning.enabled"),
    *("progressive_layer_drop.enabled", "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"),
    *("fp16.fp16_master_weights_and_grads", "communication_data_type"),
)
_BUCKET_ELEMENTS, _LIVE_ELEMENTS = 5 * 10**8, 10**9  # DeepSpeed's defaults


def refusal_of(config: DeepSpeedConfig) -> str | None:
    """What the config needs that cannot be priced at all."""
    if "nvme" in (config.optimizer_place, config.parameter_place):
        return 'DeepSpeed\'s offloading to NVMe. With "device": "cpu", it is priced in the host\'s memory'
    for path, need in _REFUSED_SIZES.items():
        if config.count(path, 1) > 1:
            return need
    return next((need for path, need in _REFUSED_SWITCHES.items() if config.is_on(path)), None)


def job_options_of(config: DeepSpeedConfig, gpus: int) -> dict[str, bool | int | str]:
    """All but the replicas and the micro-batches, which the recording shows."""
    options: dict[str, bool | int | str] = {"framework": "deepspeed"}
    if config.stage > 1 or (config.stage and gpus > 1):
        options["shard"] = f"zero{config.stage}"
    if config.stage == 3 and 0 < (group := config.count(f"{_ZERO}.mics_shard_size", 0)) < gpus:
        options["shard_group"] = group
    if config.optimizer_place == "cpu":
        options["offload"] = "optimizer"
    if config.parameter_place == "cpu":
        options["offload_parameters"] = True
    if config.weight_dtype and config.dtype("data_types.grad_accum_dtype") == torch.float32:
        options["fp32_gradients"] = True
    return options


def buffer_bytes(config: DeepSpeedConfig, weights: list[torch.Tensor]) -> int:
    """The most that the engine keeps beside what `predict` counts: its buckets, and weights that stay gathered."""
    if not config.stage or not weights:
        return 0
    elements = config.count(f"{_ZERO}.reduce_bucket_size", _BUCKET_ELEMENTS)
    if config.stage == 3:
        elements = min(elements, sum(each.numel() for each in weights if each.requires_grad))
        reused = config.count(f"{_ZERO}.stage3_max_reuse_distance", _LIVE_ELEMENTS)
        live = config.count(f"{_ZERO}.stage3_max_live_parameters", _LIVE_ELEMENTS)
        elements += min(reused, live, sum(each.numel() for each in weights))
    elif _overlaps(config):
        elements *= 2
    return elements * (config.weight_dtype or weights[0].dtype).itemsize


def notes_on(config: DeepSpeedConfig, gpus: int, unpriced_bytes: int) -> Iterator[str]:
    yield "DeepSpeed itself did not run: one replica was recorded, and ZeRO is priced as `predict` prices it."
    if unpriced_bytes:
        kept = ", and weights that stay gathered for reuse" if config.stage == 3 else ""
        yield f"Not counted: up to {format_bytes(unpriced_bytes)} for DeepSpeed's reduce_bucket_size{kept}."
    if gpus > 1 and not _overlaps(config):
        how = "overlap_comm is off" if config.stage else "Without ZeRO, DeepSpeed exchanges gradients afterwards"
        yield f"{how}, but their exchange is priced as running behind the backward pass. The step will be slower."
    paths = (*(f"{_ZERO}.{each}" for each in _PASSED_OVER), *_PASSED_OVER_AT_THE_TOP)
    ignored = [path for path in paths if config.get(path)]
    if config.count(f"{_ZERO}.zero_hpz_partition_size", 1) > 1:
        ignored.append(f"{_ZERO}.zero_hpz_partition_size")
    if config.get(f"{_ZERO}.offload_optimizer.ratio", 1) != 1:
        ignored.append(f"{_ZERO}.offload_optimizer.ratio")
    if ignored:
        yield f"The step is priced without these settings of DeepSpeed: {', '.join(ignored)}."


def _overlaps(config: DeepSpeedConfig) -> bool:
    return config.stage > 0 and config.is_on(f"{_ZERO}.overlap_comm", default=config.stage == 3)
