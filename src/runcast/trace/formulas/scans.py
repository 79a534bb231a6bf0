"""Linear attention and state-space layers.

They are counted as the recurrence that defines them, token by token. Kernels that go in chunks do more arithmetic.
"""

from dataclasses import replace
from typing import Any

from runcast.trace.formulas.registry import formula
from runcast.trace.trace import Tensor
from runcast.trace.work import ConvolutionPass, Count, ScanPass

# By rule, the tokens from one state to the next that its kernels write out.
CHUNK_TOKENS = {"mamba": 2048, "mamba2": 128, "gated_delta": 64, "kda": 64}
_SILU_FLOPS = 4


def scan_pass(rule: str, value: tuple[int, ...], key: tuple[int, ...]) -> ScanPass:
    """Values are [batch, tokens, heads, width], but Mamba's are [batch, channels, tokens]. An update has no tokens."""
    if rule == "mamba":
        is_update = len(value) == 2
        return ScanPass(rule, value[0], 1 if is_update else value[2], value[1], 1, key[-1 if is_update else -2], 1)
    tokens = value[1] if len(value) == 4 else 1
    key_heads = key[-2] if len(key) == len(value) else 1
    return ScanPass(rule, value[0], tokens, value[-2], key_heads, key[-1], value[-1])


def _written_bytes(out: tuple[Tensor, ...], state: Tensor | None, in_place: bool) -> int:
    return sum(each.stored_bytes for each in out) + (state.stored_bytes if state and in_place else 0)


@formula("scan", "scan")
def scan(
    rule: str, value: Tensor, key: Tensor, state: Tensor | None, out: Any, in_place: bool = False, **_: Any
) -> Count:
    part = scan_pass(rule, value.shape, key.shape)
    decays = part.tokens * part.state_elements
    return Count(decays, (part,), written_bytes=_written_bytes(out, state, in_place))


@formula("scan", "scan_backward")
def scan_backward(rule: str, value: Tensor, key: Tensor, **_: Any) -> Count:
    part = replace(scan_pass(rule, value.shape, key.shape), backward=True)
    return Count(2 * part.tokens * part.state_elements, (part,))


def _convolution_pass(value: Tensor, weight: Tensor) -> ConvolutionPass:
    batch, channels, *rest = value.shape
    size = tuple(rest) or (1,)
    return ConvolutionPass(batch, channels, channels, size, size, weight.shape[-1:], (1,), groups=channels)


@formula("scan", "short_convolution")
def short_convolution(
    value: Tensor, key: Tensor, state: Tensor | None, out: Any, in_place: bool = False, **_: Any
) -> Count:
    parts = (_convolution_pass(value, key),)
    return Count(_SILU_FLOPS * value.elements, parts, written_bytes=_written_bytes(out, state, in_place))


@formula("scan", "short_convolution_backward")
def short_convolution_backward(value: Tensor, key: Tensor, needs: tuple[bool, ...], **_: Any) -> Count:
    passes = zip(("input_gradient", "weight_gradient"), needs, strict=False)
    parts = tuple(replace(_convolution_pass(value, key), which=which) for which, needed in passes if needed)
    read_bytes = 2 * value.stored_bytes + key.stored_bytes  # with the result's gradient
    return Count(2 * _SILU_FLOPS * value.elements, parts, read_bytes)
