"""The settings that a serving engine is started with. The names are vLLM's."""

from typing import Annotated

from runcast.base.errors import RuncastError
from runcast.base.options import Bytes, Duration, Share, Whole, declared, one_of, option

MAX_DRAFTS = 64
USUAL_ACCEPTANCE = 0.7  # DeepSeek report 0.85 to 0.9 for the first token that V3 drafts, and later ones do worse
# The settings of a pool that only prefills.
PREFILL_POOL = (
    *("prefill_replicas", "prefill_tp", "prefill_pp", "prefill_ep"),
    *("prefill_max_num_seqs", "prefill_max_num_batched_tokens"),
)


@declared
class ServerSettings:
    """None leaves a setting to the engine."""

    prefill_replicas: Whole | None = option(
        None, "Add this many replicas that only process prompts (prefill), and hand their KV caches to the others."
    )
    prefill_tp: Whole | None = option(None, "The tensor parallelism of the prefill replicas. Default: --tp.")
    prefill_pp: Whole | None = option(None, "The pipeline stages of the prefill replicas. Default: --pp.")
    prefill_ep: Whole | None = option(
        None, "The expert parallelism of the prefill replicas. Default: as much of --ep as they can take."
    )
    prefill_max_num_seqs: Whole | None = option(
        None, "The most requests in one step of a prefill replica. Default: --max-num-seqs."
    )
    prefill_max_num_batched_tokens: Whole | None = option(
        None, "The most tokens in one step of a prefill replica. Default: --max-num-batched-tokens."
    )
    routing: Annotated[str, *one_of("random", "least-loaded", "prefix")] | None = option(
        None, "How each request's replica is chosen. Default: random, or least-loaded for a fixed number of clients."
    )
    cpu_cache: Bytes | None = option(
        None, "Also cache prompts' prefixes in this much CPU memory for each replica, such as 200GB."
    )
    max_queue_delay_seconds: Duration | None = option(
        None,
        "For a model that does not generate text: how long a request may wait for its batch to fill.",
        flag="--max-queue-delay",
    )
    max_num_seqs: Whole | None = option(
        None, "The most requests that the engine runs in one step. Default: the engine's own."
    )
    max_num_batched_tokens: Whole | None = option(
        None, "The most tokens that the engine runs in one step. Default: the engine's own."
    )
    gpu_memory_utilization: Share | None = option(
        None, "The share of the GPU's memory that the engine takes, such as 0.9. Default: the engine's own."
    )
    kv_cache_dtype: Annotated[str, *one_of("auto", "fp8", "fp8-e4m3", "fp8-e5m2", "bf16", "fp16")] = option(
        "auto", "The number type of the KV cache."
    )
    max_model_len: Whole | None = option(
        None, "The most tokens of a prompt and its answer together. Default: the model's limit."
    )
    enable_chunked_prefill: bool | None = option(
        None, "Let the engine split a long prompt over several steps. Default: the engine's own."
    )
    enable_prefix_caching: bool | None = option(
        None, "Let the engine reuse the KV cache of prompts that begin alike. Default: the engine's own."
    )
    async_scheduling: bool | None = option(
        None, "Let the engine schedule a step while the one before it runs. Default: the engine's own."
    )
    attention_backend: Annotated[str, *one_of("auto", "triton")] = option(
        "auto", "The attention kernels to use. auto is the engine's fastest."
    )
    enforce_eager: bool = option(False, "Run the engine without CUDA graphs.")
    max_cudagraph_capture_size: Whole | None = option(
        None, "The most tokens in a step that runs as a CUDA graph. Default: the engine's own."
    )
    num_speculative_tokens: Whole | None = option(
        None, "Speculative decoding: how many tokens a one-layer draft model proposes in each step."
    )
    acceptance_rate: Share | None = option(
        None, f"The chance that each drafted token is accepted. Default: {USUAL_ACCEPTANCE}."
    )

    def __post_init__(self) -> None:
        if not self.prefill_replicas and (given := [name for name in PREFILL_POOL if getattr(self, name)]):
            raise RuncastError(f"{given[0]} is for replicas that only prefill. Give prefill_replicas too.")
        if self.acceptance_rate is not None and self.num_speculative_tokens is None:
            raise RuncastError("acceptance_rate is for speculative decoding, which needs num_speculative_tokens.")
        if (self.num_speculative_tokens or 0) > MAX_DRAFTS:
            raise RuncastError(f"num_speculative_tokens is over the limit of {MAX_DRAFTS}.")
        if self.gpu_memory_utilization == 0:
            raise RuncastError("gpu_memory_utilization must be above zero.")

    @property
    def accepted_tokens(self) -> float:
        """That a request gains in a step, on average. A draft ends at its first wrong token."""
        rate = USUAL_ACCEPTANCE if self.acceptance_rate is None else self.acceptance_rate
        return sum(rate**accepted for accepted in range(1 + (self.num_speculative_tokens or 0)))
