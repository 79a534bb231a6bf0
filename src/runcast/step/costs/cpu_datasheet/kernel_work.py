"""What each of PyTorch's CPU kernels asks of a core and of the memory."""

from math import prod

from runcast.runtimes.kernels import (
    DTYPE_BYTES,
    Attention,
    Convolution,
    Kernel,
    Matmul,
    MemoryBoundKernel,
    Recurrent,
    keys_seen,
)
from runcast.step.costs.calibrated.features import beyond, features_of
from runcast.step.costs.cpu_datasheet.team import KernelWork, Team, efficiencies

_TIMED_VECTOR_BITS = 1024
_AMX_GAIN = 16  # over fp32, in bf16
_BLAS_BITS_ON_AMD = 512  # MKL keeps its AVX-512 kernels for Intel's CPUs
_LEAST_ONEDNN_POINTWISE_BATCH = 16
_CAUSAL_BLOCK_TOKENS = 512


def work_of(kernel: Kernel, team: Team) -> KernelWork:
    match kernel:
        case Matmul():
            return _matmul(kernel, team)
        case Convolution():
            return _convolution(kernel, team)
        case Attention():
            return _attention(kernel, team)
        case Recurrent():
            return _recurrent(kernel, team)
        case MemoryBoundKernel():
            return _memory_bound(kernel, team)
        case _:
            return _by_roofline(kernel, team)


def has_instructions_for(dtype: str, team: Team) -> bool:
    if dtype == "bf16":
        return team.has("avx512_bf16", "bf16")
    if dtype == "fp16":  # AVX-512's came with AMX
        return team.has("amx_int8")
    return True


def _flops_per_cycle(team: Team, dtype: str, family: str, *, blas: bool) -> float:
    """Of one core. `blas` says that wide types go to the BLAS library, and not to oneDNN."""
    shares, peak = efficiencies("share_of_peak"), 2 * team.vector_bits / 32
    if not has_instructions_for(dtype, team):
        if dtype == "bf16" and team.has("avx512f"):
            return peak * shares[family] * shares["widened_bf16"]
        fallback = efficiencies("fallback_flops_per_cycle")["matmul" if blas else "convolution"]
        return min(fallback, peak * shares[family])
    narrowing = 4 / DTYPE_BYTES[dtype]
    if dtype in ("bf16", "int8") and team.has("amx_int8") and family != "depthwise":
        return peak * _AMX_GAIN * narrowing / 2 * shares["amx"]
    if dtype == "int8" and not team.has("avx_vnni", "avx512_vnni", "asimddp"):
        narrowing = 2
    if blas and narrowing <= 1 and team.design.startswith("zen"):
        peak = min(peak, 2 * _BLAS_BITS_ON_AMD / 32)
    return peak * narrowing * shares[family]


def _cycles_to_move(size_bytes: float, how: str) -> float:
    return size_bytes / efficiencies("bytes_per_cycle")[how]


def _uncached(size_bytes: float, team: Team) -> float:
    """The part of a kernel's activations that is not in the last cache, half of which holds other things."""
    return size_bytes * beyond(size_bytes, team.processor.cache_bytes / 2 or 1)


def _matmul(kernel: Matmul, team: Team) -> KernelWork:
    item = DTYPE_BYTES[kernel.dtype]
    weights = kernel.batch * kernel.k * kernel.n * DTYPE_BYTES[kernel.weight_dtype or kernel.dtype]
    activations = kernel.batch * kernel.m * (kernel.k + kernel.n) * item
    # The weights are copied into panels first, unless BLAS has a single row to multiply. Narrow types go to oneDNN.
    how = "read_by_product" if kernel.m == 1 and item >= 4 else "packed"
    return KernelWork(
        2 * kernel.macs / _flops_per_cycle(team, kernel.dtype, "matmul", blas=True),
        _cycles_to_move(weights, how) + _cycles_to_move(activations, "streamed"),
        weights + _uncached(activations, team),
        efficiencies("setup_cycles")["narrow_matmul"] if item < 4 else 0.0,
    )


def _convolution(kernel: Convolution, team: Team) -> KernelWork:
    features = features_of(kernel)
    filters = kernel.out_channels * kernel.in_channels // kernel.groups * prod(kernel.window)
    weights = filters * DTYPE_BYTES[kernel.dtype]
    activations = features.moved_bytes - weights
    is_pointwise = prod(kernel.window) == 1 and prod(kernel.stride) == 1 and kernel.groups == 1
    # PyTorch leaves a small pointwise convolution on one thread to BLAS, which reorders nothing.
    if is_pointwise and team.threads == 1 and kernel.batch < _LEAST_ONEDNN_POINTWISE_BATCH:
        rate = _flops_per_cycle(team, kernel.dtype, "matmul", blas=True)
        moving = _cycles_to_move(weights, "packed") + _cycles_to_move(activations, "streamed")
        setup = 0.0
    else:
        rate = _flops_per_cycle(team, kernel.dtype, _convolution_family(kernel, team), blas=False)
        moving = _cycles_to_move(weights, "reordered_weights")
        moving += _cycles_to_move(activations, "streamed" if kernel.channels_last else "read_by_product")
        setup = efficiencies("setup_cycles")["convolution"]
    return KernelWork(features.flops / rate, moving, weights + _uncached(activations, team), setup)


def _convolution_family(kernel: Convolution, team: Team) -> str:
    if kernel.groups > 1 and kernel.groups == kernel.in_channels:
        return "depthwise"
    if team.processor.instruction_set != "x86":
        return "arm_convolution"
    return "convolution" if kernel.which == "forward" else "convolution_gradient"


def _attention(kernel: Attention, team: Team) -> KernelWork:
    scores = 0.0
    for count, queries, keys in kernel.requests:
        # A causal kernel skips whole blocks of scores, so a short sequence gains nothing.
        skips = kernel.causal and not kernel.masked and queries > _CAUSAL_BLOCK_TOKENS
        scores += count * kernel.heads * queries * (keys_seen(queries, keys) if skips else keys)
    passes = 2.5 if kernel.backward else 1
    # Narrow types gain nothing: most of the work on the scores is done in fp32.
    rate = min(_flops_per_cycle(team, dtype, "attention", blas=True) for dtype in (kernel.dtype, "fp32"))
    moved = features_of(kernel).moved_bytes
    return KernelWork(
        passes * scores * (4 * kernel.head_dim / rate + _vector_cycles("softmax", team)),
        _cycles_to_move(moved, "read_by_product"),
        moved,
    )


def _recurrent(kernel: Recurrent, team: Team) -> KernelWork:
    """Every step reads the state's weights again."""
    features = features_of(kernel)
    state_weights = kernel.gates * kernel.hidden_size**2 * DTYPE_BYTES[kernel.dtype]
    gates = kernel.batch * kernel.steps * kernel.gates * kernel.hidden_size
    rate = _flops_per_cycle(team, kernel.dtype, "convolution", blas=False)
    return KernelWork(
        features.flops / rate + gates * _vector_cycles("sigmoid", team),
        _cycles_to_move(features.moved_bytes, "packed") + _cycles_to_move(kernel.steps * state_weights, "cached"),
        features.moved_bytes + kernel.steps * _uncached(state_weights, team),
    )


def _memory_bound(kernel: MemoryBoundKernel, team: Team) -> KernelWork:
    moved = kernel.read_bytes + kernel.written_bytes
    uncached = moved if kernel.kind == "optimizer" else _uncached(moved, team)
    moving = _cycles_to_move(moved - uncached, "cached") + _cycles_to_move(uncached, "streamed")
    computing = kernel.elements * _cycles_per_element(kernel, team)
    # The loads of a simple loop go on while it computes.
    if computing > moving:
        return KernelWork(computing, 0.0, uncached)
    return KernelWork(0.0, moving, uncached)


def _cycles_per_element(kernel: MemoryBoundKernel, team: Team) -> float:
    scalar, name = efficiencies("scalar_cycles"), kernel.name.rstrip("_").removesuffix("_backward")
    if kernel.kind == "batch_norm" and kernel.backward:
        return scalar["batch_statistics"]
    if kernel.kind == "pool" and kernel.channels_last:
        return _vector_cycles("strided", team)
    if kernel.kind == "pool" and "max" in name and not kernel.backward:
        return scalar["max_pool"]
    if kernel.kind == "sort" and "sort" not in name:
        return scalar["top_k"]
    if kernel.kind in scalar:
        return scalar[kernel.kind]
    return _vector_cycles(name, team) or _vector_cycles(kernel.kind, team)


def _vector_cycles(name: str, team: Team) -> float:
    """It is 0 for a loop that only the memory holds back."""
    return efficiencies("vector_cycles").get(name, 0.0) * _TIMED_VECTOR_BITS / team.vector_bits


def _by_roofline(kernel: Kernel, team: Team) -> KernelWork:
    features = features_of(kernel)
    return KernelWork(
        features.flops / _flops_per_cycle(team, getattr(kernel, "dtype", "fp32"), "matmul", blas=True),
        _cycles_to_move(features.moved_bytes, "read_by_product"),
        features.moved_bytes,
    )
