"""Tensor parallelism as Megatron lays it out, derived from the data flow instead of from layer names.

A linear layer whose input is whole is split by output features. Its result stays split through attention and
elementwise operators, up to the next linear layer, which is split by input features and leaves partial sums. Those
are reduced as late as possible. A split tensor that meets an operator that needs all of it is gathered.
"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from math import ceil

from runcast.base.errors import RuncastError
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node, scaled_traffic
from runcast.runtimes.kernels import Attention, Collective, Kernel, Matmul, MemoryBoundKernel
from runcast.trace.trace import Tensor

# Narrower layers, such as routers and classifiers, are cheaper to repeat than to gather.
_MIN_FEATURES_PER_DEVICE = 16
_MIN_FEATURES = 129
_LOOK_AHEAD = 48  # operators
_LINEAR_OPERATORS = ("mul", "div", "sum", "mean", "neg", "add", "masked_fill", "where")
_ROW_FAMILIES = ("reduce", "softmax", "layer_norm", "sort", "batch_norm")


def _has_one_head(node: Node) -> bool:
    shape = node.facts.call.outputs[0].shape
    return len(shape) == 4 and shape[1] == 1


class _Splitter:
    def __init__(self, graph: Graph, devices: int, serving: bool) -> None:
        self.graph, self.devices, self.serving = graph, devices, serving
        appends = (node for node in graph.nodes if node.facts.call.name == "cat" and _has_one_head(node))
        caches = {index for index, buffer in enumerate(graph.buffers) if buffer.role == "kv_cache"}
        # A cache with one head, as in latent or multi-query attention, is whole on every device.
        self.whole = caches & {index for node in appends for index in node.op.reads + node.op.writes}
        # Split buffers, with the width of the layer that they came from (0 once attention has mixed it away).
        self.split: dict[int, int] = dict.fromkeys(caches - self.whole, 0)
        self.partial: dict[int, int] = {}  # buffer -> bytes to reduce
        self.gathered: set[int] = set()
        # Each token's row of its expert's bias. A device keeps the part that goes with its share of the layer.
        picks = (node for node in graph.nodes if node.facts.call.name == "index" and node.op.reads[0] in graph.weights)
        self.biases = {node.op.writes[0] for node in picks}
        self.writer: dict[int, Node] = {}
        self.by_output: dict[int, bool] = {}  # for each split weight: whether by output features
        self.readers = Counter(index for node in graph.nodes if node.kernels for index in node.reads)
        self.kv_share = 1 / devices

    def run(self) -> None:
        for position, node in enumerate(self.graph.nodes):
            if node.family == "matmul" and node.kernels:
                self._product(node, position)
            elif node.family == "attention":
                self._attention(node)
            elif node.facts.call.name == "embedding" and node.reads[0] in self.graph.weights:
                self._embedding(node)
            elif node.kernels and node.family != "optimizer" and not self._copies_weight(node):
                self._other(node)
            for index in node.op.writes:
                self.writer[index] = node
        for index in list(self.partial):
            if self.graph.buffers[index].freed == len(self.graph.nodes):
                self._reduce(index)

    def _copies_weight(self, node: Node) -> bool:
        return node.family == "copy" and node.op.writes[0] in self.graph.weights

    def _is_split(self, index: int) -> bool:
        return index in self.split and index not in self.gathered

    def _send(self, index: int, collective: Collective) -> None:
        if index in self.writer:
            self.writer[index].collectives += (collective,)

    def _reduce(self, index: int) -> None:
        if index in self.partial:
            self._send(index, Collective("all_reduce", self.partial.pop(index), self.devices, self.serving))

    def _gather(self, index: int) -> None:
        if self._is_split(index):
            self.gathered.add(index)
            size = ceil(self.graph.buffers[index].size_bytes)
            self._send(index, Collective("all_gather", size, self.devices, self.serving))

    def _product(self, node: Node, at: int) -> None:
        for index in node.reads:
            self._reduce(index)
        kernel = node.kernels[-1]
        if not isinstance(kernel, Matmul):
            return
        out, positions = node.op.writes[0], node.facts.factors
        factor = self.graph.weight_factor(node)
        if factor is None:
            left, right = (self._is_split(node.reads[position]) for position in positions)
            if left or right:
                heads = left and right and kernel.batch > 1
                node.kernels = _split(node.kernels, "batch" if heads else "m" if left else "n", self.devices)
                self.split[out] = 0
            return
        weight = self.graph.weights[node.reads[factor]]
        source = node.reads[positions[0] if factor == positions[1] else positions[1]]
        axis = "n" if factor == positions[1] else "m"
        width = getattr(kernel, axis)
        if node.op.phase == "backward" and not node.op.recomputed:
            if weight not in self.by_output:
                return
            by_output = not self.by_output[weight]
        elif self._is_split(source):
            by_output = self.by_output[weight] = False
        elif width < kernel.k and self._is_needed_whole(at):
            return
        elif width >= max(_MIN_FEATURES, _MIN_FEATURES_PER_DEVICE * self.devices) or width >= kernel.k:
            by_output = self.by_output[weight] = True
        else:
            return
        node.kernels = _split(node.kernels, axis if by_output else "k", self.devices)
        if by_output:
            self.split[out] = width
        else:
            self.partial[out] = node.facts.output_bytes[0]

    def _is_needed_whole(self, at: int) -> bool:
        """Whether the layer is a router, or a bottleneck whose normalised result feeds another layer's weights."""
        results, normalised = set(self.graph.nodes[at].op.writes), False
        for node in self.graph.nodes[at + 1 : at + _LOOK_AHEAD]:
            if results.isdisjoint(node.reads):
                continue
            if node.family in ("sort", "matmul", "attention"):
                feeds_weights = not self.graph.weights.keys().isdisjoint(node.reads)
                return node.family == "sort" or (normalised and feeds_weights)
            normalised |= node.family in ("reduce", "layer_norm")
            results.update(node.op.writes)
        return False

    def _embedding(self, node: Node) -> None:
        """A vocabulary is split; a short table, such as one of positions, is repeated."""
        table = node.facts.inputs[0]
        if table.shape[0] >= 8192:
            self.by_output[self.graph.weights[node.reads[0]]] = True
            self.partial[node.op.writes[0]] = node.facts.output_bytes[0]

    def _attention(self, node: Node) -> None:
        for index in node.reads:
            self._reduce(index)
        if not any(map(self._is_split, node.reads)):
            return
        for kernel in node.kernels:
            if isinstance(kernel, Attention):
                if kernel.heads % self.devices:
                    raise RuncastError(
                        f"tp={self.devices} does not divide the model's {kernel.heads} attention heads. "
                        f"Choose from {', '.join(str(n) for n in range(1, 17) if kernel.heads % n == 0)}."
                    )
                # With fewer key heads than devices, each is kept on several.
                self.kv_share = ceil(kernel.kv_heads / self.devices) / kernel.kv_heads
        node.kernels = _split(node.kernels, "batch", self.devices)
        if self.serving:  # it may have absorbed a layer's weights
            self.by_output.update({self.graph.weights[i]: True for i in node.reads if i in self.graph.weights})
        self.split.update(dict.fromkeys(node.op.writes, 0))

    def _other(self, node: Node) -> None:
        split, partial = self.split, self.partial
        if split.keys().isdisjoint(node.reads) and partial.keys().isdisjoint(node.reads):
            return
        operands = [pair for pair in zip(node.reads, node.facts.inputs, strict=False) if pair[0] not in self.biases]
        if sums := [index for index in node.reads if index in partial]:
            name = node.facts.call.name
            whole = any(index not in partial and self.graph.buffers[index].role != "input" for index, _ in operands)
            linear = name in _LINEAR_OPERATORS or node.family in ("copy", "index")
            if linear and not (name == "add" and whole) and (name != "mul" or len(sums) == 1) and node.op.writes:
                size = min(*(partial[index] for index in sums), node.facts.output_bytes[0])
                if len(sums) == 1 and node.family != "index" and name != "sum" and self._is_read_again(sums[0], node):
                    self._reduce(sums[0])
                else:
                    for index in sums:
                        partial.pop(index, None)
                    partial[node.op.writes[0]] = size
                    return
            for index in sums:
                self._reduce(index)
        pieces = [(index, tensor) for index, tensor in operands if self._is_split(index)]
        if not pieces:
            return
        width = max(split[index] for index, _ in pieces)
        if width and node.op.phase != "backward" and self._needs_whole(node, operands, width):
            if self.serving and node.facts.call.name == "mean":  # a norm exchanges only one number per token
                node.kernels = scaled_traffic(node.kernels, 1 / self.devices)
                self.partial[node.op.writes[0]] = node.facts.output_bytes[0]
                return
            for index, _ in pieces:
                self._gather(index)
            return
        node.kernels = scaled_traffic(node.kernels, 1 / self.devices)
        split.update(dict.fromkeys(node.op.writes, width))

    def _is_read_again(self, index: int, node: Node) -> bool:
        """A partial sum that feeds two branches, as the residual stream does, is reduced before they part."""
        return index not in node.op.writes and self.readers[index] > node.reads.count(index)

    def _needs_whole(self, node: Node, operands: list[tuple[int, Tensor]], width: int) -> bool:
        if node.family in ("convolution", "recurrent", "pool", "unknown", "custom"):
            return True
        stream = node.kernels[-1]
        if node.family in _ROW_FAMILIES and isinstance(stream, MemoryBoundKernel):
            # A loss over a split vocabulary exchanges only one number per token.
            return stream.row_length == width and node.facts.call.name != "_log_softmax"
        full = node.facts.elements
        return node.family == "elementwise" and any(
            tensor.elements == full
            and tensor.shape[-1:] == (width,)
            and not tensor.broadcast_axes
            and not self._is_split(index)
            for index, tensor in operands
        )


def split_tensors(graph: Graph, context: Context) -> None:
    if (devices := context.layout.tp) == 1:
        return
    splitter = _Splitter(graph, devices, graph.served)
    whole = [node.kernels for node in graph.nodes]
    splitter.run()
    pairs = zip(graph.nodes, whole, strict=True)
    macs = [(node.facts.work.macs, node.kernels is kernels) for node, kernels in pairs if kernels]
    if (repeated := sum(count for count, same in macs if same) / max(1, sum(count for count, _ in macs))) > 0.1:
        graph.notes.append(
            f"tp splits only linear layers and attention: every device repeats {repeated:.0%} of the MACs."
        )
    buffers = graph.buffers
    names = {buffers[index].name for index in splitter.by_output}
    for index in splitter.split.keys() - splitter.gathered - splitter.whole:
        buffers[index].share = splitter.kv_share if buffers[index].role == "kv_cache" else 1 / devices
    for index, buffer in enumerate(buffers):
        if buffer.name:
            buffer.share = 1 / devices if buffer.name in names else 1.0
        elif graph.weights.get(index) in splitter.by_output:
            buffer.share = 1 / devices
    for node in graph.nodes:
        if node.family == "optimizer" or (node.family == "copy" and node.op.writes[0] in graph.weights):
            held = [buffers[index] for index in node.reads]
            share = sum(each.size_bytes * each.share for each in held) / max(1, sum(each.size_bytes for each in held))
            node.kernels = scaled_traffic(node.kernels, share)


@lru_cache(maxsize=4096)
def _split(kernels: tuple[Kernel, ...], axis: str, devices: int) -> tuple[Kernel, ...]:
    def part(kernel: Kernel) -> Kernel:
        if isinstance(kernel, Attention):
            return replace(kernel, heads=ceil(kernel.heads / devices), kv_heads=ceil(kernel.kv_heads / devices))
        if isinstance(kernel, Matmul):
            return replace(kernel, **{axis: ceil(getattr(kernel, axis) / devices)})
        return kernel

    return tuple(map(part, scaled_traffic(kernels, 1 / devices)))
