"""TensorRT-LLM. Its defaults are from its source."""

from runcast.hardware.device import Device
from runcast.runtimes.passes.serving import SERVING_PASSES
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.serving_facts import MemoryNeeds, Release, Server, ServingFacts


def _defaults(release: Release, device: Device, tp: int) -> ServingFacts:
    return ServingFacts(
        max_num_batched_tokens=8192,
        max_num_seqs=2048,
        chunked_prefill=False,
        refuses_long_prompts=True,
        prefix_caching=True,
        mixed_batches=True,
        reserve_full_kv=True,
        async_scheduling=True,
        decode_graph_tokens=128,
        prompt_graph_tokens=0,
        gpu_memory_utilization=0.9,
        page_tokens=32,
        frees_windows=False,  # unless it is given a max_attention_window
        reads_cache_dtype=True,
        # It serves the checkpoints of NVIDIA's Model Optimizer, which ask for that.
        fp8_cache_formats=("fp8", "nvfp4"),
    )


def _cache_bytes(facts: ServingFacts, needs: MemoryNeeds) -> float:
    """Its share is of what is free, and not of the whole device."""
    return (needs.device.memory_bytes - needs.profiled_bytes) * (facts.gpu_memory_utilization or 1)


RUNTIMES = (
    Runtime(
        name="tensorrt-llm",
        passes=SERVING_PASSES,
        compiled=True,
        server=Server(defaults=_defaults, newest_release="1.4", cache_bytes=_cache_bytes),
    ),
)
