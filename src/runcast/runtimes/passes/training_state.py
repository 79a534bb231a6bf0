"""What training keeps for each parameter, and the update that it runs, where these differ from the trace's own."""

from dataclasses import replace
from math import ceil

from runcast.base.errors import RuncastError
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Buffer, Graph, scaled_traffic
from runcast.runtimes.kernels import Collective, Kernel, MemoryBoundKernel
from runcast.trace.trace import ITEM_BYTES


def keep_training_state(graph: Graph, context: Context) -> None:
    trace, framework = context.trace, context.training
    end, gradients = graph.backward_end(), graph.gradients()
    updates = [node for node in graph.nodes[end + 1 :] if node.family == "optimizer"]
    if not gradients or not updates:
        return
    kind = updates[0].facts.call.args["kind"]
    fsdp = context.layout.shard == "fsdp" or framework.always_fsdp
    item = {each.name: ITEM_BYTES[each.dtype] for each in trace.parameters}
    count = sum(each.held_bytes / item.get(each.name, 4) for each in gradients)
    narrow = {each.name: 4 / item[each.name] for each in gradients if item.get(each.name, 4) < 4}
    weight_bytes = sum(each.held_bytes for each in gradients)
    scratch = [each for each in graph.buffers if each.born > end and each.role == "activation"]

    if master := bool(framework.master_weights and narrow):
        _add_master_weights(graph, narrow, fsdp=fsdp, widen_state="8bit" not in kind)
        for buffer in scratch:
            buffer.size_bytes *= 4 * count / weight_bytes
    if framework.fp32_gradients and not fsdp:
        for gradient in (each for each in gradients if each.name in narrow):
            graph.bucket_bytes += gradient.held_bytes
            gradient.size_bytes *= narrow[gradient.name]
        graph.summed_in_place = bool(narrow)

    gradient_bytes = sum(each.held_bytes for each in gradients)
    state = [each for each in graph.buffers if each.role == "optimizer"]
    state_bytes = sum(each.held_bytes for each in state)
    kernels: tuple[Kernel, ...] = tuple(kernel for node in updates for kernel in node.kernels)
    was_fused = context.target.runtime.compiled or bool(updates[0].facts.call.args.get("fused"))
    fused = was_fused or framework.fused_optimizer or framework.optimizer_in_backward
    if fused and (master or not was_fused):
        written = state_bytes + weight_bytes * (2 if master and fsdp else 1)
        kernels = (_pass(gradient_bytes + written, written, count),)
    elif master:
        kernels = scaled_traffic(kernels, 4 * count / weight_bytes)
    if framework.offloads("optimizer"):
        kernels = (
            _host("offload", gradient_bytes + weight_bytes, context),
            _host("host_update", 2 * state_bytes + gradient_bytes, context),
        )
    elif kind.startswith("paged"):
        kernels += (_host("offload", state_bytes, context),)
    if framework.offloads("optimizer") or kind.startswith("paged"):
        for buffer in state:
            buffer.on_host = True
    if fused or framework.offloads("optimizer"):
        _drop(scratch)
    if framework.clips_gradients:
        kernels = (_pass(gradient_bytes, 0, count), _pass(gradient_bytes, gradient_bytes, count), *kernels)
    for node in updates:
        node.kernels = kernels if node is updates[0] else ()
    if framework.optimizer_in_backward:
        if context.layout.accumulate > 1:
            raise RuncastError("optimizer_in_backward keeps no gradients, so it cannot accumulate. Leave one out.")
        for gradient in gradients:
            gradient.freed = max(gradient.born, 0)


def _add_master_weights(graph: Graph, narrow: dict[str, float], *, fsdp: bool, widen_state: bool) -> None:
    """FSDP keeps only the fp32 shards, and narrows them as it gathers. The others keep both copies."""
    for buffer in list(graph.buffers):
        if not (ratio := narrow.get(buffer.name)):
            continue
        if (buffer.role == "optimizer" and widen_state) or (fsdp and buffer.role in ("weight", "gradient")):
            buffer.size_bytes *= ratio
            buffer.narrowed = 1 / ratio
        elif buffer.role == "weight":
            graph.buffers.append(replace(buffer, size_bytes=buffer.size_bytes * ratio, role="optimizer"))


def _pass(read_bytes: float, written_bytes: float, count: float) -> MemoryBoundKernel:
    return MemoryBoundKernel(
        "optimizer", ceil(read_bytes), ceil(written_bytes), ceil(count), flops=ceil(count), name="update"
    )


def _host(kind: str, size_bytes: float, context: Context) -> Collective:
    return Collective(kind, ceil(size_bytes), context.layout.devices)  # type: ignore[arg-type]


def _drop(buffers: list[Buffer]) -> None:
    for buffer in buffers:
        buffer.size_bytes = 0
