"""Memory that a target's kernels hold besides the traced tensors.

The CPU's amounts are those of PyTorch's own kernels and of oneDNN, read from the allocator's events.
"""

from collections.abc import Callable
from math import prod

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Buffer, Graph, Node
from runcast.runtimes.kernels import DTYPE_BYTES, MemoryBoundKernel
from runcast.runtimes.target import Target
from runcast.trace.formulas.scans import CHUNK_TOKENS
from runcast.trace.trace import ITEM_BYTES
from runcast.trace.work import AttentionPass, ConvolutionPass, RecurrentPass, ScanPass

# By gates, in multiples of one layer's output: (kept for the backward pass, held only while the layer runs).
_CPU_RECURRENT = {4: (16.25, 4.2), 3: (8, 3), 1: (2, 1)}
# oneDNN pads an LSTM's states to the width of a wider input.
_LSTM_WIDENING = (6.3, 2.2)
_CPU_SCAN_COPIES = 4


def add_scratch(graph: Graph, context: Context) -> None:
    target = context.target
    rules = _ON_CPU if target.cpu else _ON_GPU
    for at, node in enumerate(graph.nodes):
        if not node.kernels or not node.reads:
            continue
        if rule := rules.get(node.facts.call.name):
            rule(graph, node, at, target)
        if len(node.kernels) > 1 and node.family != "matmul":
            copies = [
                each for each in node.kernels[:-1] if isinstance(each, MemoryBoundKernel) and each.name == "clone"
            ]
            if copies:
                graph.add_scratch(sum(each.written_bytes for each in copies), node.reads[0], at)


def _optimizer(graph: Graph, node: Node, at: int, target: Target) -> None:
    """Adam's denominator: a GPU makes all at once. A CPU makes each in two steps, while it still holds the last."""
    call = node.facts.call
    if call.args["kind"].startswith("sgd") or target.runtime.compiled or call.args.get("fused"):
        return
    held = [graph.buffers[index] for index in node.reads]
    share = sum(each.size_bytes * each.share for each in held) / max(1, sum(each.size_bytes for each in held))
    sizes = [tensor.stored_bytes for tensor in call.args["params"]]
    size = max(2 * own + last for own, last in zip(sizes, [0, *sizes], strict=False)) if target.cpu else sum(sizes)
    graph.buffers.append(Buffer(size * share, "activation", at, at))


def _saved_state(graph: Graph, node: Node) -> Buffer | None:
    """The output that a logical operator keeps for its backward pass, if a gradient is needed."""
    return graph.buffers[node.op.writes[-1]] if len(node.op.writes) > 1 else None


def _attention(graph: Graph, node: Node, at: int, target: Target) -> None:
    if graph.served:  # an engine's kernel needs none
        return
    args, state = node.facts.call.args, _saved_state(graph, node)
    until = state.freed if state else at
    if len(node.reads) > 3 and (mask := args["mask"]) and mask.dtype == "bool":  # each call makes its own additive copy
        graph.add_scratch(mask.stored_bytes * ITEM_BYTES[args["query"].dtype], node.reads[3], at, until)
    needs = graph.nodes[until].facts.call.args.get("needs", ()) if until < len(graph.nodes) else ()
    learns_mask = len(node.reads) > 3 and any(needs[3:4])
    if len(args["query"].shape) == 4 and not (target.cpu and (args["dropout"] or learns_mask)):
        return
    # No fused kernel applies. The fp32 probabilities are kept, and with dropout also its mask and their product.
    (part,) = (part for part in node.facts.work.parts if isinstance(part, AttentionPass))
    query = graph.buffers[node.reads[0]]
    kept, forward, backward = (3, 0, 1) if args["dropout"] else (1, 1.25, 2)
    if until == at:  # there is no backward pass
        backward = 0
    for copies, born, freed in ((kept, at, until), (forward, at, at), (backward, until, until)):
        powers = (query.batch_power, 2 * query.token_power)
        graph.buffers.append(Buffer(copies * 4 * part.scores * query.share, "activation", born, freed, *powers))


def _gpu_attention_backward(graph: Graph, node: Node, at: int, target: Target) -> None:
    """The query's gradient is summed in fp32."""
    graph.add_scratch(4 * node.facts.call.args["query"].elements, node.reads[0], at)


def _gpu_scan(graph: Graph, node: Node, at: int, target: Target) -> None:
    """The state at the start of each chunk, and in the backward pass its gradient too.

    The delta rule also has its solved keys and values, twice over. It all goes by the tokens, however few there are.
    """
    part, value = node.facts.work.parts[0], node.facts.call.args["value"]
    assert isinstance(part, ScanPass)
    if part.tokens == 1 and not graph.served:  # an engine's decode step stands for its prompts as well
        return
    states = part.state_elements * part.tokens / CHUNK_TOKENS[part.rule]
    if part.rule.startswith("mamba"):
        size_bytes = 4 * states
    else:
        size_bytes = states * DTYPE_BYTES[value.dtype] + 3 * value.stored_bytes
    graph.add_scratch(2 * size_bytes if part.backward else size_bytes, node.op.writes[0], at)


def _cpu_scan(graph: Graph, node: Node, at: int, target: Target) -> None:
    """Plain torch code holds several copies of its states and scores, and keeps them for any backward pass."""
    part = node.facts.work.parts[0]
    assert isinstance(part, ScanPass)
    saves = len(node.op.writes) > 1 + node.facts.call.args["gives_state"]
    size_bytes = _CPU_SCAN_COPIES * 4 * part.spelled_out_elements(CHUNK_TOKENS[part.rule])
    graph.add_scratch(size_bytes, node.op.writes[0], at, graph.buffers[node.op.writes[-1]].freed if saves else at)


def _cpu_dropout(graph: Graph, node: Node, at: int, target: Target) -> None:
    """The mask has the input's type."""
    size = node.facts.inputs[0].stored_bytes
    if state := _saved_state(graph, node):
        state.size_bytes = size if state.size_bytes else 0
    else:
        graph.add_scratch(size, node.reads[0], at)


def _cpu_rms_norm(graph: Graph, node: Node, at: int, target: Target) -> None:
    """A CPU runs it in parts, and keeps the unscaled result for the weight's gradient."""
    size = node.facts.inputs[0].stored_bytes
    if "backward" in node.facts.call.name:
        graph.add_scratch(3 * size, node.reads[0], at)
    elif (state := _saved_state(graph, node)) and state.size_bytes:
        state.size_bytes += size
    else:
        graph.add_scratch(size, node.reads[0], at)


def _cpu_convolution(graph: Graph, node: Node, at: int, target: Target) -> None:
    """oneDNN copies operands into its blocked layout and results out of it; PyTorch's own kernel unfolds the input."""
    parts = [part for part in node.facts.work.parts if isinstance(part, ConvolutionPass)]
    if not parts:
        return
    part, item = parts[0], ITEM_BYTES[node.facts.inputs[0].dtype]
    source = item * part.batch * part.in_channels * prod(part.in_size)
    result = item * part.batch * part.out_channels * prod(part.out_size)
    weight = item * part.out_channels * part.in_channels // part.groups * prod(part.window)
    strided, pointwise = max(part.stride, default=1) > 1, prod(part.window) == 1
    blocked_source = source if part.in_channels > (15 if target.avx512 and part.groups == 1 else 4) else 0
    small = part.groups == part.batch == 1 and min(part.window) <= 3 and source <= 20480 * item
    if pointwise and not strided and ((part.batch < 16 and target.threads == 1) or small):
        size = 0
    elif small:
        size = item * part.in_channels * prod(part.window) * prod(part.out_size)
    elif any(tensor.layout == "channels_last" for tensor in node.facts.inputs):
        size = weight
    elif node.facts.call.name == "convolution":
        size = max(blocked_source + weight, result) if part.which == "forward" else max(result + weight, source)
    else:
        wanted = {each.which for each in parts}
        # oneDNN's direct kernels take windows up to 14 wide with AVX-512. Otherwise they take them up to 13 wide, and
        # no higher than the image. Its fallback sums four copies.
        too_large = part.window[-1] > 14 if target.avx512 else min(part.window) > min(*part.in_size, 13)
        fallback = "weight_gradient" in wanted and too_large
        size = max(
            result + blocked_source if "weight_gradient" in wanted else result + weight,
            weight * (4 if fallback else 1),
            (1 + strided) * source - weight if "input_gradient" in wanted else 0,
        )
    graph.add_scratch(size, node.reads[0], at)


def _cpu_batch_norm_backward(graph: Graph, node: Node, at: int, target: Target) -> None:
    graph.add_scratch(node.facts.inputs[0].stored_bytes, node.reads[0], at)


def _cpu_recurrent(graph: Graph, node: Node, at: int, target: Target) -> None:
    parts = [part for part in node.facts.work.parts if isinstance(part, RecurrentPass)]
    if not parts:
        return
    first, lstm = parts[0], parts[0].gates == 4
    item = ITEM_BYTES[node.facts.inputs[0].dtype]
    layer = item * first.tokens * first.hidden_size
    kept, held = _CPU_RECURRENT[first.gates]
    wider = [max(0, part.input_size / part.hidden_size - 1) if lstm else 0 for part in parts]
    held += _LSTM_WIDENING[1] * max(wider)
    directions = 2 if node.facts.call.args["bidirectional"] else 1
    state = graph.buffers[node.op.writes[-1]]
    if first.backward:
        held = held + 1 if lstm else 0
    elif state.freed < len(graph.nodes) and graph.nodes[state.freed].op.phase == "backward":
        state.size_bytes = layer * (sum(kept + _LSTM_WIDENING[0] * each for each in wider) - directions)
    else:
        if len(parts) > directions:  # the previous layer's output
            held += directions
        if not lstm:  # each step's output, until they are stacked
            held += 1
        held += 3 * (directions - 1)  # each direction's, until they are joined
    repacked = 0
    if lstm:
        repacked = 4 * first.hidden_size * max(part.input_size + part.hidden_size for part in parts) * item
    graph.add_scratch(held * layer + repacked, node.reads[0], at)


_Rule = Callable[[Graph, Node, int, Target], None]
_ON_GPU: dict[str, _Rule] = {
    "optimizer_step": _optimizer,
    "attention": _attention,
    "attention_backward": _gpu_attention_backward,
    "scan": _gpu_scan,
    "scan_backward": _gpu_scan,
}
_ON_CPU: dict[str, _Rule] = {
    "optimizer_step": _optimizer,
    "attention": _attention,
    "dropout": _cpu_dropout,
    "rms_norm": _cpu_rms_norm,
    "rms_norm_backward": _cpu_rms_norm,
    "convolution": _cpu_convolution,
    "convolution_backward": _cpu_convolution,
    "native_batch_norm_backward": _cpu_batch_norm_backward,
    "scan": _cpu_scan,
    "recurrent": _cpu_recurrent,
    "recurrent_backward": _cpu_recurrent,
}
