"""Optimizer steps."""

from typing import Any

from runcast.trace.formulas.registry import formula
from runcast.trace.optimizer_kinds import OPTIMIZER_KINDS
from runcast.trace.trace import Tensor
from runcast.trace.work import Count

# Per parameter. Adam: two moving averages (7), the denominator (3) and the update (3). AdamW adds the decay.
_FLOPS = {"sgd": 2, "adam": 13, "adamw": 14, "adafactor": 15}


@formula("optimizer", "optimizer_step")
def optimizer_step(kind: str, params: tuple[Tensor, ...], states: int, **_: Any) -> Count:
    """Bytes are those of one fused pass over weights, gradients and state. Momentum adds two FLOPs to SGD."""
    size_bytes = sum(tensor.stored_bytes for tensor in params)
    elements, known = sum(tensor.elements for tensor in params), OPTIMIZER_KINDS[kind]
    flops_each = _FLOPS[known.rule]
    if known.rule == "sgd":
        flops_each += 2 * states
    if known.eight_bit:
        state_bytes = states * elements
    elif known.paged:
        state_bytes = states * 4 * elements
    else:
        state_bytes = states * size_bytes
    flops = flops_each * elements
    return Count(flops, read_bytes=2 * size_bytes + state_bytes, written_bytes=size_bytes + state_bytes)
