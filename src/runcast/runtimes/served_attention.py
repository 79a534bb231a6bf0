"""The kernels of an engine's step that go by each request's own context, and not by the step's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from runcast.runtimes.kernels import Attention, Kernel, Scan
from runcast.runtimes.passes.engine_attention import attending
from runcast.runtimes.passes.sparse_attention import Requests, sparse_kernels
from runcast.runtimes.served_model import AttentionLayer
from runcast.runtimes.served_replica import Serving
from runcast.runtimes.step_shape import StepShape
from runcast.trace.trace import Window

_QUERY_BLOCK = 64


class AttentionLaunch(NamedTuple):
    kernel: Kernel
    runs: float  # in each of its modules
    modules: Sequence[str]


def attention_launches(serving: Serving, shape: StepShape) -> Iterator[AttentionLaunch]:
    for layer, modules in serving.model.attention.items():
        for kernel, runs in _layer_kernels(serving, layer, shape):
            yield AttentionLaunch(kernel, runs, modules)
    for scan, modules in serving.model.scans.items():
        for kernel, runs in _scan_kernels(serving, scan, shape):
            yield AttentionLaunch(kernel, runs, modules)


def _scan_kernels(serving: Serving, scan: Scan, shape: StepShape) -> Iterator[tuple[Kernel, float]]:
    """One kernel updates the states of the requests that decode, and another goes through all the prompts' chunks."""
    if shape.decodes:
        # With draft tokens, it reads a state once and writes one for each token.
        yield replace(scan, sequences=shape.num_decodes), 1 + serving.drafts / 2
    if shape.prefill_tokens:
        prompts = sum(each.requests for each in shape.prefills)
        tokens = round(sum(each.requests * each.tokens for each in shape.prefills) / prompts)
        yield replace(scan, sequences=prompts, tokens=tokens), shape.prefill_share


def _layer_kernels(serving: Serving, layer: AttentionLayer, shape: StepShape) -> Iterator[tuple[Kernel, float]]:
    if shape.decodes:
        is_padded = serving.pads_decodes and bool(shape.prefills)
        queries = _QUERY_BLOCK if is_padded and not (layer.is_latent or layer.window.sparsity) else 1
        requests = tuple((each.requests, queries, each.context) for each in shape.decodes)
        window = layer.window
        if window.chunked and max(each.context for each in shape.decodes) > window.tokens:
            window = Window(window.tokens // 2)  # it sees half a chunk on average
        for kernel in _checking(serving, layer.decode, requests, window):
            yield kernel, 1
        for kernel in _over(serving, layer.decode, requests, window) if serving.drafts else ():
            yield kernel, serving.drafts / serving.model.attention_layers  # the draft layer's
    if shape.prefill_tokens:
        requests = tuple((each.requests, each.tokens, each.computed + each.tokens) for each in shape.prefills)
        for kernel in _over(serving, layer.prefill, requests, layer.window):
            yield kernel, shape.prefill_share


def _checking(serving: Serving, kernel: Attention, requests: Requests, window: Window) -> tuple[Kernel, ...]:
    """A request's draft tokens read its keys together, as further heads would, unless each chooses its own."""
    tokens = 1 + serving.drafts
    if window.sparsity:
        return _over(
            serving, kernel, tuple((count * tokens, queries, keys) for count, queries, keys in requests), window
        )
    is_padded = any(queries > 1 for _, queries, _ in requests)
    return _over(serving, kernel if is_padded else replace(kernel, heads=kernel.heads * tokens), requests, window)


def _over(serving: Serving, kernel: Attention, requests: Requests, window: Window) -> tuple[Kernel, ...]:
    kernel = replace(kernel, library=serving.attention_library)
    indexers, kernel = (
        sparse_kernels(kernel, requests, window) if window.sparsity else ((), attending(kernel, requests, window))
    )
    return (*indexers, replace(kernel, key_bytes=kernel.key_bytes * serving.cache_share))
