"""The kernels round a product in training, where its weights or its arithmetic are narrower than 16 bits."""

from dataclasses import replace
from functools import lru_cache

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Buffer, Graph, Node, scaled_traffic
from runcast.runtimes.kernels import Kernel, Matmul, MemoryBoundKernel
from runcast.runtimes.passes.trained_experts import has_fused_activation, products_after_activation


def cast_to_fp8_once(graph: Graph, context: Context) -> None:
    """A layer's input is narrowed once for its product and for its weight's gradient, and so is its output's gradient.

    What is saved for the backward pass is then the narrow copy.
    """
    if not context.training.casts_fp8_once or context.trace.options.mode != "train":
        return
    backward = [node for node in graph.nodes if node.op.phase == "backward" and not node.op.recomputed]
    read_wide = {index for node in backward if node.kernels and node.family != "matmul" for index in node.reads}
    forward_end = graph.forward_end()
    after_activation = products_after_activation(graph) if has_fused_activation(context.training) else set()
    saved: set[int] = set()
    for node in graph.nodes:
        if not (product := _product_of(node)) or product.dtype != "fp8" or product.narrow_input:
            continue
        node.kernels = _with_narrow_input(node.kernels)
        if graph.weight_factor(node) is None:
            saved.update(index for index in node.reads if 0 <= graph.buffers[index].born <= forward_end)
        elif node not in after_activation:
            node.before += _fp8_casts(product.batch * product.m * product.k, finds_scale=product.scaling == "tensor")
            node.inner_launches *= 2
    for index in saved - read_wide:
        graph.buffers[index].size_bytes /= 2


def cast_weights_to_fp8(graph: Graph, context: Context) -> None:
    """torchao narrows each trained weight again in every forward pass. Transformer Engine keeps them for a step."""
    options = context.trace.options
    if context.training.casts_fp8_once or options.mode != "train" or options.lora_rank or not options.quantize:
        return
    for node in graph.nodes:
        product, is_forward = _product_of(node), node.op.phase == "forward" or node.op.recomputed
        if product and is_forward and product.dtype == "fp8" and not product.narrow_input:
            node.before += _fp8_casts(product.batch * product.k * product.n, finds_scale=product.scaling == "tensor")


def _product_of(node: Node) -> Matmul | None:
    kernel = node.kernels[-1] if node.family == "matmul" and node.kernels else None
    return kernel if isinstance(kernel, Matmul) else None


@lru_cache(maxsize=1024)
def _with_narrow_input(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    return tuple(replace(each, narrow_input=True) if isinstance(each, Matmul) else each for each in kernels)


@lru_cache(maxsize=1024)
def _fp8_casts(elements: int, *, finds_scale: bool) -> tuple[Kernel, ...]:
    """The cast writes a copy by rows and one by columns. One scale for the whole tensor takes a pass of its own."""
    cast = MemoryBoundKernel("elementwise", 2 * elements, 2 * elements, elements, "bf16", name="quantize")
    return (replace(cast, written_bytes=4), cast) if finds_scale else (cast,)


def drop_adapter_casts(graph: Graph, context: Context) -> None:
    """Adapters in the model's own type need no casts, and their dropout moves half as much. A compiler fuses them."""
    options = context.trace.options
    if context.training.adapter_casts or context.target.runtime.compiled or options.storage_dtype == "fp32":
        return
    adapted = {node.op.module.partition(".lora_")[0] for node in graph.nodes if ".lora_" in node.op.module}
    for node in graph.nodes if options.mode == "train" and adapted else ():
        if node.op.module.partition(".lora_")[0] not in adapted:
            continue
        if node.facts.call.name == "_to_copy":
            node.kernels = ()
        elif node.facts.call.name.startswith("dropout"):
            node.kernels = scaled_traffic(node.kernels, 1 / 2)


def unpack_with_operators(graph: Graph, context: Context) -> None:
    """Each forward pass widens the weights with a chain of torch's operators. Autograd keeps the result."""
    if not context.training.unpack_with_operators:
        return
    widened_at: dict[str, int] = {}
    for position, node in enumerate(graph.nodes):
        if not (product := _product_of(node)) or product.weight_dtype != "int4":
            continue
        weights = product.batch * product.k * product.n
        node.kernels = (*node.kernels[:-1], replace(product, weight_dtype=None, weight_size=1.0))
        if node.op.phase == "forward" or node.op.recomputed:
            node.before += _unpacking(weights)
            widened_at[node.op.module] = position
        elif node.op.module in widened_at:
            graph.buffers.append(Buffer(2 * weights, "activation", widened_at[node.op.module], position))


@lru_cache(maxsize=256)
def _unpacking(weights: int) -> tuple[Kernel, ...]:
    """A shift into 32-bit numbers, a cast to 8 bits, a mask, then the zero point and the scale."""
    return (
        MemoryBoundKernel("strided", weights // 2, 4 * weights, weights, name="bitwise_right_shift"),
        MemoryBoundKernel("strided", 4 * weights, weights, weights, name="_to_copy"),
        MemoryBoundKernel("elementwise", weights, weights, weights, name="bitwise_and"),
        MemoryBoundKernel("strided", weights, weights, weights, name="sub"),
        MemoryBoundKernel("strided", weights, 2 * weights, weights, "fp16", weights, name="mul"),
    )
