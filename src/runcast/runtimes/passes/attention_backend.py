"""The kernel that torch chooses for scaled_dot_product_attention in training."""

from dataclasses import replace

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph
from runcast.runtimes.kernels import Attention


def prefer_cudnn(graph: Graph, context: Context) -> None:
    """Unless the framework brings a library of its own."""
    if context.trace.options.mode != "train" or context.target.cpu:
        return
    library = context.training.attention_library if context.training.flash_attention else "cudnn"
    for node in graph.nodes:
        kernel = node.kernels[-1] if node.family == "attention" and node.kernels else None
        if isinstance(kernel, Attention) and kernel.dtype in ("fp16", "bf16") and not (kernel.masked or kernel.library):
            node.kernels = (*node.kernels[:-1], replace(kernel, library=library))
