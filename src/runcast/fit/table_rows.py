"""Which kernels a row of a published operator table timed."""

from collections.abc import Callable, Iterator

from runcast.base.files.tables import Row
from runcast.runtimes.kernels import (
    DTYPE_BYTES,
    Attention,
    Collective,
    Convolution,
    Kernel,
    Matmul,
    MemoryBoundKernel,
    MemoryBoundKind,
    Pass,
)

# Each gives (kernel, the column that holds its milliseconds).
Reader = Callable[[Row, str, str], Iterator[tuple[Kernel, str]]]

_PASSES: dict[Pass, str] = {
    "forward": "latency_ms",
    "input_gradient": "bwd_input_ms",
    "weight_gradient": "bwd_weight_ms",
}
# Operator -> (kind, tensors read).
_VECTOR_OPERATORS: dict[str, tuple[MemoryBoundKind, int]] = {
    **dict.fromkeys(("add", "mul", "div", "pow"), ("elementwise", 2)),
    **dict.fromkeys(("add_scalar", "mul_scalar", "div_scalar", "pow_scalar"), ("elementwise", 1)),
    **dict.fromkeys(("relu", "gelu", "tanh"), ("elementwise", 1)),
    "softmax": ("softmax", 1),
    "layer_norm": ("layer_norm", 1),
    "rms_norm": ("fused", 1),
    "silu_and_mul": ("fused", 2),
}


def _whole(row: Row, column: str, least: int = 1) -> int:
    number = row.number(column)
    if number < least or number != int(number) or number > 2**40:
        raise row.error(f"{column} must be a whole number from {least} to 2^40, not {row.text(column)}.")
    return int(number)


def _matmul(row: Row, operator: str, dtype: str) -> Iterator[tuple[Kernel, str]]:
    yield Matmul(_whole(row, "batch"), _whole(row, "m"), _whole(row, "n"), _whole(row, "k"), dtype), "latency_ms"


def _convolution(row: Row, operator: str, dtype: str) -> Iterator[tuple[Kernel, str]]:
    size, window, stride = ((_whole(row, f"{of}_h"), _whole(row, f"{of}_w")) for of in ("in", "kernel", "stride"))
    pads = _whole(row, "pad_h", 0), _whole(row, "pad_w", 0)
    out = tuple((i + 2 * p - w) // s + 1 for i, p, w, s in zip(size, pads, window, stride, strict=True))
    shape = _whole(row, "batch"), _whole(row, "in_channels"), _whole(row, "out_channels")
    for which, column in _PASSES.items():
        if row.text(column):
            # The one source of half-precision rows calls cuDNN itself, with channels last.
            yield Convolution(*shape, size, out, window, stride, dtype, 1, dtype == "fp16", which), column


def _vector(row: Row, operator: str, dtype: str) -> Iterator[tuple[Kernel, str]]:
    if operator in _VECTOR_OPERATORS:
        kind, reads = _VECTOR_OPERATORS[operator]
        length = _whole(row, "cols")
        elements = _whole(row, "rows") * length
        size = int(elements * DTYPE_BYTES[dtype])
        name = operator.removesuffix("_scalar")
        yield MemoryBoundKernel(kind, reads * size, size, elements, dtype, row_length=length, name=name), "latency_ms"


def _attention(row: Row, operator: str, dtype: str) -> Iterator[tuple[Kernel, str]]:
    queries = _whole(row, "q_len")
    requests = ((_whole(row, "batch"), queries, queries + _whole(row, "past_len", 0)),)
    heads = _whole(row, "heads"), _whole(row, "kv_heads"), _whole(row, "head_dim")
    causal = operator != "attention_encoder"
    window = _whole(row, "window", 0)
    # These rows time a library's slow fallback, at up to nine times the usual cost, and say nothing of the GPU.
    if heads[2] <= 256 and not (window and queries == 1):
        yield Attention(requests, *heads, dtype, causal, window, serving=True), "latency_ms"


def _collective(row: Row, operator: str, dtype: str) -> Iterator[tuple[Kernel, str]]:
    size, devices = int(_whole(row, "elements") * DTYPE_BYTES[dtype]), _whole(row, "num_gpus")
    for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        if kind.replace("_", "") == operator.replace("_", ""):
            yield Collective(kind, size, devices), "latency_ms"


# The columns that give a row's shape -> its reader.
READERS: dict[tuple[str, ...], Reader] = {
    ("batch", "m", "n", "k"): _matmul,
    ("batch", "in_channels", "out_channels", "in_h", "in_w", "kernel_h", "stride_h"): _convolution,
    ("rows", "cols"): _vector,
    ("batch", "q_len", "past_len", "heads", "kv_heads", "head_dim", "window"): _attention,
    ("num_gpus", "elements"): _collective,
}
