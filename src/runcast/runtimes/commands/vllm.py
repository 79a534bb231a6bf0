"""The commands that start vLLM and its router. Their flags are from the source of each release."""

import json
from math import ceil

from runcast.runtimes.commands.flags import (
    DRAFT_MODEL,
    DTYPES,
    HEAD_NODE,
    OWN_NODE,
    address_notes,
    checkpoint_argument,
    needs_draft_model,
    server_url_flags,
    stretched_config,
    weights_flags,
)
from runcast.runtimes.server_start import DeploymentStart, ServeCommands, ServerStart
from runcast.runtimes.serving_facts import GIB, Release
from runcast.runtimes.shell_words import Flags, command_line

_SWITCHES = ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling")
_POLICIES = {"random": "random", "least-loaded": "least_load", "prefix": "cache_aware"}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def vllm_commands(deployment: DeploymentStart, release: Release) -> ServeCommands:
    notes = list(deployment.decode.checkpoint.notes)
    prefill = _server(deployment.prefill, release, notes) if deployment.prefill else ()
    decode = _server(deployment.decode, release, notes)
    router = _router(deployment, notes) if deployment.needs_router else None
    notes += address_notes(deployment, (*prefill, *decode))
    return ServeCommands(decode, prefill, router, tuple(dict.fromkeys(notes)))


def _router(deployment: DeploymentStart, notes: list[str]) -> str:
    flags: Flags = {"policy": _POLICIES[deployment.routing]}
    if deployment.prefill:
        decode_policy = "round_robin" if deployment.routing == "random" else "least_load"
        flags |= {"vllm-pd-disaggregation": True, "decode-policy": decode_policy}
    if deployment.routes_to_replicas and deployment.entry.layout.dp == deployment.decode.layout.dp:
        flags["intra-node-data-parallel-size"] = deployment.entry.layout.dp
    elif deployment.routes_to_replicas:
        notes.append(
            "vllm-router reaches the replicas inside a server only if both pools have as many. The plan's hits need a "
            "router that does, such as llm-d's or Dynamo's."
        )
    return command_line(["vllm-router"], flags | server_url_flags(deployment))


def _server(start: ServerStart, release: Release, notes: list[str]) -> tuple[str, ...]:
    """Limits are spelled out, since their defaults change."""
    flags = weights_flags(start, notes) | _layout_flags(start)
    flags |= {"max-num-seqs": start.max_num_seqs, "max-num-batched-tokens": start.max_num_batched_tokens}
    flags |= _context_flags(start, release) | _engine_flags(start, release, notes)
    flags |= _text_only_flags(start, release, notes) | _draft_flags(start, notes)
    flags |= _cache_transfer_flags(start, release, notes)
    # The other pool asks at this address where to read a cache from.
    environment = {} if start.role == "both" else {"VLLM_NIXL_SIDE_CHANNEL_HOST": OWN_NODE}
    program = ["vllm", "serve", checkpoint_argument(start)]
    return tuple(command_line(program, flags | own, environment) for own in _node_flags(start, release, notes))


def _node_flags(start: ServerStart, release: Release, notes: list[str]) -> list[Flags]:
    """For each node on which a command is run. Only the first takes requests."""
    nodes, replicas = start.nodes, start.layout.dp
    if nodes == 1:
        return [{}]
    if release.is_before("0.11.1"):
        notes.append(f"A replica spans {nodes} nodes. Join them in a Ray cluster, then run the command on one.")
        return [{"distributed-executor-backend": "ray"}]
    if replicas % nodes == 0:
        local = replicas // nodes
        first: Flags = {"data-parallel-size-local": local, "data-parallel-address": HEAD_NODE}
        others = [first | {"data-parallel-start-rank": rank * local} for rank in range(1, nodes)]
    else:
        first = {"nnodes": nodes, "master-addr": HEAD_NODE, "node-rank": 0}
        others = [first | {"node-rank": rank} for rank in range(1, nodes)]
    return [first, *(each | {"headless": True} for each in others)]


def _layout_flags(start: ServerStart) -> Flags:
    layout, flags = start.layout, Flags()
    if layout.tp > 1:
        flags["tensor-parallel-size"] = layout.tp
    if layout.pp > 1:
        flags["pipeline-parallel-size"] = layout.pp
    if layout.dp > 1:
        flags["data-parallel-size"] = layout.dp
    if layout.ep > 1:
        flags["enable-expert-parallel"] = True
    if start.dispatches_tokens:
        flags["all2all-backend"] = "deepep_high_throughput" if start.role == "prefill" else "deepep_low_latency"
    if start.redundant_experts:
        flags |= {"enable-eplb": True, "eplb-config": json.dumps({"num_redundant_experts": start.redundant_experts})}
    return flags


def _cache_transfer_flags(start: ServerStart, release: Release, notes: list[str]) -> Flags:
    """To the other pool, and to the host's memory."""
    cpu_bytes = start.cpu_cache_bytes
    if cpu_bytes and release.is_before("0.14"):
        notes.append(f"The command leaves the cache in the host's memory out, since vLLM {release} sizes it otherwise.")
        cpu_bytes = None
    if start.role == "both":
        return {"kv-offloading-size": f"{ceil(100 * cpu_bytes / GIB) / 100:g}"} if cpu_bytes else {}
    config: Flags = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[start.role]}
    if cpu_bytes:  # --kv-offloading-size would take the place of the connector between the pools
        offloading = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"cpu_bytes_to_use": round(cpu_bytes)},
        }
        config = {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": [config, offloading]},
        }
    return {"kv-transfer-config": json.dumps(config)}


def _text_only_flags(start: ServerStart, release: Release, notes: list[str]) -> Flags:
    """An image's tokens must fit into one step, and its encoder takes memory that the plan gives to the cache."""
    if start.has_images or not start.trace.checkpoint.is_multimodal:
        return {}
    notes.append("The plan is for text, so the command turns the model's other inputs off.")
    if release.is_before("0.17"):
        return {"limit-mm-per-prompt": json.dumps({"image": 0, "video": 0, "audio": 0})}
    return {"language-model-only": True}


def _draft_flags(start: ServerStart, notes: list[str]) -> Flags:
    if not (tokens := start.settings.num_speculative_tokens):
        return {}
    drafts = {"method": "eagle3", "model": DRAFT_MODEL} if needs_draft_model(start, notes) else {"method": "mtp"}
    return {"speculative-config": json.dumps({**drafts, "num_speculative_tokens": tokens})}


def _context_flags(start: ServerStart, release: Release) -> Flags:
    """vLLM starts only with a context that the config allows, the cache holds and, without chunks, a step holds."""
    own_context = start.checkpoint.context or start.trace.max_context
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
    flags: Flags = {"max-model-len": context}
    if changes := stretched_config(start, context, as_rope_scaling=release.is_before("0.12")):
        flags["hf-overrides"] = changes
    return flags


def _engine_flags(start: ServerStart, release: Release, notes: list[str]) -> Flags:
    settings, flags = start.settings, Flags()
    if settings.gpu_memory_utilization:
        flags["gpu-memory-utilization"] = settings.gpu_memory_utilization
    if start.kv_cache_dtype.startswith(("fp8", "nvfp4")):
        flags["kv-cache-dtype"] = start.kv_cache_dtype.replace("-", "_")
    elif start.kv_cache_dtype != "auto" and start.trace.checkpoint.kv_cache_dtype:
        flags["kv-cache-dtype"] = DTYPES[start.trace.options.compute_dtype]  # vLLM takes no other 16-bit type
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
    if settings.attention_backend == "triton" and release.is_before("0.13"):
        notes.append("Set VLLM_ATTENTION_BACKEND=TRITON_ATTN in the command's environment.")
    elif settings.attention_backend == "triton":
        flags["attention-backend"] = "TRITON_ATTN"
    return flags
