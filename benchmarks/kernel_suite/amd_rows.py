"""Timings on AMD's GPUs: AITER's kernels for engines, Primus-Turbo's for training, MoRI's exchanges and RCCL."""

from collections.abc import Iterator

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
)

from .nvidia_rows import MOST_STEP_TOKENS
from .sweeps import Row, Table, Timed

# Every engine calls AITER on these GPUs, so its rows set what engines share there.
_OF_ENGINES = ("engine=aiter", "tuning=best")
# A format -> its arithmetic, the type of its weights, and their scaling.
_FORMATS = {
    "bf16": ("bf16", None, "tensor"),
    "fp8": ("fp8", None, "tensor"),
    "int8": ("int8", None, "tensor"),
    "fp8_block": ("fp8", None, "block"),
    "mxfp8": ("fp8", None, "micro"),
    "mxfp4": ("fp4", "mxfp4", "micro"),
}
_SCALINGS = {"per_1x128": "block", "per_1x32": "micro"}


def _timing(milliseconds: float, *kernels: Kernel, profiled: bool = False) -> Timing:
    return Timing(kernels, milliseconds / 1e3, profiled=profiled)


def _tuned_product(row: Row) -> Iterator[Timed]:
    if min(row.n, row.k) < 512 or row.m > MOST_STEP_TOKENS:
        return
    dtype, weight_dtype, scaling = _FORMATS[row.dtype]
    kernel = Matmul(
        row.batch, row.m, row.n, row.k, dtype, weight_dtype, layout="nt", narrow_input=True, scaling=scaling
    )
    size = "few" if row.m <= 128 else "some" if row.m <= 2048 else "many"
    yield Timed(
        f"matmul {row.dtype}", _timing(row.latency_ms, kernel, profiled=True), _OF_ENGINES, size, looped_copies=0
    )


def _tuned_experts(row: Row) -> Iterator[Timed]:
    is_copied = row.source_file.endswith("ds_v3") and row.tokens > 1024  # these repeat the time of 1,024 tokens
    if row.tag or is_copied or row.tokens > MOST_STEP_TOKENS:
        return
    dtype = "fp4" if row.act_dtype == "mxfp4" else row.act_dtype
    weight_dtype = row.weight_dtype if row.weight_dtype != dtype else None
    reached = row.experts * (1 - (1 - row.topk / row.experts) ** row.tokens)  # under uniformly random routing
    shape = (row.tokens, row.tokens * row.topk, reached, row.hidden, row.expert_width)
    kernel = Experts(*shape, dtype, bool(row.gated), weight_dtype, scaling=_SCALINGS.get(row.scaling, "tensor"))
    # The tuner times the two products, and mostly not the kernels that choose, sort and narrow the tokens.
    untimed = 2 if dtype == "bf16" else 3
    timed = Timing((kernel,), row.latency_ms / 1e3, untimed_launches=untimed)
    yield Timed(f"experts {row.weight_dtype}", timed, _OF_ENGINES, (row.act_dtype, row.scaling), looped_copies=0)


def _tuned_attention(row: Row) -> Iterator[Timed]:
    backward = row.op == "backward"
    if row.dq_accumulate != "16bit":  # training sums the query's gradient in fp32
        requests, heads = ((row.batch, row.q_len, row.kv_len),), (row.heads, row.kv_heads, row.head_dim)
        kernel = Attention(requests, *heads, "bf16", bool(row.causal), backward=backward, library="cudnn")
        yield Timed(f"attention {row.op}", _timing(row.latency_ms, kernel), ())


def _tuned_state_update(row: Row) -> Iterator[Timed]:
    shape = (row.batch, row.q_len, row.v_heads, row.k_heads, row.head_k_dim, row.head_v_dim)
    kernel = Scan("gated_delta", *shape, row.dtype, row.state_dtype)
    if row.q_len == 1:
        yield Timed("state update", _timing(row.latency_ms, kernel, profiled=True), _OF_ENGINES)


def _training_product(row: Row) -> Iterator[Timed]:
    groups = getattr(row, "groups", 1)
    label, m, n, k, grouped = "grouped matmul" if groups > 1 else "matmul bf16", row.m, row.n, row.k, groups > 1
    forward = Matmul(groups, m, n, k, "bf16", layout="nt", grouped=grouped)
    yield Timed(label, _timing(row.forward_ms, forward), (), "forward")
    of_input = Matmul(groups, m, k, n, "bf16", grouped=grouped)
    of_weights = Matmul(groups, n, k, m, "bf16", layout="tn", grouped=grouped)
    # Each gradient is added to the one before.
    sums = (
        MemoryBoundKernel("elementwise", 4 * size, 2 * size, size, "bf16") for size in (groups * n * k, groups * m * k)
    )
    yield Timed(label, _timing(row.backward_ms, of_input, of_weights, *sums), (), "backward")


def _training_attention(row: Row) -> Iterator[Timed]:
    if row.deterministic:
        return
    requests = ((row.batch, row.seq_len, row.seq_len),)
    heads = (row.heads, row.kv_heads, (row.head_dim_qk + row.head_dim_v) // 2)
    for op, milliseconds in (("forward", row.forward_ms), ("backward", row.backward_ms)):
        kernel = Attention(requests, *heads, "bf16", bool(row.causal), backward=op == "backward", library="cudnn")
        yield Timed(f"attention {op}", _timing(milliseconds, kernel), ())


def _exchange(row: Row) -> Iterator[Timed]:
    # AsyncLL's rows are 50 times slower than the others on the same network.
    if row.kernel == "AsyncLL" or row.quant == "fp8_direct_cast" or row.tokens > MOST_STEP_TOKENS:
        return
    dtype, low_latency = row.dtype.partition("_")[0], row.kernel.endswith("LL")
    kernel = ExpertExchange(row.op, row.tokens, row.topk or 8, row.hidden, dtype, row.num_gpus, low_latency=low_latency)
    yield Timed("dispatch and combine", _timing(row.latency_ms, kernel), (), row.kernel)


def _collective(row: Row) -> Iterator[Timed]:
    if row.nodes == 1:  # between nodes, it times one cloud's network
        yield Timed("collectives", _timing(row.latency_ms, Collective(row.op, row.bytes, row.num_gpus)), ())


TABLES = (
    Table("kernels/aiter/gemm.csv.gz", _tuned_product),
    Table("kernels/aiter/moe.csv.gz", _tuned_experts),
    Table("kernels/aiter/attention.csv.gz", _tuned_attention),
    Table("kernels/aiter/linear_attention.csv.gz", _tuned_state_update),
    Table("kernels/primus-turbo/gemm.csv.gz", _training_product),
    Table("kernels/primus-turbo/grouped_gemm.csv.gz", _training_product),
    Table("kernels/primus-turbo/attention.csv.gz", _training_attention),
    Table("kernels/mori/all_to_all.csv.gz", _exchange),
    Table("kernels/oci/collectives.csv.gz", _collective),
)
