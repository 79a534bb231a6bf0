"""What must have been measured for a kernel's price to rest on evidence."""

from runcast.runtimes.kernels import (
    Attention,
    Collective,
    Convolution,
    ExpertExchange,
    Experts,
    Indexer,
    Kernel,
    Matmul,
    MemoryBoundKernel,
    Scan,
    StoredMatmul,
)
from runcast.step.costs.datasheet.attention_cost import is_latent
from runcast.step.costs.datasheet.experts_cost import format_of
from runcast.step.costs.datasheet.scan_cost import updates_in_place

_COLLECTIVES, _OWN_ALL_REDUCE, _EXCHANGES = "collectives", "an engine's all-reduce", "dispatch and combine"
BETWEEN_DEVICES = (_COLLECTIVES, _OWN_ALL_REDUCE, _EXCHANGES)

_WITH_THE_HOST = {"offload": "copies to or from the host", "host_update": "optimizer steps on the host"}
_SCANS = {"mamba": "Mamba", "mamba2": "Mamba-2", "gated_delta": "gated delta net", "kda": "Kimi delta attention"}
_EXPERTS = {
    "half": "half-precision experts",
    "fp8": "fp8 experts",
    "block": "block-scaled fp8 experts",
    "fp4": "fp4 experts",
    "w4a8": "fp8 experts with 4-bit weights",
    "mxfp4": "half-precision experts with mxfp4 weights",
    "marlin": "half-precision experts with narrow weights",
}


def topic_of(kernel: Kernel) -> str:
    """Empty for memory-bound kernels."""
    match kernel:
        case MemoryBoundKernel():
            return ""
        case Collective(kind="all_reduce", serving=True):
            return _OWN_ALL_REDUCE
        case Collective():
            return _WITH_THE_HOST.get(kernel.kind, _COLLECTIVES)
        case ExpertExchange():
            return _EXCHANGES
        case Experts():
            return _EXPERTS[format_of(kernel)]
        case Scan():
            step = "backward" if kernel.backward else "decoding" if updates_in_place(kernel) else "scan"
            return f"{_SCANS[kernel.rule]} {step}"
        case Matmul():
            name = f"{_arithmetic(kernel.dtype)} {'grouped matmul' if kernel.grouped else 'matmul'}"
            return f"{name} with {kernel.weight_dtype} weights" if kernel.weight_dtype else name
        case Convolution():
            return _in_pass(f"{_arithmetic(kernel.dtype)} convolution", kernel.which != "forward")
    assert not isinstance(kernel, StoredMatmul)  # PyTorch launches none
    if isinstance(kernel, Indexer) or (isinstance(kernel, Attention) and kernel.selected):
        return _in_pass("sparse attention", kernel.backward)
    if isinstance(kernel, Attention) and is_latent(kernel):
        return _in_pass("latent attention", kernel.backward)
    return _in_pass(f"{_arithmetic(kernel.dtype)} {type(kernel).__name__.lower()}", kernel.backward)


def _arithmetic(dtype: str) -> str:
    return "half-precision" if dtype in ("fp16", "bf16") else dtype


def _in_pass(name: str, backward: bool) -> str:
    return f"{name} backward" if backward else name
