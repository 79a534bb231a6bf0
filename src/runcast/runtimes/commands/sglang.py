"""The commands that start SGLang and its router. Their flags are from the source of each release."""

from math import ceil

from runcast.runtimes.commands.flags import (
    DRAFT_MODEL,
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
from runcast.runtimes.serving_facts import Release
from runcast.runtimes.shell_words import Flags, command_line

# Its router has no policy that looks at every server's load. The nearest takes the lighter of two.
_POLICIES = {"random": "random", "least-loaded": "power_of_two", "prefix": "cache_aware"}
_CACHE_DTYPES = {"fp8": "fp8_e4m3", "fp8-e4m3": "fp8_e4m3", "fp8-e5m2": "fp8_e5m2"}
_RENDEZVOUS_PORT = 20000
_DISPATCHED_TOKENS = 128  # that DeepEP's buffers for decoding take from a device, unless they are made larger


def sglang_commands(deployment: DeploymentStart, release: Release) -> ServeCommands:
    notes = list(deployment.decode.checkpoint.notes)
    # By default it listens only to its own node, where the router need not be.
    address: Flags = {"host": OWN_NODE} if deployment.needs_router else {}
    prefill = _server(deployment.prefill, release, address, notes) if deployment.prefill else ()
    decode = _server(deployment.decode, release, address, notes)
    router = _router(deployment, notes) if deployment.needs_router else None
    notes += address_notes(deployment, (*prefill, *decode))
    return ServeCommands(decode, prefill, router, tuple(dict.fromkeys(notes)))


def _router(deployment: DeploymentStart, notes: list[str]) -> str:
    flags: Flags = {"policy": _POLICIES[deployment.routing]}
    if deployment.prefill:
        decode_policy = "round_robin" if deployment.routing == "random" else "power_of_two"
        flags |= {"pd-disaggregation": True, "decode-policy": decode_policy}
    if deployment.routes_to_replicas:
        flags["dp-aware"] = True
    if "power_of_two" in flags.values():
        notes.append(
            "SGLang's router takes the less loaded of two servers, where the plan took the least loaded of all."
        )
    return command_line(["python", "-m", "sglang_router.launch_router"], flags | server_url_flags(deployment))


def _server(start: ServerStart, release: Release, address: Flags, notes: list[str]) -> tuple[str, ...]:
    flags: Flags = {"model-path": checkpoint_argument(start)}
    flags |= weights_flags(start, notes) | _layout_flags(start, release) | _step_flags(start)
    flags |= _context_flags(start, release) | _cache_flags(start) | _engine_flags(start, release)
    flags |= _draft_flags(start, notes)
    if start.role != "both":
        flags["disaggregation-mode"] = start.role
    nodes: list[Flags] = [{}]
    if start.nodes > 1:
        joined = {"nnodes": start.nodes, "dist-init-addr": f"{HEAD_NODE}:{_RENDEZVOUS_PORT}"}
        nodes = [joined | {"node-rank": rank} for rank in range(start.nodes)]
    program = ["python", "-m", "sglang.launch_server"]
    return tuple(command_line(program, flags | address | own, _environment(start)) for own in nodes)


def _layout_flags(start: ServerStart, release: Release) -> Flags:
    """Its tensor parallelism spans all the replicas that share experts."""
    layout, flags = start.layout, Flags()
    if layout.tp * layout.dp > 1:
        flags["tp-size"] = layout.tp * layout.dp
    if layout.pp > 1:
        flags["pp-size"] = layout.pp
    if layout.ep > 1:
        flags["ep-size"] = layout.ep
    if layout.dp > 1:
        if release.is_before("1.0"):
            flags |= {"dp-size": layout.dp, "enable-dp-attention": True}
        else:
            flags["attn-dp-size"] = layout.dp
        flags["enable-dp-lm-head"] = True
        if layout.tp == 1:  # otherwise it would divide the dense layers among all the replicas
            flags["moe-dense-tp-size"] = 1
    if start.dispatches_tokens:
        mode = {"both": "auto", "prefill": "normal", "decode": "low_latency"}[start.role]
        flags |= {"moe-a2a-backend": "deepep", "deepep-mode": mode}
    if start.redundant_experts:
        flags |= {"enable-eplb": True, "ep-num-redundant-experts": start.redundant_experts}
    return flags


def _step_flags(start: ServerStart) -> Flags:
    """It divides the requests and the chunks among the replicas that share experts."""
    replicas = start.layout.dp
    flags: Flags = {"max-running-requests": start.max_num_seqs * replicas}
    if start.role == "decode":
        return flags
    if start.chunked_prefill:
        return flags | {"chunked-prefill-size": start.max_num_batched_tokens * replicas}
    return flags | {"chunked-prefill-size": -1, "max-prefill-tokens": start.max_num_batched_tokens}


def _environment(start: ServerStart) -> dict[str, int]:
    tokens = start.max_num_seqs * (1 + (start.settings.num_speculative_tokens or 0))
    if start.dispatches_tokens and start.role != "prefill" and tokens > _DISPATCHED_TOKENS:
        return {"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": tokens}
    return {}


def _context_flags(start: ServerStart, release: Release) -> Flags:
    context = start.settings.max_model_len
    changes = stretched_config(start, context or start.longest_request, as_rope_scaling=release.is_before("0.5.10"))
    if changes:
        return {"context-length": context or start.longest_request, "json-model-override-args": changes}
    return {"context-length": context} if context else {}


def _cache_flags(start: ServerStart) -> Flags:
    settings, flags = start.settings, Flags()
    if settings.gpu_memory_utilization:
        flags["mem-fraction-static"] = settings.gpu_memory_utilization
    elif start.layout.dp > 1 and start.memory_share:  # it would set memory aside for the chunks of all the replicas
        flags["mem-fraction-static"] = round(start.memory_share, 3)
    if start.kv_cache_dtype != "auto":
        if dtype := _CACHE_DTYPES.get(start.kv_cache_dtype):
            flags["kv-cache-dtype"] = dtype
        elif start.trace.checkpoint.kv_cache_dtype:  # which it would follow
            flags["kv-cache-dtype"] = "nvfp4" if start.kv_cache_dtype == "nvfp4" else "bf16"
    if settings.enable_prefix_caching is False:
        flags["disable-radix-cache"] = True
    elif cpu_bytes := start.cpu_cache_bytes:  # in whole gigabytes, for each device
        device_gigabytes = ceil(cpu_bytes / (start.layout.tp * start.layout.pp) / 1e9)
        flags |= {"enable-hierarchical-cache": True, "hicache-size": device_gigabytes}
    return flags


def _engine_flags(start: ServerStart, release: Release) -> Flags:
    settings, flags = start.settings, Flags()
    has_graphs_by_phase = not release.is_before("0.5.14")
    if settings.enforce_eager and has_graphs_by_phase:
        flags |= {"disable-decode-cuda-graph": True, "disable-prefill-cuda-graph": True}
    elif settings.enforce_eager:
        flags["disable-cuda-graph"] = True
    elif tokens := settings.max_cudagraph_capture_size:
        requests = max(tokens // (1 + (settings.num_speculative_tokens or 0)), 1)
        flags["cuda-graph-max-bs-decode" if has_graphs_by_phase else "cuda-graph-max-bs"] = requests
    if settings.async_scheduling is False:
        flags["disable-overlap-schedule"] = True
    if settings.attention_backend == "triton":
        flags["attention-backend"] = "triton"
    return flags


def _draft_flags(start: ServerStart, notes: list[str]) -> Flags:
    """One chain of drafts. Its count of draft tokens includes the request's own."""
    if not (tokens := start.settings.num_speculative_tokens):
        return {}
    flags: Flags = {"speculative-algorithm": "EAGLE"}
    if needs_draft_model(start, notes):
        flags = {"speculative-algorithm": "EAGLE3", "speculative-draft-model-path": DRAFT_MODEL}
    return flags | {
        "speculative-num-steps": tokens,
        "speculative-eagle-topk": 1,
        "speculative-num-draft-tokens": tokens + 1,
    }
