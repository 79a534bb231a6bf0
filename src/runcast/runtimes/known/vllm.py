"""vLLM: its defaults and its cache's size. Both are from the source of each release."""

from dataclasses import replace

from runcast.hardware.device import Device
from runcast.runtimes.commands.vllm import vllm_commands
from runcast.runtimes.passes.serving import SERVING_PASSES
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.serving_facts import (
    CONTEXT_BYTES,
    GIB,
    ExpertsLibraries,
    MemoryNeeds,
    Release,
    Server,
    ServingFacts,
)

# It keeps this share of a step's peak free, on top of the peak itself.
_MARGIN_SHARE = 0.75


def _defaults(release: Release, device: Device, tp: int) -> ServingFacts:
    tokens, requests = _step_limits(release, device)
    facts = ServingFacts(
        max_num_batched_tokens=tokens,
        max_num_seqs=requests,
        chunked_prefill=True,
        budget_covers_context=True,
        needs_state_blocks=True,
        needs_room_for_context=True,
        prefix_caching=True,
        mixed_batches=True,
        mixes_chunks=True,
        reserve_full_kv=False,
        async_scheduling=True,
        pads_decodes=True,
        decode_graph_tokens=_graph_tokens(release, device),
        prompt_graph_tokens=_graph_tokens(release, device),
        gpu_memory_utilization=1.0,
        page_tokens=64,
        reads_cache_dtype=True,
    )
    if release.is_before("0.34"):
        facts = replace(facts, gpu_memory_utilization=0.92, page_tokens=16)
    if release.is_before("0.20"):
        facts = replace(facts, gpu_memory_utilization=0.9)
    if release.is_before("0.14"):
        facts = replace(facts, async_scheduling=False, reads_cache_dtype=False)
    if release.is_before("0.11.1"):  # which began to ship OpenAI's Triton kernels
        facts = replace(facts, experts_libraries=ExpertsLibraries(mxfp4="marlin"))
    if release.is_before("0.12"):  # its flags for these were still changing
        facts = replace(facts, serves_at_scale=False)
    if release.is_before("0.8"):
        facts = replace(
            facts,
            samples_in_python=True,
            chunked_prefill=False,
            needs_state_blocks=False,
            prefix_caching=False,
            mixed_batches=False,
            pads_decodes=False,
            decode_graph_tokens=256,
            prompt_graph_tokens=0,
            graph_context=8192,
        )
    return facts


def _step_limits(release: Release, device: Device) -> tuple[int, int]:
    """The most tokens and requests in a step."""
    if release.is_before("0.8"):
        return 32768, 256
    if device.memory_bytes >= 160 * GIB and not release.is_before("0.28"):
        return 16384, 1024
    # It tells by their names the large GPUs on which large steps are slow.
    name = f"{device.name} {device.title}".lower()
    is_slow = ("a100" in name and not release.is_before("0.9")) or ("gb10" in name and not release.is_before("0.33"))
    if device.memory_bytes >= 70 * GIB and not is_slow:
        return 8192, 1024
    return 2048, 256


def _graph_tokens(release: Release, device: Device) -> int:
    if device.architecture != "blackwell" or release.is_before("0.28"):
        return 512
    return 1024 if release.is_before("0.35") else 8192


def _cache_bytes(facts: ServingFacts, needs: MemoryNeeds) -> float:
    memory_bytes, release = needs.device.memory_bytes, needs.release
    budget_bytes = memory_bytes * (facts.gpu_memory_utilization or 1)
    if not release.is_before("0.34"):
        # It takes all that is free after a warm-up, less a margin, unless its share is less than that.
        margin_bytes = max(_least_margin_gib(release, needs.device) * GIB, _MARGIN_SHARE * needs.step_bytes)
        budget_bytes = min(budget_bytes, memory_bytes - CONTEXT_BYTES - margin_bytes)
    if release.is_before("0.20"):  # its graphs came on top of its share
        return budget_bytes - needs.profiled_bytes
    return budget_bytes - (needs.profiled_bytes + needs.graph_bytes)


def _least_margin_gib(release: Release, device: Device) -> int:
    if device.vendor != "amd":
        return 1
    return 3 if release.is_before("0.36") else 2


RUNTIMES = (
    Runtime(
        name="vllm",
        passes=SERVING_PASSES,
        compiled=True,
        server=Server(defaults=_defaults, newest_release="0.36", cache_bytes=_cache_bytes, commands=vllm_commands),
    ),
)
