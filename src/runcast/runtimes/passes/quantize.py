"""Linear layers' weights stored in 8 or 4 bits: as the checkpoint has them, or as a what-if.

In a what-if, as in the usual libraries, embeddings, a language model's output head and LoRA adapters keep their type.
"""

import re
from dataclasses import replace
from functools import lru_cache
from typing import cast

from runcast.base.errors import RuncastError
from runcast.runtimes.context import Context
from runcast.runtimes.graph import FORWARD_PHASES, Graph
from runcast.runtimes.kernels import DTYPE_BYTES, Kernel, Matmul, Scaling
from runcast.trace.trace import ITEM_BYTES, Checkpoint, Trace
from runcast.trace.workload_options import FP8_FORMATS

# With the scales: int4 keeps a 16-bit scale and a 4-bit zero point for every 128 weights.
_BYTES_PER_WEIGHT = DTYPE_BYTES | {"int4": 0.5 + 2.5 / 128}
_MXFP8_BYTES = 1 + 1 / 32
_FOUR_BITS = ("int4", "mxfp4", "nvfp4")
_FEED_FORWARD = re.compile(r"experts?\.|\.(mlp|feed_forward|ffn)\.\w*(proj|fc)")
# The matrix cores that a format needs, and the type that its products then run in. Otherwise it is weight-only.
_NATIVE = {"fp8": ("fp8", "fp8"), "mxfp4": ("fp4", "fp8"), "nvfp4": ("fp4", "fp4")}


def is_as_stored(trace: Trace) -> bool:
    """Whether the weights are taken as the checkpoint has them, and not as a what-if."""
    stored = {each.quantized for each in trace.parameters if each.quantized}
    if not stored:
        return trace.options.quantize is None
    return trace.options.quantize in stored or (
        "fp8" in stored and trace.options.quantize == trace.checkpoint.fp8_format
    )


def checkpoint_cache_dtype(trace: Trace) -> str | None:
    """Weights in another format are those of another checkpoint, which need not ask for a narrower cache."""
    return trace.checkpoint.kv_cache_dtype if trace.checkpoint.kv_cache_dtype and is_as_stored(trace) else None


def store_weights(graph: Graph, context: Context) -> None:
    trace = context.trace
    if (kind := trace.options.quantize) is None:
        return
    if kind in FP8_FORMATS:
        kind = "fp8"
    if "formats" not in context.memo:
        stored = {each.name: each.quantized for each in trace.parameters if each.quantized}
        context.memo["formats"] = stored if is_as_stored(trace) else dict.fromkeys(_linear(graph, trace), kind)
    if not (formats := context.memo["formats"]):
        raise RuncastError(f"quantize applies to linear layers, and {trace.name} has none that it can store so.")
    # Trained weights keep their full-precision copy, so all that they can gain is fp8 arithmetic.
    trained = {each.name for each in trace.parameters if each.trainable and trace.options.mode == "train"}
    lacks = context.target.lacks if trained.isdisjoint(formats) else frozenset()
    for each in sorted(set(formats.values()) & _NATIVE.keys()):
        if _NATIVE[each][0] in lacks:
            graph.notes.append(f"With no {_NATIVE[each][0]} arithmetic, {each} weights are widened as they are read.")
    _quantize(graph, trace, formats, trained, lacks)


def _as_checkpoint(trace: Trace) -> Checkpoint:
    """The model's own, or the one that a what-if stands for."""
    if is_as_stored(trace):
        return trace.checkpoint
    if trace.options.quantize == "mxfp8":
        return Checkpoint(bytes_per_weight={"fp8": _MXFP8_BYTES}, fp8_format="mxfp8")
    return Checkpoint(fp8_format="fp8-block" if trace.options.quantize == "fp8-block" else "fp8")


def _linear(graph: Graph, trace: Trace) -> set[str]:
    """The names of the weights that a what-if quantises, judged from a segment that runs the whole model."""
    options = trace.options
    adapters = {
        each.name for each in trace.parameters if options.lora_rank and (each.trainable or "lora_" in each.name)
    }
    linear: list[str] = []
    embeddings = set()
    for node in graph.nodes:
        if node.op.phase not in FORWARD_PHASES or node.op.recomputed or not node.reads:
            continue
        if node.facts.call.name == "embedding":
            embeddings.add(graph.buffers[node.reads[0]].name)
        elif node.family == "matmul" and (factor := graph.weight_factor(node)) is not None:
            linear.append(graph.buffers[graph.weights[node.reads[factor]]].name)
    linear = [name for name in linear if name not in adapters]
    is_mixture = any("experts" in name for name in linear)
    if is_mixture and options.quantize in _FOUR_BITS and options.mode != "train":
        graph.notes.append(
            f"Only experts and other feed-forward layers are in {options.quantize}, as in most published mixtures."
        )
        return {name for name in linear if _FEED_FORWARD.search(name)}
    has_head = embeddings and options.task != "base" and len(linear) > 1
    return set(linear) - embeddings - set(linear[-1:] if has_head else ())


def _quantize(graph: Graph, trace: Trace, formats: dict[str, str], trained: set[str], lacks: frozenset[str]) -> None:
    """`formats` goes by the weights' names."""
    chosen = {index: name for index, source in graph.weights.items() if (name := graph.buffers[source].name) in formats}
    checkpoint = _as_checkpoint(trace)
    fp8_scaling = cast(Scaling, FP8_FORMATS[checkpoint.fp8_format])
    bytes_per_weight = {**_BYTES_PER_WEIGHT, **checkpoint.bytes_per_weight}
    frozen = {index: bytes_per_weight[formats[name]] for index, name in chosen.items() if name not in trained}
    _shrink_weights(graph, trace, frozen)
    in_fp8 = set()  # the modules whose backward pass then runs in fp8 too
    for node in graph.nodes:
        if node.family != "matmul":
            continue
        if kind := next((formats[chosen[index]] for index in node.reads if index in chosen), None):
            widened = lacks | {_NATIVE[kind][0]} if kind in checkpoint.weight_only else lacks
            weight_size = bytes_per_weight[kind] / _BYTES_PER_WEIGHT[kind]
            node.kernels = _quantized(node.kernels, kind, widened, weight_size, fp8_scaling)
            if kind == "fp8" and "fp8" not in widened:
                in_fp8.add(node.op.module)
        elif node.op.phase == "backward" and node.op.module in in_fp8:
            node.kernels = _quantized(node.kernels, "fp8", lacks, 1.0, fp8_scaling)


def _shrink_weights(graph: Graph, trace: Trace, bytes_per_weight: dict[int, float]) -> None:
    """By buffer. Whole copies of those weights, such as autocast's, are no longer made."""
    dtypes = {each.name: each.dtype for each in trace.parameters}
    copies = {index for index in bytes_per_weight if graph.weights[index] != index}
    for index, size in bytes_per_weight.items():
        buffer = graph.buffers[index]
        buffer.size_bytes *= 0 if index in copies else min(1, size / ITEM_BYTES[dtypes.get(buffer.name, "fp32")])
    for node in graph.nodes:
        if node.family == "copy" and copies.intersection(node.op.writes):
            node.kernels = ()


@lru_cache(maxsize=1024)
def _quantized(
    kernels: tuple[Kernel, ...], kind: str, lacks: frozenset[str], weight_size: float, fp8_scaling: Scaling
) -> tuple[Kernel, ...]:
    def stored(kernel: Matmul) -> Matmul:
        dtype = _NATIVE[kind][1] if kind in _NATIVE and _NATIVE[kind][0] not in lacks else kernel.dtype
        weight_dtype = None if dtype == kind.removeprefix("nv") else kind
        scaling = fp8_scaling if kind == dtype == "fp8" else "tensor"
        return replace(kernel, dtype=dtype, weight_dtype=weight_dtype, weight_size=weight_size, scaling=scaling)

    return tuple(stored(kernel) if isinstance(kernel, Matmul) else kernel for kernel in kernels)
