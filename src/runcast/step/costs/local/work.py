"""What each kernel of a local engine has to do, as plain numbers."""

from typing import NamedTuple

from runcast.runtimes.kernels import Attention, Collective, Kernel, MemoryBoundKernel, Scan, StoredMatmul, keys_seen

PRODUCT, ATTENTION, SCAN, SMALL, UPLOAD, CROSSING, STEP = range(7)

# ggml's types, by how their blocks are unpacked. Those that are not listed shift and mask bits.
_UNPACKING = {
    "float": ("f32", "f16", "bf16", "mlx-bf16", "mlx-fp16", "mlx-f16"),
    "bytes": ("q8_0", "mlx-8bit"),
    "nibbles": ("q4_0", "q4_1", "mlx-4bit"),
    "k-quant": ("q4_k",),
    "table": ("iq4_nl", "iq4_xs", "mxfp4", "nvfp4", "mlx-mxfp4", "mlx-nvfp4"),
    "codebook": ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
}
_UNPACKING_OF = {name: kind for kind, names in _UNPACKING.items() for name in names}
_USUAL_HEAD = 128
_PROMPT_TOKENS = 64


class Work(NamedTuple):
    """In arrays over many kernels, each field is a column."""

    kind: int
    tokens: float = 1
    size_bytes: float = 0  # of the weights, the cache or the state, or what a small operator moves
    macs: float = 0
    outputs: float = 0  # of a product; for attention, the scores
    inputs: float = 0  # of a product; for attention, the queries' heads that share a key
    experts: float = 1
    chosen: float = 1
    is_uploaded: float = 0
    is_unfused: float = 0


def work_of(kernel: Kernel) -> Work:
    if isinstance(kernel, StoredMatmul):
        return Work(
            PRODUCT,
            tokens=kernel.tokens,
            size_bytes=kernel.size_bytes,
            macs=kernel.tokens * kernel.chosen * kernel.outputs * kernel.inputs,
            outputs=kernel.outputs,
            inputs=kernel.inputs,
            experts=kernel.experts,
            chosen=kernel.chosen,
            is_uploaded=kernel.is_uploaded,
        )
    if isinstance(kernel, Attention):
        return _attention(kernel)
    if isinstance(kernel, Scan):
        return Work(SCAN, kernel.tokens, size_bytes=2 * 4 * kernel.state_elements, macs=kernel.macs)
    if isinstance(kernel, Collective):
        return Work(UPLOAD if kernel.kind == "offload" else CROSSING, size_bytes=kernel.size_bytes)
    assert isinstance(kernel, MemoryBoundKernel)
    return Work(STEP if kernel.name == "step" else SMALL, size_bytes=kernel.read_bytes + kernel.written_bytes)


def _attention(kernel: Attention) -> Work:
    is_unfused = kernel.library == "unfused"
    pairs = cached = 0.0
    for count, queries, keys in kernel.requests:
        held = min(keys, kernel.window + queries) if kernel.window else keys
        # Without flash attention, masked scores are computed too.
        pairs += count * queries * (held if is_unfused else keys_seen(queries, keys, most=kernel.window))
        cached += count * held
    return Work(
        ATTENTION,
        tokens=max(queries for _, queries, _ in kernel.requests),
        size_bytes=cached * kernel.kv_heads * kernel.key_bytes,
        macs=pairs * kernel.heads * 2 * kernel.head_dim,
        outputs=pairs * kernel.heads,
        inputs=kernel.heads / kernel.kv_heads,
        is_unfused=is_unfused,
    )


def traits_of(kernel: Kernel) -> dict[str, str]:
    """What chooses a kernel's code, and so its fitted numbers."""
    if isinstance(kernel, StoredMatmul):
        name = kernel.format.partition("-g")[0]
        weights = "experts" if kernel.experts > 1 else "dense"
        return {
            "format": name,
            "unpacking": _UNPACKING_OF.get(name, "bits"),
            "weights": weights,
            "rows": _rows(kernel.tokens),
        }
    if isinstance(kernel, Attention):
        return {
            "attention": kernel.library or "flash",
            "heads": _heads(kernel.head_dim),
            "cache": "float" if kernel.dtype in _UNPACKING["float"] else "quantised",
        }
    if isinstance(kernel, MemoryBoundKernel) and kernel.row_length:
        return {"rows": _rows(kernel.elements // kernel.row_length)}
    return {}


def _heads(size: int) -> str:
    """Latent attention has the widest."""
    if size <= _USUAL_HEAD:
        return "usual"
    return "wide" if size <= 2 * _USUAL_HEAD else "widest"


def _rows(tokens: int) -> str:
    """One token has kernels of its own, and a graph that is replayed. Many are those of a prompt."""
    if tokens <= 1:
        return "one"
    return "few" if tokens < _PROMPT_TOKENS else "many"
