"""vLLM: its defaults, its cache's size and the command that starts it. All are from the source of each release."""

import json
import shlex
from dataclasses import replace
from typing import Any

from runcast.hardware.device import Device
from runcast.runtimes.layout import Layout
from runcast.runtimes.passes.quantize import is_as_stored
from runcast.runtimes.passes.serving import SERVING_PASSES
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.server_start import ServeCommands, ServedCheckpoint, ServerStart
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

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "tf32": "float32"}
_SWITCHES = ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling")
_HEAD_NODE, _DRAFT_MODEL = "HEAD_NODE_IP", "DRAFT_MODEL"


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


def _commands(start: ServerStart, release: Release) -> ServeCommands:
    """Limits are spelled out, since their defaults change."""
    notes = list(start.checkpoint.notes)
    flags = _weights_flags(start, notes) | _layout_flags(start.layout)
    flags |= {"max-num-seqs": start.max_num_seqs, "max-num-batched-tokens": start.max_num_batched_tokens}
    flags |= _context_flags(start, release) | _engine_flags(start, release)
    flags |= _text_only_flags(start, release, notes) | _draft_flags(start, notes)
    if start.settings.attention_backend == "triton":
        if release.is_before("0.13"):
            notes.append("Set VLLM_ATTENTION_BACKEND=TRITON_ATTN in the command's environment.")
        else:
            flags["attention-backend"] = "TRITON_ATTN"
    checkpoint, nodes = start.checkpoint, start.nodes
    if nodes == 1:
        return ServeCommands(_command(checkpoint, flags), (), tuple(notes))
    if release.is_before("0.11.1"):
        notes.append(f"A replica spans {nodes} nodes. Join them in a Ray cluster, then run the command on one.")
        return ServeCommands(_command(checkpoint, flags | {"distributed-executor-backend": "ray"}), (), tuple(notes))
    notes.append(f"A replica spans {nodes} nodes. Put the address of its first in place of {_HEAD_NODE}.")
    flags |= {"nnodes": nodes, "master-addr": _HEAD_NODE}
    others = (_command(checkpoint, flags | {"node-rank": rank, "headless": True}) for rank in range(1, nodes))
    return ServeCommands(_command(checkpoint, flags | {"node-rank": 0}), tuple(others), tuple(notes))


def _weights_flags(start: ServerStart, notes: list[str]) -> dict[str, Any]:
    options, flags = start.trace.options, dict[str, Any]()
    if options.compute_dtype != "bf16":
        flags["dtype"] = _DTYPES[options.compute_dtype]
    stored = {each.quantized for each in start.trace.parameters if each.quantized}
    if options.quantize == "fp8" and not stored:
        flags["quantization"] = "fp8"
    elif not is_as_stored(start.trace):
        weights = options.quantize or options.compute_dtype
        notes.append(f"The command needs a checkpoint with {weights} weights in place of this one.")
    if options.trust_remote_code:
        flags["trust-remote-code"] = True
    return flags


def _layout_flags(layout: Layout) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    if layout.tp > 1:
        flags["tensor-parallel-size"] = layout.tp
    if layout.pp > 1:
        flags["pipeline-parallel-size"] = layout.pp
    if layout.ep > 1:
        flags["enable-expert-parallel"] = True
    return flags


def _text_only_flags(start: ServerStart, release: Release, notes: list[str]) -> dict[str, Any]:
    """An image's tokens must fit into one step, and its encoder takes memory that the plan gives to the cache."""
    if not start.trace.checkpoint.is_multimodal:
        return {}
    notes.append("The plan is for text, so the command turns the model's other inputs off.")
    if release.is_before("0.17"):
        return {"limit-mm-per-prompt": json.dumps({"image": 0, "video": 0, "audio": 0})}
    return {"language-model-only": True}


def _draft_flags(start: ServerStart, notes: list[str]) -> dict[str, Any]:
    if not (tokens := start.settings.num_speculative_tokens):
        return {}
    drafts = {"method": "mtp"}
    if not start.trace.checkpoint.has_draft_layers:
        drafts = {"method": "eagle3", "model": _DRAFT_MODEL}
        notes.append(f"The checkpoint has no layers that draft. Put an EAGLE model in place of {_DRAFT_MODEL}.")
    return {"speculative-config": json.dumps({**drafts, "num_speculative_tokens": tokens})}


def _context_flags(start: ServerStart, release: Release) -> dict[str, Any]:
    """vLLM starts only with a context that the config allows, the cache holds and, without chunks, a step holds."""
    checkpoint = start.checkpoint
    own_context = checkpoint.context or start.trace.max_context
    context = start.settings.max_model_len
    if not context:
        limits = [own_context] if own_context else []
        if cached := start.longest_cached:
            limits.append(cached // 1024 * 1024)
        if not start.chunked_prefill:
            limits.append(start.max_num_batched_tokens)
        context = max(start.longest_request, min(limits)) if limits else None
        if context == own_context:
            return {}
    flags: dict[str, Any] = {"max-model-len": context}
    if context and checkpoint.context and context > checkpoint.context:
        stretched = start.trace.max_context or context
        yarn = {
            "rope_type": "yarn",
            "factor": stretched / checkpoint.context,
            "original_max_position_embeddings": checkpoint.context,
        }
        if release.is_before("0.12"):
            overrides: dict[str, Any] = {"rope_scaling": yarn}
        else:
            overrides = {"rope_parameters": yarn | {"rope_theta": checkpoint.rope_theta}}
        flags["hf-overrides"] = json.dumps(overrides | {"max_position_embeddings": stretched})
    return flags


def _engine_flags(start: ServerStart, release: Release) -> dict[str, Any]:
    settings = start.settings
    flags: dict[str, Any] = {}
    if settings.gpu_memory_utilization:
        flags["gpu-memory-utilization"] = settings.gpu_memory_utilization
    if start.kv_cache_dtype.startswith(("fp8", "nvfp4")):
        flags["kv-cache-dtype"] = start.kv_cache_dtype.replace("-", "_")
    elif start.kv_cache_dtype != "auto" and start.trace.checkpoint.kv_cache_dtype:
        flags["kv-cache-dtype"] = _DTYPES[start.trace.options.compute_dtype]  # vLLM takes no other 16-bit type
    if settings.enforce_eager:
        flags["enforce-eager"] = True
    elif settings.max_cudagraph_capture_size:
        flags["max-cudagraph-capture-size"] = settings.max_cudagraph_capture_size
    for name in _SWITCHES:
        flag, chosen = name.replace("_", "-"), getattr(settings, name)
        if chosen:
            flags[flag] = True
        elif chosen is not None and not release.is_before("0.14" if name == "async_scheduling" else "0.8"):
            flags[f"no-{flag}"] = True  # before those releases it is off by default, and has no such flag
    return flags


def _command(checkpoint: ServedCheckpoint, flags: dict[str, Any]) -> str:
    words = ["vllm", "serve", f"./{checkpoint.name}" if checkpoint.name.startswith("-") else checkpoint.name]
    for flag, value in flags.items():
        words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    return shlex.join(words)


RUNTIMES = (
    Runtime(
        name="vllm",
        passes=SERVING_PASSES,
        compiled=True,
        server=Server(defaults=_defaults, newest_release="0.36", cache_bytes=_cache_bytes, commands=_commands),
    ),
)
