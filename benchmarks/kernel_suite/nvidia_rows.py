"""NVIDIA's timings of vLLM, SGLang and TensorRT-LLM, from aisimulate and from aiconfigurator before it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from runcast.fit.kernel_tables import Timing
from runcast.runtimes.kernels import (
    Attention,
    Collective,
    ExpertExchange,
    Experts,
    Kernel,
    Matmul,
    MemoryBoundKernel,
    Scan,
    ScanRule,
)

from .sweeps import Row, Table, Timed, read_rows

# A format -> its arithmetic, the type of its weights, and their scaling.
FORMATS = {
    "bf16": ("bf16", None, "tensor"),
    "fp8": ("fp8", None, "tensor"),
    "fp8_block": ("fp8", None, "block"),
    "nvfp4": ("fp4", "nvfp4", "tensor"),
    "w4a16_int4": ("bf16", "int4", "tensor"),
    "w4a16_mxfp4": ("bf16", "mxfp4", "tensor"),
    "w4a8_mxfp4": ("fp8", "mxfp4", "tensor"),
}
LATENT_WIDTH, LATENT_RANK = 576, 512
MOST_STEP_TOKENS = 32768  # engines cut longer prompts into chunks
_MOST_REQUESTS = 512
_MOST_SHARING_HEADS = 16  # of one key head
_BLACKWELLS = ("b200", "b300", "gb200", "gb300")
_LEAST_WIDTH = 512  # of a projection
_CALLS_IN_A_GRAPH = 6  # where a collector captures several
_ROUTING_DRAWS = 5
_RULES: dict[str, ScanRule] = {"gated_delta_net": "gated_delta", "kda": "kda"}


def tables(data: Path) -> list[Table]:
    routing = {_routing_key(row): row for row in read_rows(data / "kernels/aisimulate/moe_routing.csv.gz")}
    return [
        Table("gpu/aiconfigurator/gemm.csv.gz", _plain_product),
        Table("gpu/aiconfigurator/gemm_repeat.csv.gz", _plain_product),
        Table("gpu/aiconfigurator/gemm_fp8.csv.gz", _plain_product),
        Table("gpu/aiconfigurator/attention.csv.gz", _plain_attention),
        Table("kernels/aisimulate/gemm.csv.gz", _scaled_product),
        Table("kernels/aisimulate/moe.csv.gz", partial(_experts, routing)),
        Table("kernels/aisimulate/attention_fp8_cache.csv.gz", _attention_with_fp8_cache),
        Table("kernels/aisimulate/latent_attention.csv.gz", _latent_attention),
        Table("kernels/aisimulate/linear_attention.csv.gz", _linear_attention),
        Table("kernels/aisimulate/mamba2.csv.gz", _mamba2),
        Table("kernels/aisimulate/all_reduce.csv.gz", _all_reduce),
        Table("kernels/aisimulate/all_to_all.csv.gz", _exchange),
    ]


def traits(engine: str) -> tuple[str, ...]:
    """The collectors time short bursts on constant weights, which draw little power."""
    of_engine = (f"engine={'tensorrt-llm' if engine == 'trtllm' else engine}",) if engine else ()
    # vLLM's collectors compile nothing, so activations are narrowed by several plain operators.
    uncompiled = ("collector=uncompiled",) if engine == "vllm" else ()
    return (*of_engine, "method=bursts", *uncompiled)


def timing(row: Row, *kernels: Kernel, replays: float = 1.0) -> Timing:
    return Timing(kernels, row.latency_ms / 1e3, replays)


def product(m: int, n: int, k: int, name: str) -> Matmul:
    dtype, weight_dtype, scaling = FORMATS[name]
    return Matmul(1, m, n, k, dtype, weight_dtype, layout="nt", scaling=scaling)


def is_a_usual_step(row: Row) -> bool:
    if row.op.endswith("decode"):
        return row.batch <= _MOST_REQUESTS and row.past_len >= 127
    return row.q_len >= 128 and row.batch * row.q_len <= MOST_STEP_TOKENS


def _is_a_usual_product(row: Row) -> bool:
    return min(row.n, row.k) >= _LEAST_WIDTH and row.m <= MOST_STEP_TOKENS and row.n * row.k <= 2**29


def _rows_of(row: Row) -> str:
    return "few" if row.m <= 128 else "many"


def _plain_product(row: Row) -> Iterator[Timed]:
    if row.device != "arc-pro-b60" and _is_a_usual_product(row):
        timed = timing(row, product(row.m, row.n, row.k, row.dtype), replays=1 / _CALLS_IN_A_GRAPH)
        yield Timed(f"matmul {row.dtype}", timed, traits(row.software.split()[0]), _rows_of(row), _CALLS_IN_A_GRAPH)


def _scaled_product(row: Row) -> Iterator[Timed]:
    # TensorRT-LLM tunes its choice of kernel as it starts. These rows take up to twice as long as the other engines'.
    untuned = row.engine == "trtllm" and row.dtype == "nvfp4" and row.device.startswith(_BLACKWELLS)
    if row.launch != "eager" and not untuned and _is_a_usual_product(row):
        alone = row.engine == "vllm" or row.launch == "unknown"  # the others go through several weights in a graph
        calls = 1 if alone else _CALLS_IN_A_GRAPH
        timed = timing(row, product(row.m, row.n, row.k, row.dtype), replays=1 / calls)
        yield Timed(f"matmul {row.dtype}", timed, traits(row.engine), _rows_of(row), calls)


def _routing_key(row: Row) -> tuple[object, ...]:
    return row.experts, row.topk, row.ep, row.routing, row.tokens


def _is_deployed_backend(row: Row) -> bool:
    """Whether the row's kernel for experts is one that a tuned deployment would choose."""
    if row.device.startswith(_BLACKWELLS):  # every engine can call TensorRT-LLM's generated kernels, the fastest there
        is_generated = "flashinfer_trtllm" in row.kernel or (row.engine == "trtllm" and row.dtype == "w4a8_mxfp4")
        return is_generated or row.dtype == "w4a16_int4"
    if row.dtype == "w4a16_mxfp4" and row.kernel.startswith("sglang_fused_moe_triton"):
        return False  # that kernel has no mxfp4, so the weights were widened beforehand
    if row.engine == "vllm" and row.kernel.endswith("situ_as_silu"):
        return False  # Marlin, which stands in for the usual kernel
    # A server tunes FlashInfer's CUTLASS kernels as it starts. These rows take 2 to 5 times as long as TensorRT-LLM's.
    return "flashinfer_cutlass" not in row.kernel or row.dtype == "fp8_block" or row.device.startswith("rtx")


def _experts(routing: dict[tuple[object, ...], Row], row: Row) -> Iterator[Timed]:
    library = "triton" if "triton" in row.kernel and row.device.startswith(_BLACKWELLS) else ""
    if row.regrouped or not (library or _is_deployed_backend(row)) or row.expert_width // row.tp < 128:
        return
    load, (dtype, weight_dtype, scaling) = routing[_routing_key(row)], FORMATS[row.dtype]
    shape = (row.tokens, load.rows, load.experts_hit, row.hidden, row.expert_width // row.tp)
    kernel = Experts(*shape, dtype, bool(row.gated), weight_dtype, scaling=scaling, chosen=row.topk, library=library)
    timed = timing(row, kernel, replays=1 if row.routing == "balanced" else 1 / _ROUTING_DRAWS)
    yield Timed(
        "experts, Triton" if library else f"experts {row.dtype}", timed, traits(row.engine), (row.dtype, row.ep > 1)
    )


def _attention(row: Row, engine: str, cache_dtype: str) -> Iterator[Timed]:
    library = "triton" if "triton" in row.kernel else ""
    has_usual_heads = 4 <= row.heads <= _MOST_SHARING_HEADS * row.kv_heads
    if not is_a_usual_step(row) or not has_usual_heads or (row.head_dim > 256 and not library):
        return
    decoding = row.op.endswith("decode")
    kernel = Attention(
        ((row.batch, row.q_len, row.q_len + row.past_len),),
        row.heads,
        row.kv_heads,
        row.head_dim,
        "bf16",
        causal=not decoding,
        window=row.window,
        serving=True,
        key_bytes=2 * row.head_dim if cache_dtype == "fp8" else 0,
        library=library,
    )
    label = f"attention {'decode' if decoding else 'prefill'}, {'Triton' if library else f'{cache_dtype} cache'}"
    yield Timed(label, timing(row, kernel), traits(engine), bool(row.window))


def _plain_attention(row: Row) -> Iterator[Timed]:
    if row.device != "arc-pro-b60" and row.op != "attention_encoder":
        yield from _attention(row, "vllm", "bf16")


def _attention_with_fp8_cache(row: Row) -> Iterator[Timed]:
    # With an fp8 cache, TensorRT-LLM multiplies a prompt in fp8 by default. SGLang's Triton kernel does not.
    usual = "fp8" if row.engine == "trtllm" else "bf16" if row.kernel == "triton" else row.attn_dtype
    if row.op == "decode" or row.attn_dtype == usual:
        yield from _attention(row, row.engine, "fp8")


def latent_attention(row: Row, *, absorbed: bool, selected: int = 0) -> Attention:
    requests = ((row.batch, row.q_len, row.q_len + row.past_len),)
    if not absorbed:
        return Attention(requests, row.heads, row.heads, (192 + 128) // 2, "bf16", causal=True, serving=True)
    return Attention(
        requests,
        row.heads,
        1,
        (LATENT_WIDTH + LATENT_RANK) // 2,
        "bf16",
        causal=row.q_len > 1,
        serving=True,
        key_bytes=LATENT_WIDTH * (1 if row.kv_dtype == "fp8" else 2),
        selected=selected,
    )


def _latent_attention(row: Row) -> Iterator[Timed]:
    # FlashAttention 3 has no fp8 at this width, so SGLang widens the whole cache for each call. A100 has no fp8 at all.
    widened = row.kv_dtype == "fp8" and (row.kernel == "flash_attention" or row.device.startswith("a100"))
    if widened or row.heads < 8 or not is_a_usual_step(row):
        return
    if row.op == "decode":
        kernel = latent_attention(row, absorbed=True)
        yield Timed("latent attention decode", timing(row, kernel), traits(row.engine), row.kv_dtype)
    elif row.kv_dtype == "bf16":
        kernel = latent_attention(row, absorbed=row.kernel in ("flash_attention", "triton"))
        yield Timed("latent attention prefill", timing(row, kernel), traits(row.engine))


def _linear_attention(row: Row) -> Iterator[Timed]:
    if row.device.startswith("a100") or row.batch * row.q_len > MOST_STEP_TOKENS or row.batch > _MOST_REQUESTS:
        return
    if row.op == "prefill" and row.q_len < 128:
        return
    replays = 1 if row.engine == "trtllm" else 1 / _CALLS_IN_A_GRAPH
    if row.part == "conv" and row.engine != "trtllm" and row.kernel in ("causal_conv1d_fn", "causal_conv1d_update"):
        channels = 2 * row.k_heads * row.head_k_dim + row.v_heads * row.head_v_dim
        elements, kept = row.batch * row.q_len * channels, 3 * row.batch * channels  # the state is three tokens
        size = 2 * (elements + kept)
        kernel = MemoryBoundKernel("fused", size, size, elements, "bf16", name="short_convolution")
        if row.family == "gated_delta_net":
            yield Timed("short convolution", timing(row, kernel, replays=replays), traits(row.engine), row.op)
    if row.part != "scan":
        return
    shape = (row.batch, row.q_len, row.v_heads, row.k_heads, row.head_k_dim, row.head_v_dim)
    scan = Scan(_RULES[row.family], *shape, "bf16", "bf16" if row.engine == "trtllm" else "fp32")
    if row.op != "prefill":
        yield Timed("state update", timing(row, scan, replays=replays), traits(row.engine), (row.family, row.op))
        return
    # Those of flash-linear-attention are what training runs too, so they set the values that all software shares.
    is_own = "flashinfer" in row.kernel or "flashkda" in row.kernel
    yield Timed(
        "scan", timing(row, scan, replays=replays), traits(row.engine if is_own else ""), (row.engine, row.family)
    )


def _mamba2(row: Row) -> Iterator[Timed]:
    if row.part == "scan" and row.q_len >= 128 and row.batch * row.q_len <= MOST_STEP_TOKENS:
        scan = Scan("mamba2", row.batch, row.q_len, row.heads, row.groups, row.state_dim, row.head_dim, "bf16", "bf16")
        yield Timed("scan", timing(row, scan), traits(""))


def _all_reduce(row: Row) -> Iterator[Timed]:
    over_pcie = row.device in ("l40s", "rtx-pro-6000-server")  # such rows time one host's bridges
    if row.launch == "graph" and not over_pcie and 2**11 <= row.elements <= 2**27:
        kernel = Collective("all_reduce", 2 * row.elements, row.num_gpus, serving=True)
        yield Timed("all-reduce", timing(row, kernel, replays=0), traits(row.engine), row.num_gpus)


def _exchange(row: Row) -> Iterator[Timed]:
    """DeepEP's own tests, and TensorRT-LLM's kernels for a rack. The other rows include the host's time."""
    is_deepep = row.engine == "sglang" and row.sms in (0, 20)
    is_own = row.backend.startswith("nvlink") and row.op in ("dispatch", "combine")
    if not (is_deepep or is_own) or row.tokens > MOST_STEP_TOKENS:
        return
    dtype = "bf16" if row.op == "combine" else row.dtype.removesuffix("_if_built")
    low_latency = row.backend != "deepep_normal"
    kernel = ExpertExchange(row.op, row.tokens, row.topk, row.hidden, dtype, row.num_gpus, low_latency=low_latency)
    # All other software calls DeepEP too.
    of_software = traits("" if is_deepep else row.engine)
    yield Timed("dispatch and combine", timing(row, kernel, replays=0), of_software, (row.backend, row.num_gpus > 8))
