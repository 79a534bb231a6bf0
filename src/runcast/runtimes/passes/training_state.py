"""What training keeps for each parameter, and the update that it runs, where these differ from the trace's own."""

from dataclasses import dataclass, replace
from math import ceil

from runcast.base.errors import RuncastError
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Buffer, Graph, Node, scaled_traffic
from runcast.runtimes.kernels import Collective, Kernel, MemoryBoundKernel
from runcast.trace.trace import ITEM_BYTES

_FP32_BYTES = 4


@dataclass(frozen=True, slots=True)
class _Update:
    """The optimizer's step on one device, as it was traced."""

    nodes: list[Node]
    kind: str
    is_fused: bool
    gradients: list[Buffer]
    scratch: list[Buffer]
    parameters: float  # how many it updates
    weight_bytes: float  # of those, in their own type
    widening: dict[str, float]  # for each trained weight that is narrower than fp32: by how much

    @property
    def mean_widening(self) -> float:
        return _FP32_BYTES * self.parameters / self.weight_bytes

    @property
    def gradient_bytes(self) -> float:
        return sum(each.held_bytes for each in self.gradients)


def keep_training_state(graph: Graph, context: Context) -> None:
    update, training = _traced_update(graph, context), context.training
    if update is None:
        return
    if _has_master_weights(update, context):
        _add_master_weights(graph, update, context)
    if training.fp32_gradients and not _uses_fsdp(context):
        _widen_gradients(graph, update)

    state = [each for each in graph.buffers if each.role == "optimizer"]
    kernels = _update_kernels(update, sum(each.held_bytes for each in state), context)
    for node in update.nodes:
        node.kernels = ()
    update.nodes[0].kernels = kernels

    if training.offloads("optimizer") or update.kind.startswith("paged"):
        for buffer in state:
            buffer.on_host = True
    if training.offloads("optimizer") or _runs_fused(update, context):
        for buffer in update.scratch:
            buffer.size_bytes = 0
    if training.optimizer_in_backward:
        _free_gradients_at_once(update, context)


def _traced_update(graph: Graph, context: Context) -> _Update | None:
    end, gradients = graph.backward_end(), graph.gradients()
    nodes = [node for node in graph.nodes[end + 1 :] if node.family == "optimizer"]
    if not gradients or not nodes:
        return None
    own_bytes = {each.name: ITEM_BYTES[each.dtype] for each in context.trace.parameters}
    item_bytes = {each.name: own_bytes.get(each.name, _FP32_BYTES) for each in gradients}
    args = nodes[0].facts.call.args
    return _Update(
        nodes=nodes,
        kind=args["kind"],
        is_fused=context.target.runtime.compiled or bool(args.get("fused")),
        gradients=gradients,
        scratch=[each for each in graph.buffers if each.born > end and each.role == "activation"],
        parameters=sum(each.held_bytes / item_bytes[each.name] for each in gradients),
        weight_bytes=sum(each.held_bytes for each in gradients),
        widening={name: _FP32_BYTES / size for name, size in item_bytes.items() if size < _FP32_BYTES},
    )


def _uses_fsdp(context: Context) -> bool:
    return context.layout.shard == "fsdp" or context.training.always_fsdp


def _has_master_weights(update: _Update, context: Context) -> bool:
    return context.training.master_weights and bool(update.widening)


def _runs_fused(update: _Update, context: Context) -> bool:
    return update.is_fused or context.training.fused_optimizer or context.training.optimizer_in_backward


def _add_master_weights(graph: Graph, update: _Update, context: Context) -> None:
    """FSDP keeps only the fp32 shards, and narrows them as it gathers. The others keep both copies."""
    widened_roles = {"weight", "gradient"} if _uses_fsdp(context) else set()
    if "8bit" not in update.kind:
        widened_roles.add("optimizer")
    for buffer in list(graph.buffers):
        widening = update.widening.get(buffer.name)
        if widening and buffer.role in widened_roles:
            buffer.size_bytes *= widening
            buffer.narrowed = 1 / widening
        elif widening and buffer.role == "weight":
            graph.buffers.append(replace(buffer, size_bytes=buffer.size_bytes * widening, role="optimizer"))
    for buffer in update.scratch:
        buffer.size_bytes *= update.mean_widening


def _widen_gradients(graph: Graph, update: _Update) -> None:
    """The products then add their results to fp32 gradients that are always there."""
    for gradient in update.gradients:
        if gradient.name in update.widening:
            graph.bucket_bytes += gradient.held_bytes
            gradient.size_bytes *= update.widening[gradient.name]
    graph.summed_in_place = bool(update.widening)


def _free_gradients_at_once(update: _Update, context: Context) -> None:
    if context.layout.accumulate > 1:
        raise RuncastError("optimizer_in_backward keeps no gradients, so it cannot accumulate. Leave one out.")
    for gradient in update.gradients:
        gradient.freed = max(gradient.born, 0)


def _update_kernels(update: _Update, state_bytes: float, context: Context) -> tuple[Kernel, ...]:
    gradient_bytes, devices = update.gradient_bytes, context.layout.devices
    kernels: list[Kernel] = []
    if context.training.clips_gradients:  # their norm, and then their scaling
        kernels.append(_over_parameters(update, gradient_bytes, 0))
        kernels.append(_over_parameters(update, gradient_bytes, gradient_bytes))
    if context.training.offloads("optimizer"):
        kernels.append(Collective("offload", ceil(gradient_bytes + update.weight_bytes), devices))
        kernels.append(Collective("host_update", ceil(2 * state_bytes + gradient_bytes), devices))
        return tuple(kernels)
    kernels += _device_update(update, state_bytes, context)
    if update.kind.startswith("paged"):
        kernels.append(Collective("offload", ceil(state_bytes), devices))
    return tuple(kernels)


def _device_update(update: _Update, state_bytes: float, context: Context) -> tuple[Kernel, ...]:
    traced = tuple(kernel for node in update.nodes for kernel in node.kernels)
    has_master_weights = _has_master_weights(update, context)
    if not _runs_fused(update, context):
        return scaled_traffic(traced, update.mean_widening) if has_master_weights else traced
    if update.is_fused and not has_master_weights:
        return traced
    written_bytes = state_bytes + update.weight_bytes
    if has_master_weights and _uses_fsdp(context):  # its weights are the fp32 shards
        written_bytes += update.weight_bytes
    return (_over_parameters(update, update.gradient_bytes + written_bytes, written_bytes),)


def _over_parameters(update: _Update, read_bytes: float, written_bytes: float) -> MemoryBoundKernel:
    elements = ceil(update.parameters)
    return MemoryBoundKernel(
        "optimizer", ceil(read_bytes), ceil(written_bytes), elements, flops=elements, name="update"
    )
