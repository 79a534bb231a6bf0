"""SGLang. Its defaults are from the source of each release."""

from math import inf

from runcast.hardware.device import Device
from runcast.runtimes.commands.sglang import sglang_commands
from runcast.runtimes.passes.serving import SERVING_PASSES
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.serving_facts import (
    CONTEXT_BYTES,
    GIB,
    MIB,
    ExpertsLibraries,
    MemoryNeeds,
    Release,
    Server,
    ServingFacts,
)

# Its estimates of memory, which do not look at the model.
_BYTES_PER_STEP_TOKEN = 1.5 * MIB
_LEAST_STEP_TOKENS = 2048
_BYTES_PER_GRAPHED_REQUEST = 2 * MIB
_PROMPT_GRAPHS_BYTES = 0.4 * GIB
_MULTIMODAL_SHARE = 0.95
# On AMD, its attention kernels keep a workspace for long contexts.
_LONG_CONTEXT_TOKENS = 8192
_LONG_CONTEXT_SHARE = 0.85


def _defaults(release: Release, device: Device, tp: int) -> ServingFacts:
    graphs_prompts = device.vendor == "nvidia" and not release.is_before("0.5.10")
    return ServingFacts(
        max_num_batched_tokens=_by_memory(device, _chunk_tokens(release)),
        max_num_seqs=2048,
        chunked_prefill=True,
        prefix_caching=True,
        mixed_batches=False,
        reserve_full_kv=True,
        async_scheduling=True,
        experts_libraries=ExpertsLibraries(half_precision="triton" if release.is_before("0.5.8") else ""),
        decode_graph_tokens=_by_memory(device, _graphed_requests(release, tp)),
        prompt_graph_tokens=inf if graphs_prompts else 0,
        page_tokens=1,
        serves_at_scale=not release.is_before("0.5"),  # its flags for these were still changing
        reads_cache_dtype=True,
    )


def _by_memory(device: Device, from_gib: dict[int, int]) -> int:
    """The value under the largest size that the device's memory reaches."""
    return from_gib[max(size for size in from_gib if device.memory_bytes >= size * GIB)]


def _chunk_tokens(release: Release) -> dict[int, int]:
    if release.is_before("0.5.3"):
        return {0: 2048, 35: 8192, 160: 16384}
    if release.is_before("0.5.20"):
        return {0: 2048, 35: 4096, 60: 8192, 160: 16384}
    return {0: 2048, 20: 4096, 60: 8192, 160: 16384}


def _graphed_requests(release: Release, tp: int) -> dict[int, int]:
    if release.is_before("0.5.3"):
        return {0: 80 if tp >= 4 else 8, 35: 160, 90: 256, 160: 512}
    if tp >= 4:
        return {0: 8, 20: 80 if release.is_before("0.5.20") else 160, 35: 160, 60: 512}
    if release.is_before("0.5.20"):
        return {0: 8, 20: 24, 35: 32, 60: 256, 160: 512}
    if release.is_before("1.0"):
        return {0: 8, 20: 48, 35: 32, 60: 256, 160: 512}
    return {0: 8, 20: 128, 60: 256, 160: 512}


def _cache_bytes(facts: ServingFacts, needs: MemoryNeeds) -> float:
    """Its mem_fraction_static covers the weights and the cache, and nothing else."""
    device, fraction = needs.device, _static_fraction(facts, needs)
    if device.vendor == "amd" and (needs.context or 0) > _LONG_CONTEXT_TOKENS:
        fraction *= _LONG_CONTEXT_SHARE
    return fraction * (device.memory_bytes - CONTEXT_BYTES) - needs.weights_bytes


def _static_fraction(facts: ServingFacts, needs: MemoryNeeds) -> float:
    if facts.gpu_memory_utilization is not None:
        return facts.gpu_memory_utilization
    fraction = 1 - _reserved_bytes(facts, needs) / needs.device.memory_bytes
    return fraction * _MULTIMODAL_SHARE if needs.is_multimodal else fraction


def _reserved_bytes(facts: ServingFacts, needs: MemoryNeeds) -> float:
    memory_gib, devices = needs.device.memory_bytes / GIB, needs.replica_devices
    if needs.release.is_before("0.5.3"):
        return _flat_reserve_gib(memory_gib, devices) * GIB
    reserved_bytes = (0.5 + 0.125 * devices) * GIB
    reserved_bytes += max(needs.step_tokens, _LEAST_STEP_TOKENS) * _BYTES_PER_STEP_TOKEN
    reserved_bytes += facts.decode_graph_tokens * _BYTES_PER_GRAPHED_REQUEST
    if facts.prompt_graph_tokens:
        reserved_bytes += _PROMPT_GRAPHS_BYTES
    return max(reserved_bytes, 10 * GIB) if memory_gib >= 60 else reserved_bytes


def _flat_reserve_gib(memory_gib: float, devices: int) -> float:
    if memory_gib >= 160:
        return 32
    if memory_gib >= 90:
        return 12 + 0.5 * devices
    if memory_gib >= 35:
        return 9.5 + 0.5 * devices
    return 2.8 + 0.1 * devices


RUNTIMES = (
    Runtime(
        name="sglang",
        passes=SERVING_PASSES,
        compiled=True,
        server=Server(
            defaults=_defaults,
            newest_release="1.0",
            cache_bytes=_cache_bytes,
            memory_share=_static_fraction,
            commands=sglang_commands,
        ),
    ),
)
