"""Whose attention kernels a training step runs."""

from dataclasses import replace

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph
from runcast.runtimes.kernels import Attention


def name_attention_library(graph: Graph, context: Context) -> None:
    """The framework's, or those that torch chooses for scaled_dot_product_attention."""
    if context.trace.options.mode != "train" or context.target.cpu:
        return
    library = context.training.attention_library if context.training.flash_attention else "sdpa"
    for node in graph.nodes:
        kernel = node.kernels[-1] if node.family == "attention" and node.kernels else None
        if isinstance(kernel, Attention) and kernel.dtype in ("fp16", "bf16") and not (kernel.masked or kernel.library):
            node.kernels = (*node.kernels[:-1], replace(kernel, library=library))
