"""A kernel as the regression sees it."""

from dataclasses import dataclass
from math import log2, prod

from runcast.runtimes.kernels import (
    DTYPE_BYTES,
    Attention,
    Collective,
    Convolution,
    ExpertExchange,
    Experts,
    Indexer,
    Kernel,
    Matmul,
    MemoryBoundKernel,
    Recurrent,
    Scan,
    StoredMatmul,
)

# Time per byte rises as operands outgrow a core's own cache, then the shared one. The fit finds by how much.
CACHE_STEPS_BYTES = (2**20, 24 * 2**20)
_FEW_ROWS = 12


@dataclass(frozen=True, slots=True)
class Features:
    path: tuple[str, ...]  # from the family down to the variant: kernels that share more of it behave more alike
    terms: tuple[float, ...]  # amounts of work, each with a cost to be fitted; the same ones throughout a family
    place: tuple[float, ...]  # where the shape lies among its family's, in doublings
    flops: float
    moved_bytes: float


def features_of(kernel: Kernel) -> Features:
    assert not isinstance(kernel, StoredMatmul)  # PyTorch launches none
    match kernel:
        case Matmul():
            return _matmul(kernel)
        case Convolution():
            return _convolution(kernel)
        case Attention():
            return _attention(kernel)
        case Recurrent():
            return _recurrent(kernel)
        case MemoryBoundKernel():
            return _memory_bound(kernel)
        case Experts():
            weight_bytes = kernel.reached * kernel.expert_weights * _item_bytes(kernel.weight_dtype or kernel.dtype)
            row_bytes = 2 * kernel.rows * (kernel.hidden + kernel.width) * _item_bytes(kernel.dtype)
            return _by_roofline(("experts", kernel.dtype, "fused"), kernel.macs, weight_bytes + row_bytes)
        case Indexer():
            keys = sum(count * keys for count, _, keys in kernel.requests)
            moved = keys * kernel.head_dim * _item_bytes(kernel.dtype) + 2 * kernel.pairs * _item_bytes("fp32")
            return _by_roofline(("indexer", kernel.dtype, "top-k"), kernel.macs, moved, kernel.backward)
        case Scan():
            moved = kernel.token_elements * _item_bytes(kernel.dtype)
            moved += 2 * kernel.state_elements * _item_bytes(kernel.state_dtype)
            return _by_roofline(("scan", kernel.dtype, kernel.rule), kernel.macs, moved, kernel.backward)
        case Collective() | ExpertExchange():
            raise TypeError("a collective's cost is that of a link, which is not measured")


def beyond(size_bytes: float, cache_bytes: float) -> float:
    """The share of a working set that misses a cache, rising smoothly from 0 to 1."""
    return size_bytes**2 / (size_bytes**2 + cache_bytes**2)


def _doublings(*sizes: float) -> tuple[float, ...]:
    return tuple(log2(max(size, 1)) for size in sizes)


def _item_bytes(dtype: str) -> float:
    return DTYPE_BYTES.get(dtype, 4)


def _by_roofline(path: tuple[str, ...], macs: float, moved_bytes: float, backward: bool = False) -> Features:
    """For a kernel that PyTorch lacks: its arithmetic and its bytes are all that a calibration knows of it."""
    passes = 3 if backward else 1
    flops, moved = 2 * macs * passes, moved_bytes * passes
    return Features(path, (1, flops, moved), _doublings(flops, moved), flops, moved)


def _matmul(kernel: Matmul) -> Features:
    batch, m, n, k = kernel.batch, kernel.m, kernel.n, kernel.k
    item = _item_bytes(kernel.dtype)
    left, right, out = (
        batch * m * k * item,
        batch * k * n * _item_bytes(kernel.weight_dtype or kernel.dtype),
        batch * m * n * item,
    )
    # Libraries have separate code for a vector, for a few rows, and for matrices worth repacking.
    regime = "vector" if m == 1 else "thin" if min(m, n, k) <= _FEW_ROWS else "matrix"
    dtype = kernel.dtype + (f" with {kernel.weight_dtype} weights" if kernel.weight_dtype else "")
    return Features(
        ("matmul", dtype, f"{regime} batch" if batch > 1 else regime, kernel.layout),
        (1, kernel.macs, left, right, out, batch, out * beyond(out, CACHE_STEPS_BYTES[0])),
        _doublings(batch**0.5, m**1.5, n, k),
        2 * kernel.macs,
        left + right + out,
    )


def _convolution(kernel: Convolution) -> Features:
    item, window, per_group = _item_bytes(kernel.dtype), prod(kernel.window), kernel.in_channels // kernel.groups
    pixels = kernel.batch * prod(kernel.out_size)
    source = kernel.batch * prod(kernel.in_size) * kernel.in_channels * item
    out, weights = pixels * kernel.out_channels * item, kernel.out_channels * per_group * window * item
    macs = pixels * kernel.out_channels * per_group * window
    kind = "dense" if kernel.groups == 1 else "depthwise" if per_group == 1 else "grouped"
    if kind == "dense" and (window == 1 or per_group <= 4):
        kind = "pointwise" if window == 1 else "stem"
    variant = f"{len(kernel.window)}d"
    if kernel.channels_last:
        variant += " channels-last"
    if kernel.batch > 1:
        variant += " batch"
    if max(kernel.stride, default=1) > 1:
        variant += " strided"
    return Features(
        ("convolution", kernel.dtype, kernel.which, kind, variant),
        (1, macs, source, out, weights, (source + out) * beyond(source + out, CACHE_STEPS_BYTES[1])),
        _doublings(
            kernel.batch**0.7,
            kernel.in_channels,
            kernel.out_channels,
            prod(kernel.out_size) ** 0.7,
            window,
            kernel.groups**0.5,
        ),
        2 * macs,
        source + out + weights,
    )


def _attention(kernel: Attention) -> Features:
    width = kernel.head_dim * _item_bytes(kernel.dtype)
    requests = sum(count for count, _, _ in kernel.requests)
    queries = sum(count * query for count, query, _ in kernel.requests)
    keys = sum(count * key for count, _, key in kernel.requests)
    scores = kernel.heads * sum(
        count * query * min(key, kernel.selected or key) for count, query, key in kernel.requests
    )
    skips = kernel.causal and not kernel.masked
    # A causal kernel skips whole blocks of scores, so short sequences gain nothing.
    skipped = scores * beyond(queries / max(requests, 1), 512) / 2 if skips else 0
    rows = kernel.heads * queries
    regime = "backward" if kernel.backward else "decode" if queries <= requests else "forward"
    return Features(
        ("attention", kernel.dtype, regime, "masked" if kernel.masked else "causal" if skips else "full"),
        (
            1,
            (scores - skipped) * kernel.head_dim,
            scores - skipped,
            rows * width,
            kernel.heads * keys * width,
            requests * kernel.heads,
        ),
        _doublings(
            (requests * kernel.heads) ** 0.5, queries / max(requests, 1), keys / max(requests, 1), kernel.head_dim
        ),
        4 * scores * kernel.head_dim * (2.5 if kernel.backward else 1),
        2 * (rows + kernel.kv_heads * keys) * width,
    )


def _recurrent(kernel: Recurrent) -> Features:
    item, gate_size = _item_bytes(kernel.dtype), kernel.gates * kernel.hidden_size
    tokens, state_weights = kernel.batch * kernel.steps, gate_size * kernel.hidden_size * item
    weights = state_weights + gate_size * kernel.input_size * item
    macs = tokens * gate_size * (kernel.input_size + kernel.hidden_size)
    reread = kernel.steps * state_weights
    return Features(
        ("recurrent", kernel.dtype, f"{kernel.gates} gates", "backward" if kernel.backward else "forward"),
        (
            1,
            macs,
            weights,
            reread,
            reread * beyond(state_weights, CACHE_STEPS_BYTES[1]),
            kernel.steps,
            tokens * gate_size,
        ),
        _doublings(kernel.batch**1.5, kernel.steps**0.7, kernel.input_size**0.7, kernel.hidden_size),
        2 * macs * (2 if kernel.backward else 1),
        weights + tokens * (kernel.input_size + kernel.hidden_size) * item,
    )


def _memory_bound(kernel: MemoryBoundKernel) -> Features:
    moved = kernel.read_bytes + kernel.written_bytes
    rows = kernel.elements / kernel.row_length if kernel.row_length else 0
    family = "elementwise" if kernel.kind in ("strided", "fused") else kernel.kind
    name = (kernel.name or kernel.kind).rstrip("_")
    if kernel.backward:
        name += " backward"
    variant: str = kernel.kind
    if kernel.name.endswith("_"):
        variant += " in place"
    if kernel.channels_last:
        variant += " channels-last"
    return Features(
        (family, kernel.dtype, name, variant),
        (1, kernel.elements, moved, *(moved * beyond(moved, step) for step in CACHE_STEPS_BYTES), rows),
        _doublings(
            moved**0.7,
            kernel.row_length**0.7,
            (moved / max(kernel.elements, 1)) ** 2,
            (kernel.flops / max(kernel.elements, 1)),
        ),
        kernel.flops,
        moved,
    )
