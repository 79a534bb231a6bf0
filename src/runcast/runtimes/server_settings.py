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

    prefill_replicas: Whole | None = option(None, "Further replicas that only prefill, and hand their caches over.")
    prefill_tp: Whole | None = option(None, "Their tensor parallelism. Default: --tp.")
    prefill_pp: Whole | None = option(None, "Their pipeline stages. Default: --pp.")
    prefill_ep: Whole | None = option(None, "Their expert parallelism. Default: as much of --ep as they can take.")
    prefill_max_num_seqs: Whole | None = option(None, "The most requests in their steps. Default: --max-num-seqs.")
    prefill_max_num_batched_tokens: Whole | None = option(
        None, "The most tokens in their steps. Default: --max-num-batched-tokens."
    )
    routing: Annotated[str, *one_of("random", "least-loaded", "prefix")] | None = option(
        None, "How requests find a replica. Default: random, or least-loaded at a concurrency."
    )
    cpu_cache: Bytes | None = option(None, "Of each replica, a second tier of prefixes in the host's memory: 200GB.")
    max_queue_delay_seconds: Duration | None = option(
        None, "For a model that does not generate: how long a batch may wait to fill.", flag="--max-queue-delay"
    )
    max_num_seqs: Whole | None = option(None, "The most requests in a step. Default: the engine's.")
    max_num_batched_tokens: Whole | None = option(None, "The most tokens in a step. Default: the engine's.")
    gpu_memory_utilization: Share | None = option(None, "The engine's share of the memory. Default: the engine's.")
    kv_cache_dtype: Annotated[str, *one_of("auto", "fp8", "fp8-e4m3", "fp8-e5m2", "bf16", "fp16")] = option("auto", "")
    max_model_len: Whole | None = option(None, "The longest request, with its answer. Default: the model's limit.")
    enable_chunked_prefill: bool | None = option(None, "Default: the engine's.")
    enable_prefix_caching: bool | None = option(None, "Default: the engine's.")
    async_scheduling: bool | None = option(None, "Schedule a step while the one before it runs. Default: the engine's.")
    attention_backend: Annotated[str, *one_of("auto", "triton")] = option("auto", "Default: the engine's fastest.")
    enforce_eager: bool = option(False, "Use no CUDA graphs.")
    max_cudagraph_capture_size: Whole | None = option(
        None, "Tokens of the largest graphed step. Default: the engine's."
    )
    num_speculative_tokens: Whole | None = option(None, "Tokens that a one-layer draft model proposes in each step.")
    acceptance_rate: Share | None = option(None, f"The chance that each is accepted. Default: {USUAL_ACCEPTANCE}.")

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
