"""What is asked of the servers: the engine, its settings and the layout. The names are vLLM's."""

from typing import Annotated, Any

from runcast.base.errors import RuncastError
from runcast.base.options import Typed, Whole, amount, checked, declared, group, one_of, option
from runcast.hardware.cluster import Wiring
from runcast.jobs.serving.engines import GENERATIONS
from runcast.runtimes.layout import MAX_DEVICES

MAX_DRAFTS = 64


def share(name: str, value: Any) -> float:
    if isinstance(value, bool) or (value != 0 and amount(name, value) > 1):
        raise RuncastError(f"{name} must lie between 0 and 1, not {value!r}.")
    return float(value)


Share = Annotated[float, checked(share), Typed("SHARE", float)]


@declared
class Deployment:
    """None leaves a setting to the engine."""

    engine: Annotated[str, *one_of(*GENERATIONS)] = option("vllm", "")
    engine_version: Annotated[str, Typed("X.Y")] | None = option(None, "Such as 0.11.0. Default: the newest known.")
    tp: Whole = option(1, "Tensor parallelism: devices that share each layer.")
    pp: Whole = option(1, "Pipeline parallelism: stages that divide the layers.")
    ep: Whole = option(1, "Expert parallelism: among how many of the tp times dp devices the experts are dealt.")
    dp: Whole = option(1, "Replicas that share the load.")
    prefill_replicas: Whole | None = option(None, "Further replicas that only prefill, and hand their caches over.")
    max_num_seqs: Whole | None = option(None, "The most requests in a step. Default: the engine's.")
    max_num_batched_tokens: Whole | None = option(None, "The most tokens in a step. Default: the engine's.")
    gpu_memory_utilization: Share | None = option(None, "The engine's share of the memory. Default: the engine's.")
    kv_cache_dtype: Annotated[str, *one_of("auto", "fp8", "fp8-e4m3", "fp8-e5m2", "bf16", "fp16")] = option("auto", "")
    max_model_len: Whole | None = option(None, "The longest request, with its answer. Default: the model's limit.")
    enable_chunked_prefill: bool | None = option(None, "Default: the engine's.")
    enable_prefix_caching: bool | None = option(None, "Default: the engine's.")
    async_scheduling: bool | None = option(None, "Schedule a step while the one before it runs. Default: the engine's.")
    enforce_eager: bool = option(False, "Use no CUDA graphs.")
    max_cudagraph_capture_size: Whole | None = option(
        None, "Tokens of the largest graphed step. Default: the engine's."
    )
    num_speculative_tokens: Whole | None = option(None, "Tokens that a one-layer draft model proposes in each step.")
    acceptance_rate: Share | None = option(None, "The chance that each of those is accepted.")
    wiring: Wiring = group(Wiring)

    def __post_init__(self) -> None:
        if self.devices > MAX_DEVICES:
            raise RuncastError(f"the layout has {self.devices:,} devices, over the limit of {MAX_DEVICES:,}.")
        if (self.num_speculative_tokens is None) != (self.acceptance_rate is None):
            raise RuncastError("speculative decoding needs both num_speculative_tokens and acceptance_rate.")
        if (self.num_speculative_tokens or 0) > MAX_DRAFTS:
            raise RuncastError(f"num_speculative_tokens is over the limit of {MAX_DRAFTS}.")
        if self.gpu_memory_utilization == 0:
            raise RuncastError("gpu_memory_utilization must be above zero.")
        spans_replicas = self.ep % self.tp == 0 and self.tp * self.dp % self.ep == 0
        if self.tp % self.ep and not (spans_replicas and not self.prefill_replicas):
            raise RuncastError(
                f"ep is {self.ep}, which must divide tp ({self.tp}), or be tp times a divisor of dp ({self.dp}) "
                "where there are no prefill replicas."
            )

    @property
    def devices(self) -> int:
        return self.tp * self.pp * (self.dp + (self.prefill_replicas or 0))
