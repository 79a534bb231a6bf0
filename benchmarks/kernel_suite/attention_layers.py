"""Whole layers of latent, sparse and compressed attention, as the sums of the kernels that an engine launches."""

from collections.abc import Iterator
from typing import NamedTuple

from runcast.runtimes.kernels import Attention, Indexer, Kernel, Matmul, MemoryBoundKernel

from .nvidia_rows import LATENT_RANK, LATENT_WIDTH, is_a_usual_step, latent_attention, product, timing, traits
from .sweeps import Row, Table, Timed

_INDEX_WIDTH, _ROTARY_WIDTH = 128, 64
_WINDOW, _COMPRESSED_WIDTH, _OUTPUT_RANK, _GROUP_HEADS = 128, 512, 1024, 8  # of DeepSeek V4
_WEIGHTS_IN_A_LAYER = 3  # of a size like the largest, which push each other out of the cache


class _Sizes(NamedTuple):
    """From a model's config."""

    hidden: int
    query_rank: int
    index_heads: int
    selected: int
    plain_width: int = 128  # of a query's head, without its rotary part
    value_width: int = 128


def _sizes(model: str) -> _Sizes:
    if "GLM-5" in model:
        return _Sizes(6144, 2048, 32, 2048, 192, 256)
    if "V4-Flash" in model:
        return _Sizes(4096, 1024, 64, 512)
    return _Sizes(7168, 1536, 64, 1024 if "V4-Pro" in model else 2048)


def _pass_over(elements: int) -> MemoryBoundKernel:
    """A norm or a rotary embedding."""
    return MemoryBoundKernel("fused", 2 * elements, 2 * elements, elements, "bf16")


def _indexer(row: Row, sizes: _Sizes, compression: int = 1) -> Iterator[Kernel]:
    tokens, keys = row.batch * row.q_len, max((row.q_len + row.past_len) // compression, 1)
    yield product(tokens, sizes.index_heads * _INDEX_WIDTH, sizes.query_rank, row.proj_dtype)
    yield product(tokens, _INDEX_WIDTH + sizes.index_heads, sizes.hidden, "bf16")
    yield _pass_over(tokens * _INDEX_WIDTH)
    yield _pass_over(tokens * sizes.index_heads * _INDEX_WIDTH)
    requests = ((row.batch, row.q_len, keys),)
    yield Indexer(requests, sizes.index_heads, _INDEX_WIDTH, sizes.selected, "fp8", compression=compression)


def _latent_kernels(row: Row, sizes: _Sizes, selected: int = 0) -> Iterator[Kernel]:
    tokens, heads, absorbed = row.batch * row.q_len, row.heads, row.op == "decode" or bool(selected)
    yield product(tokens, sizes.query_rank + LATENT_WIDTH, sizes.hidden, row.proj_dtype)
    yield _pass_over(tokens * sizes.query_rank)
    yield _pass_over(tokens * LATENT_RANK)
    yield product(tokens, heads * (sizes.plain_width + _ROTARY_WIDTH), sizes.query_rank, row.proj_dtype)
    yield _pass_over(tokens * (heads + 1) * _ROTARY_WIDTH)
    if absorbed:
        yield Matmul(heads, tokens, LATENT_RANK, sizes.plain_width, "bf16")
        yield Matmul(heads, tokens, sizes.value_width, LATENT_RANK, "bf16")
    else:
        cached = row.batch * (row.q_len + row.past_len)
        yield product(cached, heads * (sizes.plain_width + sizes.value_width), LATENT_RANK, row.proj_dtype)
        yield _pass_over(cached * heads * (sizes.plain_width + _ROTARY_WIDTH))
    yield latent_attention(row, absorbed=absorbed, selected=selected)
    yield product(tokens, sizes.hidden, heads * sizes.value_width, row.proj_dtype)


def _latent_layer(row: Row) -> Iterator[Timed]:
    # SGLang's rows are eager.
    if row.engine != "sglang" and is_a_usual_step(row):
        timed = timing(row, *_latent_kernels(row, _sizes(row.model)))
        yield Timed(f"latent attention layer {row.op}", timed, traits(row.engine), looped_copies=_WEIGHTS_IN_A_LAYER)


def _sparse_layer(row: Row) -> Iterator[Timed]:
    if row.launch != "eager" and is_a_usual_step(row) and (row.launch == "graph" or row.batch <= 128):
        sizes = _sizes(row.model)
        kernels = (*_latent_kernels(row, sizes, sizes.selected), *(_indexer(row, sizes) if row.indexer else ()))
        yield Timed(
            f"sparse attention layer {row.op}",
            timing(row, *kernels),
            traits(row.engine),
            row.indexer,
            _WEIGHTS_IN_A_LAYER,
        )


def _compressed_kernels(row: Row, sizes: _Sizes) -> Iterator[Kernel]:
    tokens, heads, ratio = row.batch * row.q_len, row.heads, row.compress_ratio
    yield product(tokens, sizes.query_rank + _COMPRESSED_WIDTH, sizes.hidden, row.proj_dtype)
    yield _pass_over(tokens * (sizes.query_rank + _COMPRESSED_WIDTH))
    yield product(tokens, heads * _COMPRESSED_WIDTH, sizes.query_rank, row.proj_dtype)
    yield _pass_over(tokens * heads * _COMPRESSED_WIDTH)
    is_sparse = ratio == 4  # its blocks overlap, so it compresses twice the width
    compressed = (4 if is_sparse else 2) * _COMPRESSED_WIDTH
    yield product(tokens, compressed, sizes.hidden, "bf16")
    yield _pass_over(tokens * compressed)
    if is_sparse:
        yield from _indexer(row, sizes, ratio)
    keys = (row.q_len + row.past_len) // ratio + _WINDOW
    yield Attention(
        ((row.batch, row.q_len, keys),),
        heads,
        1,
        _COMPRESSED_WIDTH,
        "bf16",
        causal=row.q_len > 1,
        serving=True,
        key_bytes=_COMPRESSED_WIDTH + _ROTARY_WIDTH,
        selected=sizes.selected + _WINDOW if is_sparse else keys,
        compression=ratio,
    )
    yield _pass_over(tokens * heads * _ROTARY_WIDTH)
    groups = max(heads // _GROUP_HEADS, 1)
    yield Matmul(groups, tokens, _OUTPUT_RANK, _GROUP_HEADS * _COMPRESSED_WIDTH, "bf16")
    yield product(tokens, sizes.hidden, groups * _OUTPUT_RANK, row.proj_dtype)


def _compressed_layer(row: Row) -> Iterator[Timed]:
    if is_a_usual_step(row) and not row.device.startswith("rtx"):  # that card has no kernel for it, and takes 5 ms
        timed = timing(row, *_compressed_kernels(row, _sizes(row.model)))
        yield Timed(
            f"compressed attention layer {row.op}", timed, traits(row.engine), looped_copies=_WEIGHTS_IN_A_LAYER
        )


TABLES = (
    Table("kernels/aisimulate/latent_attention_layer.csv.gz", _latent_layer),
    Table("kernels/aisimulate/sparse_attention_layer.csv.gz", _sparse_layer),
    Table("kernels/aisimulate/compressed_attention_layer.csv.gz", _compressed_layer),
)
