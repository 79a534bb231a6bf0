"""What a serving engine changes besides fusion and attention: merged projections, and its own kernels for experts."""

from dataclasses import replace
from functools import lru_cache

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node, facts_of, scaled_traffic
from runcast.runtimes.kernels import Kernel, Matmul
from runcast.runtimes.passes.as_recorded import compile_regions, overlap_collectives
from runcast.runtimes.passes.engine_attention import unpad_cache, use_engine_attention
from runcast.runtimes.passes.flash_training import train_with_flash_attention
from runcast.runtimes.passes.fusion import compile_step
from runcast.runtimes.passes.merged_training import merge_trained_projections
from runcast.runtimes.passes.quantize import store_weights
from runcast.runtimes.passes.unfused_attention import fuse_attention
from runcast.runtimes.runtime import OwnPass
from runcast.trace.trace import Call, Tensor
from runcast.trace.work import GroupedProduct


def routed_part(node: Node) -> GroupedProduct | None:
    return next((part for part in node.facts.work.parts if isinstance(part, GroupedProduct)), None)


def route_tokens(graph: Graph, context: Context) -> None:
    """Some models send every token through every expert, and weigh most results by zero. An engine runs the rest."""
    experts = chosen = 0
    spread: list[Node] = []  # since the router
    results = None  # the buffer of the last experts' product
    for node in graph.nodes:
        call = node.facts.call
        if call.name == "topk":
            experts, chosen, spread = call.inputs[0].shape[-1], call.outputs[0].shape[-1], []
        elif call.name == "bmm" and graph.weight_factor(node) == 1 and call.inputs[1].shape[0] == experts > chosen:
            (rows, weight), (out,) = call.inputs, call.outputs
            routed = [each._replace(shape=(each.shape[1] * chosen, each.shape[2])) for each in (rows, out)]
            args = {"self": routed[0], "mat2": weight, "offs": Tensor((experts,), "int32")}
            node.facts = facts_of(Call("_grouped_mm", args, (routed[1],)), context.target)
            node.kernels = node.facts.kernels
            for each in (*spread, node):
                if each is node or each.facts.call.outputs[0].elements >= min(rows.elements, out.elements):
                    each.kernels = scaled_traffic(each.kernels, chosen / experts)
                    graph.buffers[each.op.writes[0]].size_bytes = (
                        each.op.call.outputs[0].stored_bytes * chosen / experts
                    )
            spread, results = [], node.op.writes[0]
        elif call.name == "sum" and results in node.op.reads:
            node.kernels = scaled_traffic(node.kernels, chosen / experts)
        elif experts and node.op.writes and node.family != "matmul":
            spread.append(node)


def fuse_routing(graph: Graph, context: Context) -> None:
    """The experts' kernels gather their own tokens and biases. One sort lines the tokens up."""
    modules = {node.op.module for node in graph.nodes if node.family == "matmul" and routed_part(node)}
    for node in graph.nodes:
        call = node.facts.call
        if node.op.module in modules and node.family != "matmul" and call.name != "sort":
            if node.family == "index" or all(len(tensor.shape) < 2 for tensor in call.outputs):
                node.kernels = ()
            if node.family == "index" and node.reads[0] in graph.weights:
                graph.buffers[node.op.writes[0]].size_bytes = 0


def merge_projections(graph: Graph, context: Context) -> None:
    """Linear layers that read the same input, such as query, key and value, become one product."""
    first: dict[int, dict[str, Node]] = {}  # by input, then by the module that holds them
    for node in graph.nodes:
        kernel = node.kernels[0] if len(node.kernels) == 1 else None
        if isinstance(kernel, Matmul) and kernel.batch == 1 and graph.weight_factor(node) == len(node.reads) - 1:
            parent = node.module.rpartition(".")[0]
            leader = first.setdefault(node.reads[-2], {}).setdefault(parent, node)
            mergeable = leader is not node and not (leader.collectives or node.collectives)
            if mergeable and (merged := _merged(leader.kernels[0], kernel)):
                leader.module = parent if parent in context.trace.modules else node.module
                leader.kernels, node.kernels = merged, ()
        for index in node.op.writes:
            first.pop(index, None)


@lru_cache(maxsize=256)
def _merged(one: Matmul, other: Matmul) -> tuple[Kernel, ...]:
    alike = replace(one, n=other.n, bias=other.bias) == other
    return (replace(one, n=one.n + other.n, bias=one.bias or other.bias),) if alike else ()


# What all of today's serving engines do to a model.
SERVING_PASSES = (
    OwnPass(route_tokens, after=train_with_flash_attention),
    OwnPass(fuse_attention, after=route_tokens),
    OwnPass(use_engine_attention, after=store_weights),
    OwnPass(fuse_routing, after=merge_trained_projections),
    OwnPass(merge_projections, after=fuse_routing),
    OwnPass(compile_step, after=compile_regions),
    OwnPass(unpad_cache, after=overlap_collectives),
)
