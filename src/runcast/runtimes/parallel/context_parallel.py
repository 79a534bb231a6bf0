"""Context parallelism: each device has a part of every sequence, and the keys and values go round a ring."""

from dataclasses import replace
from fractions import Fraction
from functools import cache
from math import ceil

from runcast.base.errors import RuncastError
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Facts, Graph, facts_of
from runcast.runtimes.kernels import DTYPE_BYTES, Attention
from runcast.runtimes.layout import must_divide
from runcast.trace.rescaling import scale_call
from runcast.trace.trace import Call


def split_tokens(graph: Graph, context: Context) -> None:
    if (devices := context.layout.cp) == 1:
        return
    options = context.trace.options
    if options.mode == "generate" or not any(node.family == "attention" for node in graph.nodes) or not options.lengths:
        raise RuncastError("cp divides the tokens of a forward pass or a training step with fused attention.")
    must_divide("cp", devices, max(options.lengths), "tokens of a sequence")

    @cache
    def shorter(call: Call) -> Facts:
        return facts_of(scale_call(call, Fraction(1), Fraction(1, devices)), context.target)

    for node in graph.nodes:
        node.facts = shorter(node.facts.call)
        if node.family != "attention":  # it still reads every key, and `pass_keys` divides its work
            node.kernels = node.facts.kernels
    for buffer in graph.buffers:
        buffer.size_bytes /= devices**buffer.token_power


def pass_keys(graph: Graph, context: Context) -> None:
    """The keys go round behind attention, of which each device does an equal share, whatever the mask."""
    layout = context.layout
    if layout.cp == 1:
        return
    for position, node in enumerate(graph.nodes):
        if node.kernels and isinstance(kernel := node.kernels[-1], Attention):
            keys = sum(count * keys for count, _, keys in kernel.requests)
            kv_bytes = 2 * keys * kernel.kv_heads * kernel.head_dim * DTYPE_BYTES[kernel.dtype]
            sent_bytes = 2 * kv_bytes if kernel.backward else kv_bytes  # their gradients go round too
            ring = layout.collective("all_gather", sent_bytes, "cp")
            graph.background.append(Background([(position - 1, ring)], position))
            node.kernels = (replace(kernel, share=1 / layout.cp),)
            graph.add_scratch(ceil(2 * kv_bytes / layout.cp), node.reads[0], position)
