"""Kernels inside real steps of SGLang and vLLM on an MI300X, from the profiler traces of AMD's TraceLens.

AITER's tables have only tuned kernels, each timed alone. These traces show what an engine launches from its graphs, and
each kernel's time runs up to the start of the next. A graph records no shapes, so they come from the model's config
and from the step's annotation.
"""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from runcast.fit.kernel_tables import Timing
from runcast.runtimes.kernels import Attention, Experts, Kernel, Matmul, MemoryBoundKernel

from .sweeps import Row, Table, Timed, existing


class _Launched(NamedTuple):
    label: str
    kernel: Kernel
    names: tuple[str, ...]  # parts of the names of the GPU's kernels that make it up


def _product(m: int, n: int, k: int, tile: str) -> _Launched:
    return _Launched("matmul bf16", Matmul(1, m, n, k, "bf16", layout="nt"), (f"_MT{tile}_",))


def _pass_over(elements: int, tensors: int, name: str) -> _Launched:
    size = 2 * elements * tensors
    return _Launched("norms and rotary embeddings", MemoryBoundKernel("fused", size, size, elements, "bf16"), (name,))


def _decoding(kernel: Attention, *names: str) -> _Launched:
    return _Launched(f"attention decode, {'Triton' if kernel.library else 'bf16 cache'}", kernel, names)


def _gpt_oss_experts(tokens: int, tile: str) -> _Launched:
    reached = 32 * (1 - (1 - 4 / 32) ** tokens)  # if the routing is uniformly random
    kernel = Experts(tokens, 4 * tokens, reached, 2880, 2880, "bf16", weight_dtype="mxfp4", chosen=4)
    routing = ("_topk_forward", "_sum_bitmatrix_rows", "_routing_memset", "_routing_compute", "pad_nd_moe_forward")
    return _Launched("experts mxfp4", kernel, (f"{tile}_swiglu", f"{tile};", "_finalize_matmul", *routing))


_QWEN3_DECODE = (
    _product(32, 6144, 4096, "64x32x256"),
    _product(32, 4096, 4096, "16x32x512"),
    _product(32, 24576, 4096, "256x32x64"),
    _product(32, 4096, 12288, "32x32x256"),
    _product(32, 151936, 4096, "256x48x64"),
    _pass_over(32 * 4096, 2, "add_rmsnorm_quant_kernelIDF16bDF16bLi256"),
    _pass_over(32 * 5120, 1, "rotary_embedding_kernel"),
    _decoding(
        Attention(((32, 1, 1025),), 32, 8, 128, "bf16", serving=True), "ll4mi_QKV", "ll4mi_reduce", "store_kvcache"
    ),
)
_GPT_OSS_DECODE = (
    _product(32, 4096 + 512, 2880, "32x32x256"),  # the mean of two projections that share a kernel
    _product(32, 32, 2880, "16x16x256"),
    _product(32, 201088, 2880, "448x32x64"),
    _pass_over(32 * 2880, 2, "Rmsnorm2dFwd"),
    _pass_over(32 * 4608, 1, "rotary_embedding_kernel"),
    _decoding(
        Attention(((32, 1, 1721),), 64, 8, 64, "bf16", serving=True, library="triton"),
        *("unified_attention_3d", "reduce_segments", "reshape_and_cache"),
    ),
    _decoding(
        Attention(((32, 1, 1721),), 64, 8, 64, "bf16", window=128, serving=True, library="triton"),
        *("unified_attention_2d", "reshape_and_cache"),
    ),
    _gpt_oss_experts(32, "16x128x256x1"),
)
_GPT_OSS_PROMPTS = (
    _product(8192, 5120, 2880, "256x192x64"),
    _product(8192, 2880, 4096, "160x256x64"),
    _product(8192, 32, 2880, "32x64x128"),
    _pass_over(8192 * 2880, 2, "Rmsnorm2dFwd"),
    _pass_over(8192 * 4608, 1, "rotary_embedding_kernel"),
    _gpt_oss_experts(8192, "128x128x128x1"),
)


def _table(file_name: str, engine: str, launched: tuple[_Launched, ...]) -> Table:
    def rows(path: Path) -> Iterator[Row]:
        events = json.loads(gzip.decompress(existing(path).read_bytes()))["traceEvents"]
        durations = [(event["name"] + ";", event["dur"]) for event in events if event.get("cat") == "kernel"]
        for each in launched:
            microseconds = sum(median(taken for name, taken in durations if part in name) for part in each.names)
            yield Row(device="mi300x", launched=each, seconds=microseconds / 1e6)

    def read(row: Row) -> Iterator[Timed]:
        label, kernel, _ = row.launched
        timing = Timing((kernel,), row.seconds)
        yield Timed(f"{label}, as served", timing, (f"engine={engine}",), part=kernel, looped_copies=0)

    return Table(f"traces/tracelens/{file_name}.json.gz", read, rows)


TABLES = (
    _table("mi300x-sglang-qwen3-8b-decode", "sglang", _QWEN3_DECODE),
    _table("vllm-gpt-oss-decode", "vllm", _GPT_OSS_DECODE),
    _table("vllm-gpt-oss-mixed", "vllm", _GPT_OSS_PROMPTS),
)
