"""The commands that start one replica under vLLM."""

import json
import shlex
from math import ceil
from typing import Any, NamedTuple

from runcast.jobs.serving.replica import Replica

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "tf32": "float32"}
_SWITCHES = ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling")
_HEAD_NODE, _DRAFT_MODEL = "HEAD_NODE_IP", "DRAFT_MODEL"
# Of the longest request that the predicted cache holds, the share that vLLM is asked to allow.
_CONTEXT_SHARE = 0.9


class ServedCheckpoint(NamedTuple):
    name: str  # a folder or a Hugging Face id
    context: int | None = None  # that its config states, where YaRN must stretch that to the model's limit
    rope_theta: float | None = None
    notes: tuple[str, ...] = ()


class ServeCommands(NamedTuple):
    first: str
    others: tuple[str, ...]  # one for each further node
    notes: tuple[str, ...]


def vllm_commands(checkpoint: ServedCheckpoint, replica: Replica, longest: int) -> ServeCommands:
    """`longest` is the longest request with its answer. Limits are spelled out, since their defaults change."""
    layout, settings, trace, release = replica.job.layout, replica.job.server, replica.trace, replica.job.engine.release
    dtype, notes = trace.options.compute_dtype, list(checkpoint.notes)
    flags: dict[str, Any] = {}
    if dtype != "bf16":
        flags["dtype"] = _DTYPES[dtype]
    stored = sorted({each.quantized for each in trace.parameters if each.quantized})
    if replica.what_if == "fp8" and not stored:
        flags["quantization"] = "fp8"
    elif replica.what_if or (stored and not trace.options.quantize):
        notes.append(f"The command needs a checkpoint with {replica.what_if or dtype} weights in place of this one.")
    if trace.options.trust_remote_code:
        flags["trust-remote-code"] = True
    if layout.tp > 1:
        flags["tensor-parallel-size"] = layout.tp
    if layout.pp > 1:
        flags["pipeline-parallel-size"] = layout.pp
    if layout.ep > 1:
        flags["enable-expert-parallel"] = True
    flags |= {"max-num-seqs": replica.policy.max_requests, "max-num-batched-tokens": replica.policy.max_tokens}
    flags |= _context_flags(checkpoint, replica, longest)
    flags |= _engine_flags(replica)
    if trace.checkpoint.is_multimodal:
        # An image's tokens must fit into one step, and its encoder takes memory that the plan gives to the cache.
        if release.is_before("0.17"):
            flags["limit-mm-per-prompt"] = json.dumps({"image": 0, "video": 0, "audio": 0})
        else:
            flags["language-model-only"] = True
        notes.append("The plan is for text, so the command turns the model's other inputs off.")
    if settings.num_speculative_tokens:
        drafts = {"method": "mtp"} if trace.checkpoint.has_draft_layers else {"method": "eagle3", "model": _DRAFT_MODEL}
        flags["speculative-config"] = json.dumps(drafts | {"num_speculative_tokens": settings.num_speculative_tokens})
        if not trace.checkpoint.has_draft_layers:
            notes.append(f"The checkpoint has no layers that draft. Put an EAGLE model in place of {_DRAFT_MODEL}.")

    if (nodes := _nodes(replica)) == 1:
        return ServeCommands(_command(checkpoint, flags), (), tuple(notes))
    if release.is_before("0.11.1"):
        notes.append(f"A replica spans {nodes} nodes. Join them in a Ray cluster, then run the command on one.")
        return ServeCommands(_command(checkpoint, flags | {"distributed-executor-backend": "ray"}), (), tuple(notes))
    notes.append(f"A replica spans {nodes} nodes. Put the address of its first in place of {_HEAD_NODE}.")
    flags |= {"nnodes": nodes, "master-addr": _HEAD_NODE}
    others = (_command(checkpoint, flags | {"node-rank": rank, "headless": True}) for rank in range(1, nodes))
    return ServeCommands(_command(checkpoint, flags | {"node-rank": 0}), tuple(others), tuple(notes))


def _context_flags(checkpoint: ServedCheckpoint, replica: Replica, longest: int) -> dict[str, Any]:
    """vLLM starts only with a context that the config allows, the cache holds and, without chunks, a step holds."""
    own_context = checkpoint.context or replica.trace.max_context
    context = replica.job.server.max_model_len
    if not context:
        limits = [own_context] if own_context else []
        if cached := replica.longest_cached(_CONTEXT_SHARE):
            limits.append(cached // 1024 * 1024)
        if not replica.policy.chunked:
            limits.append(replica.policy.max_tokens)
        context = max(longest, min(limits)) if limits else None
        if context == own_context:
            return {}
    flags: dict[str, Any] = {"max-model-len": context}
    if context and checkpoint.context and context > checkpoint.context:
        stretched = replica.trace.max_context or context
        yarn = {
            "rope_type": "yarn",
            "factor": stretched / checkpoint.context,
            "original_max_position_embeddings": checkpoint.context,
        }
        if replica.job.engine.release.is_before("0.12"):
            overrides: dict[str, Any] = {"rope_scaling": yarn}
        else:
            overrides = {"rope_parameters": yarn | {"rope_theta": checkpoint.rope_theta}}
        flags["hf-overrides"] = json.dumps(overrides | {"max_position_embeddings": stretched})
    return flags


def _engine_flags(replica: Replica) -> dict[str, Any]:
    settings, release = replica.job.server, replica.job.engine.release
    flags: dict[str, Any] = {}
    if settings.gpu_memory_utilization:
        flags["gpu-memory-utilization"] = settings.gpu_memory_utilization
    if replica.kv_cache_dtype.startswith(("fp8", "nvfp4")):
        flags["kv-cache-dtype"] = replica.kv_cache_dtype.replace("-", "_")
    elif replica.kv_cache_dtype != "auto" and replica.trace.checkpoint.kv_cache_dtype:
        flags["kv-cache-dtype"] = _DTYPES[replica.trace.options.compute_dtype]  # vLLM takes no other 16-bit type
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


def _nodes(replica: Replica) -> int:
    """vLLM gives each node the same number of devices."""
    devices = replica.job.layout.tp * replica.job.layout.pp
    fewest = ceil(devices / replica.job.cluster.node_devices)
    return next(nodes for nodes in range(fewest, devices + 1) if devices % nodes == 0)


def _command(checkpoint: ServedCheckpoint, flags: dict[str, Any]) -> str:
    words = ["vllm", "serve", f"./{checkpoint.name}" if checkpoint.name.startswith("-") else checkpoint.name]
    for flag, value in flags.items():
        words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    return shlex.join(words)
