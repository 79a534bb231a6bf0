"""How much of a device's memory each engine gives to its cache."""

from typing import NamedTuple

from runcast.jobs.serving.engines import Engine

_GIB, _MIB = 2**30, 2**20
# The driver's context is there before an engine first looks at the free memory.
_CONTEXT_BYTES = 0.6 * _GIB
# vLLM keeps this share of a step's peak free, on top of the peak itself.
_MARGIN_SHARE = 0.75
# SGLang's estimates, which do not look at the model.
_BYTES_PER_STEP_TOKEN, _LEAST_STEP_TOKENS = 1.5 * _MIB, 2048
_BYTES_PER_GRAPHED_REQUEST = 2 * _MIB
_PROMPT_GRAPHS_BYTES = 0.4 * _GIB
_MULTIMODAL_SHARE = 0.95
_LONG_CONTEXT_TOKENS = 8192


class Needs(NamedTuple):
    """What one device holds beside the cache, and the settings that an engine estimates that from."""

    weights_bytes: float
    step_bytes: float  # at the peak of the largest step
    runtime_bytes: float  # outside torch, such as the buffers for collectives
    graph_bytes: float
    step_tokens: int
    replica_devices: int
    context: int | None
    is_multimodal: bool


def cache_bytes(engine: Engine, memory_bytes: float, needs: Needs) -> float:
    if engine.memory_rule == "static-fraction":
        return _static_fraction(engine, memory_bytes, needs) * (memory_bytes - _CONTEXT_BYTES) - needs.weights_bytes
    share = engine.gpu_memory_utilization
    assert share is not None
    used_bytes = needs.weights_bytes + needs.step_bytes + needs.runtime_bytes
    if engine.counts_graphs:
        used_bytes += needs.graph_bytes
    if engine.memory_rule == "share-of-free":
        return (memory_bytes - used_bytes) * share
    budget_bytes = memory_bytes * share
    if engine.memory_rule == "measured":  # all that is free after a warm-up, less a margin, unless the share is less
        margin_bytes = max(engine.reserved_gib * _GIB, _MARGIN_SHARE * needs.step_bytes)
        budget_bytes = min(budget_bytes, memory_bytes - _CONTEXT_BYTES - margin_bytes)
    return budget_bytes - used_bytes


def _static_fraction(engine: Engine, memory_bytes: float, needs: Needs) -> float:
    """SGLang's mem_fraction_static, which covers the weights and the cache and nothing else."""
    fraction = engine.gpu_memory_utilization
    if fraction is None:
        reserved_bytes = (engine.reserved_gib + engine.reserved_gib_per_device * needs.replica_devices) * _GIB
        if engine.reserves_for_steps:
            reserved_bytes += max(needs.step_tokens, _LEAST_STEP_TOKENS) * _BYTES_PER_STEP_TOKEN
            reserved_bytes += engine.decode_graph_tokens * _BYTES_PER_GRAPHED_REQUEST
            if engine.prompt_graph_tokens:
                reserved_bytes += _PROMPT_GRAPHS_BYTES
        fraction = 1 - max(reserved_bytes, engine.least_reserved_gib * _GIB) / memory_bytes
        if needs.is_multimodal:
            fraction *= _MULTIMODAL_SHARE
    if (needs.context or 0) > _LONG_CONTEXT_TOKENS:
        fraction *= engine.long_context_share
    return fraction
