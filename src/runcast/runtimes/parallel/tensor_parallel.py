"""Tensor parallelism as Megatron lays it out, derived from the data flow instead of from layer names.

A linear layer whose input is whole is split by output features. Its result stays split through attention and
elementwise operators, up to the next linear layer, which is split by input features and leaves partial sums. Those
are reduced as late as possible. A split tensor that meets an operator that needs all of it is gathered.
"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from math import ceil

from runcast.base.errors import RuncastError
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node, scaled_traffic
from runcast.runtimes.kernels import Attention, Collective, Kernel, Matmul, MemoryBoundKernel, Scan
from runcast.trace.choosers import choosers_of
from runcast.trace.trace import Tensor
from runcast.trace.work import GroupedProduct

# Narrower layers, such as routers and classifiers, are cheaper to repeat than to gather.
_MIN_FEATURES_PER_DEVICE = 16
_MIN_FEATURES = 129
_MIN_VOCABULARY = 8192
_LOOK_AHEAD = 48  # operators
_LINEAR_OPERATORS = ("mul", "div", "sum", "mean", "neg", "add", "masked_fill", "where", "dropout_backward")
_ROW_FAMILIES = ("reduce", "softmax", "layer_norm", "sort", "batch_norm")


def _has_one_head(node: Node) -> bool:
    shape = node.facts.call.outputs[0].shape
    return len(shape) == 4 and shape[1] == 1


def _has_one_key_head(node: Node) -> bool:
    return any(isinstance(kernel, Attention) and kernel.kv_heads == 1 for kernel in node.kernels)


def _is_routed(node: Node) -> bool:
    return any(isinstance(part, GroupedProduct) for part in node.facts.work.parts)


class _Splitter:
    """It follows the graph in order, and knows of each buffer whether it is whole, split or a partial sum."""

    def __init__(self, graph: Graph, devices: int, serving: bool, repeated: tuple[str, ...]) -> None:
        """Every device runs all of the modules whose paths begin as in `repeated`."""
        self.graph, self.devices, self.serving, self.repeated = graph, devices, serving, repeated
        appends = (node for node in graph.nodes if node.facts.call.name == "cat" and _has_one_head(node))
        divided = (node for node in graph.nodes if not self._is_repeated(node))
        touched = {index for node in divided for index in node.op.reads + node.op.writes}
        caches = {index for index in touched if graph.buffers[index].role == "kv_cache"}
        caches -= {index for node in graph.nodes if self._is_repeated(node) for index in node.op.writes}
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
        self.by_group: set[int] = set()  # those of them that go with the heads instead
        self.readers = Counter(index for node in graph.nodes if node.kernels for index in node.reads)
        self.from_experts: set[int] = set()  # among the partial sums
        self.cache_shares: dict[str, float] = {}  # by the module that attends, where it is not one device's

    def run(self) -> None:
        for position, node in enumerate(self.graph.nodes):
            if self._is_repeated(node):
                for index in node.reads:
                    self._reduce(index)
                    self._gather(index)
            elif node.family == "matmul" and node.kernels:
                self._product(node, position)
            elif node.family == "attention":
                self._attention(node)
            elif node.family == "scan":
                self._scan(node)
            elif node.facts.call.name == "embedding" and node.reads[0] in self.graph.weights:
                self._embedding(node)
            elif node.kernels and node.family != "optimizer" and not self._copies_weight(node):
                self._other(node)
            for index in node.op.writes:
                self.writer[index] = node
        for index in list(self.partial):
            if self.graph.buffers[index].freed == len(self.graph.nodes):
                self._reduce(index)

    def _is_repeated(self, node: Node) -> bool:
        return bool(self.repeated) and f"{node.op.module}.".startswith(self.repeated)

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

    def _product(self, node: Node, position: int) -> None:
        if self._widens_experts_sum(node) or self._adapts_partial_sum(node):
            return
        for index in node.reads:
            self._reduce(index)
        kernel = node.kernels[-1]
        if not isinstance(kernel, Matmul):
            return
        weight_factor = self.graph.weight_factor(node)
        if weight_factor is None:
            self._product_of_activations(node, kernel)
        else:
            self._linear_layer(node, kernel, weight_factor, position)

    def _adapts_partial_sum(self, node: Node) -> bool:
        """An adapter's second product is repeated on a partial sum of its first, so it joins its layer's one sum."""
        if ".lora_" not in node.op.module or self.partial.keys().isdisjoint(node.reads):
            return False
        if self.graph.weight_factor(node) is not None:  # or it gives a weight's gradient, which is small
            self.partial[node.op.writes[0]] = node.facts.output_bytes[0]
        return True

    def _widens_experts_sum(self, node: Node) -> bool:
        """The layer after the experts of a latent mixture is repeated, and its result is still a partial sum."""
        source = node.reads[node.facts.factors[0]]
        is_linear_layer = self.graph.weight_factor(node) is not None and not _is_routed(node)
        if not (is_linear_layer and source in self.from_experts and source in self.partial):
            return False
        del self.partial[source]
        self.partial[node.op.writes[0]] = node.facts.output_bytes[0]
        return True

    def _product_of_activations(self, node: Node, kernel: Matmul) -> None:
        left_is_split, right_is_split = (self._is_split(node.reads[factor]) for factor in node.facts.factors)
        if left_is_split and right_is_split and kernel.batch > 1:  # by heads
            axis = "batch"
        elif left_is_split:
            axis = "m"
        elif right_is_split:
            axis = "n"
        else:
            return
        node.kernels = _split(node.kernels, axis, self.devices)
        self.split[node.op.writes[0]] = 0

    def _linear_layer(self, node: Node, kernel: Matmul, weight_factor: int, position: int) -> None:
        left, right = node.facts.factors
        weight, out = self.graph.weights[node.reads[weight_factor]], node.op.writes[0]
        if weight_factor == right:
            source, output_axis, width = node.reads[left], "n", kernel.n
        else:
            source, output_axis, width = node.reads[right], "m", kernel.m
        is_backward = node.op.phase == "backward" and not node.op.recomputed
        after_attention = self._is_split(source) and not self.split[source] and not is_backward
        if weight in self.by_group or (after_attention and kernel.batch > 1 and not _is_routed(node)):
            self.by_group.add(weight)  # each group of heads has weights of its own
            self.by_output[weight], self.split[out] = True, 0
            node.kernels = _split(node.kernels, "batch", self.devices)
            return
        if is_backward:
            if weight not in self.by_output:
                return
            by_output = not self.by_output[weight]
        elif self._is_split(source):
            by_output = self.by_output[weight] = False
        elif _is_routed(node):  # each expert is cut along its inner axis, however narrow that is
            by_output = self.by_output[weight] = True
        elif width < kernel.k and self._is_needed_whole(position):
            return
        elif width >= max(_MIN_FEATURES, _MIN_FEATURES_PER_DEVICE * self.devices) or width >= kernel.k:
            by_output = self.by_output[weight] = True
        else:
            return
        node.kernels = _split(node.kernels, output_axis if by_output else "k", self.devices)
        if by_output:
            self.split[out] = width
        else:
            self.partial[out] = node.facts.output_bytes[0]
            if _is_routed(node) and (node.op.phase != "backward" or node.op.recomputed):
                self.from_experts.add(out)

    def _is_needed_whole(self, position: int) -> bool:
        """Whether the layer is a router, or a bottleneck before experts, or before a norm and other weights.

        So is the layer that makes the only key head.
        """
        results, normalised = set(self.graph.nodes[position].op.writes), False
        following = (self.graph.nodes[at] for at in range(position + 1, len(self.graph.nodes)))
        for node in islice((each for each in following if each.reads and not self._is_repeated(each)), _LOOK_AHEAD):
            if results.isdisjoint(node.reads):
                continue
            if _has_one_key_head(node) and node.reads[0] not in results:
                return True
            if node.family in ("sort", "matmul", "attention", "scan"):
                feeds_weights = node.family != "scan" and not self.graph.weights.keys().isdisjoint(node.reads)
                return node.family == "sort" or _is_routed(node) or (normalised and feeds_weights)
            normalised |= node.family in ("reduce", "layer_norm")
            results.update(node.op.writes)
        return False

    def _embedding(self, node: Node) -> None:
        """A vocabulary is split; a short table, such as one of positions, is repeated."""
        table = node.facts.inputs[0]
        if table.shape[0] >= _MIN_VOCABULARY:
            self.by_output[self.graph.weights[node.reads[0]]] = True
            self.partial[node.op.writes[0]] = node.facts.output_bytes[0]

    def _attention(self, node: Node) -> None:
        for index in node.reads:
            self._reduce(index)
        if not any(map(self._is_split, node.reads)):
            return
        for kernel in node.kernels:
            if isinstance(kernel, Attention):
                self._check_heads(kernel.heads, "attention")
                # With fewer key heads than devices, each is kept on several.
                self.cache_shares[node.op.module] = ceil(kernel.kv_heads / self.devices) / kernel.kv_heads
        node.kernels = _split(node.kernels, "batch", self.devices)
        if self.serving:  # it may have absorbed a layer's weights
            self.by_output.update({self.graph.weights[i]: True for i in node.reads if i in self.graph.weights})
        self.split.update(dict.fromkeys(node.op.writes, 0))

    def _scan(self, node: Node) -> None:
        """Each device has some of the heads, with their states. The convolution before it goes by channel."""
        for index in node.reads:
            self._reduce(index)
        if not self._is_split(node.reads[0]):
            return
        for kernel in node.kernels:
            if isinstance(kernel, Scan):
                self._check_heads(kernel.heads, "linear-attention or state-space")
        node.kernels = _split(node.kernels, "batch", self.devices)
        self.by_output.update({self.graph.weights[i]: True for i in node.reads if i in self.graph.weights})
        self.split.update(dict.fromkeys(node.op.writes, 0))

    def _check_heads(self, heads: int, kind: str) -> None:
        if heads % self.devices:
            raise RuncastError(
                f"tp={self.devices} does not divide the model's {heads} {kind} heads. "
                f"Choose from {', '.join(str(n) for n in range(1, 17) if heads % n == 0)}."
            )

    def _other(self, node: Node) -> None:
        if self.split.keys().isdisjoint(node.reads) and self.partial.keys().isdisjoint(node.reads):
            return
        operands = [pair for pair in zip(node.reads, node.facts.inputs, strict=False) if pair[0] not in self.biases]
        sums = [index for index in node.reads if index in self.partial]
        if sums and self._stays_partial(node, sums, operands):
            size_bytes = min(*(self.partial[index] for index in sums), node.facts.output_bytes[0])
            for index in sums:
                self.partial.pop(index, None)
            self.partial[node.op.writes[0]] = size_bytes
            if not self.from_experts.isdisjoint(sums):
                self.from_experts.add(node.op.writes[0])
            return
        for index in sums:
            self._reduce(index)
        self._follow_split_operands(node, operands)

    def _stays_partial(self, node: Node, sums: list[int], operands: list[tuple[int, Tensor]]) -> bool:
        """Whether the operator is linear in the partial sums that it reads, so that their reduction can wait."""
        name = node.facts.call.name
        if not node.op.writes or not (name in _LINEAR_OPERATORS or node.family in ("copy", "index")):
            return False
        if name == "mul" and len(sums) > 1:
            return False
        others = (self.graph.buffers[index] for index, _ in operands if index not in self.partial)
        if name == "add" and any(each.role != "input" for each in others):  # every device would add it
            return False
        if len(sums) > 1 or node.family == "index" or name == "sum":
            return True
        return not self._is_read_again(sums[0], node)

    def _follow_split_operands(self, node: Node, operands: list[tuple[int, Tensor]]) -> None:
        """The operator runs on each device's piece, unless it needs whole rows."""
        pieces = [(index, tensor) for index, tensor in operands if self._is_split(index)]
        if not pieces:
            return
        width = max(self.split[index] for index, _ in pieces)
        if width and node.op.phase != "backward" and self._needs_whole(node, operands, width):
            if self.serving and node.facts.call.name == "mean":  # a norm exchanges only one number per token
                node.kernels = scaled_traffic(node.kernels, 1 / self.devices)
                self.partial[node.op.writes[0]] = node.facts.output_bytes[0]
                return
            for index, _ in pieces:
                self._gather(index)
            return
        node.kernels = scaled_traffic(node.kernels, 1 / self.devices)
        self.split.update(dict.fromkeys(node.op.writes, width))

    def _is_read_again(self, index: int, node: Node) -> bool:
        """A partial sum that feeds two branches, as the residual stream does, is reduced before they part."""
        return index not in node.op.writes and self.readers[index] > node.reads.count(index)

    def _needs_whole(self, node: Node, operands: list[tuple[int, Tensor]], width: int) -> bool:
        if node.family in ("convolution", "recurrent", "pool", "unknown", "custom"):
            return True
        kernel = node.kernels[-1]
        if node.family in _ROW_FAMILIES and isinstance(kernel, MemoryBoundKernel):
            # A loss over a split vocabulary exchanges only one number per token.
            return kernel.row_length == width and node.facts.call.name != "_log_softmax"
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
    splitter = _Splitter(graph, devices, graph.served, choosers_of(context.trace))
    whole_kernels = [node.kernels for node in graph.nodes]
    splitter.run()
    if (repeated := _repeated_share(graph, whole_kernels)) > 0.1:
        graph.notes.append(
            f"tp splits only linear layers and attention: every device repeats {repeated:.0%} of the MACs."
        )
    _divide_buffers(graph, splitter)
    _divide_work_on_weights(graph)


def _repeated_share(graph: Graph, whole_kernels: list[tuple[Kernel, ...]]) -> float:
    """The share of the MACs whose kernels were not split."""
    total = repeated = 0
    for node, kernels in zip(graph.nodes, whole_kernels, strict=True):
        if kernels:
            total += node.facts.work.macs
            if node.kernels is kernels:
                repeated += node.facts.work.macs
    return repeated / max(1, total)


def _divide_buffers(graph: Graph, splitter: _Splitter) -> None:
    buffers, share = graph.buffers, 1 / splitter.devices
    split_parameters = {buffers[index].name for index in splitter.by_output}
    cache_shares = {
        index: splitter.cache_shares[node.op.module]
        for node in graph.nodes
        if node.op.module in splitter.cache_shares
        for index in node.op.reads + node.op.writes
        if buffers[index].role == "kv_cache"
    }
    for index in splitter.split.keys() - splitter.gathered - splitter.whole:
        buffers[index].share = cache_shares.get(index, share)
    for index, buffer in enumerate(buffers):
        if buffer.name:
            buffer.share = share if buffer.name in split_parameters else 1.0
        elif graph.weights.get(index) in splitter.by_output:
            buffer.share = share


def _divide_work_on_weights(graph: Graph) -> None:
    """The optimizer, and a cast of a weight, handle only what the device holds."""
    for node in graph.nodes:
        if node.family == "optimizer" or (node.family == "copy" and node.op.writes[0] in graph.weights):
            read = [graph.buffers[index] for index in node.reads]
            share = sum(each.size_bytes * each.share for each in read) / max(1, sum(each.size_bytes for each in read))
            node.kernels = scaled_traffic(node.kernels, share)


@lru_cache(maxsize=4096)
def _split(kernels: tuple[Kernel, ...], axis: str, devices: int) -> tuple[Kernel, ...]:
    def part(kernel: Kernel) -> Kernel:
        if isinstance(kernel, Attention):
            return replace(kernel, heads=ceil(kernel.heads / devices), kv_heads=ceil(kernel.kv_heads / devices))
        if isinstance(kernel, Scan):
            return replace(kernel, heads=ceil(kernel.heads / devices), key_heads=ceil(kernel.key_heads / devices))
        if isinstance(kernel, Matmul):
            return replace(kernel, **{axis: ceil(getattr(kernel, axis) / devices)})
        return kernel

    return tuple(map(part, scaled_traffic(kernels, 1 / devices)))
