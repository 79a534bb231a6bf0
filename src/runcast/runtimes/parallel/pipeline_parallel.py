"""Pipeline parallelism: each stage holds a run of the repeated blocks, and passes its result to the next.

The first stage also has what comes before the blocks, and the last what comes after. Stages that run the same
operators are lowered once. Training follows the 1F1B schedule, in which stage s keeps up to pp - s micro-batches.
"""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from math import ceil

import numpy as np
from numpy.typing import NDArray

from runcast.base.errors import RuncastError
from runcast.runtimes.block_spans import BlockSpan, handed_on_bytes, spans_of
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Buffer, Graph, Node, scaled_traffic
from runcast.runtimes.kernels import Collective
from runcast.runtimes.layout import Layout, must_divide, nearest
from runcast.runtimes.training_facts import TrainingFacts
from runcast.trace.blocks import block_of

_ABSENT = Buffer(0, "activation", 0, 0)  # stands in for another stage's buffer
_EVERY_STAGE = -1


def split_layers(graph: Graph, context: Context) -> list[Graph]:
    """A graph for each kind of stage."""
    pp = context.layout.pp
    if pp == 1:
        return [graph]
    spans = spans_of(graph)
    if not spans:
        raise RuncastError(f"pp divides a model's repeated blocks, and {context.trace.name} has none.")
    stage_of_block = dict(zip(spans, _stages_of_blocks(graph, list(spans.values()), context), strict=True))
    stage_of_node = _stages_of_nodes(graph, spans, stage_of_block, pp)
    sent_bytes = bytes_between_stages(graph, spans)
    graphs = []
    for ranks in _equal_stages(spans, stage_of_block, pp):
        positions = np.flatnonzero((stage_of_node == ranks[0]) | (stage_of_node == _EVERY_STAGE))
        stage = _stage_graph(graph, positions.tolist())
        stage.ranks = tuple(ranks)
        _add_sends(stage, sent_bytes, context)
        if context.trace.options.mode == "train":
            _hold_micro_batches_in_flight(stage, context.layout)
        graphs.append(stage)
    return graphs


def in_flight(layout: Layout, rank: int) -> float:
    """The micro-batches whose activations a stage holds at once."""
    pp, virtual_stages = layout.pp, layout.virtual_stages
    if virtual_stages == 1:
        return min(pp - rank, layout.accumulate)
    warm_up = 2 * (pp - rank - 1) + (virtual_stages - 1) * pp  # forward passes of one virtual stage each
    return min((warm_up + 1) / virtual_stages, layout.accumulate)


def bytes_between_stages(graph: Graph, spans: dict[str, BlockSpan]) -> float:
    """What a device passes on for one micro-batch. The middle block stands for all."""
    return handed_on_bytes(graph, list(spans.values())[len(spans) // 2])


def hides_sends(layout: Layout, framework: TrainingFacts) -> bool:
    """Whether a stage works on another of its virtual stages while it sends."""
    return framework.overlaps_sends and layout.virtual_stages > 1


def training_sends(layout: Layout, framework: TrainingFacts, sent_bytes: float) -> tuple[Collective, ...]:
    """What a stage sends after a forward pass, and again after a backward one. It receives while it sends."""
    slices = _slices(layout, framework)
    sends = (layout.collective("send", sent_bytes / slices, "pp"),) * layout.virtual_stages
    if slices == 1:
        return sends
    return sends + (layout.collective("all_gather", sent_bytes, "tp"),) * layout.virtual_stages


def chunk_layers(chunks: int, layers: int, has_draft_block: bool) -> list[int]:
    """The layers of each virtual stage, in the model's order. Virtual stage i runs on rank i % pp.

    Where they do not divide, the ends get fewer, as in Megatron's layouts: the loss, the embedding and a block for
    multi-token prediction each take the place of a layer.
    """
    sizes = [ceil(layers / chunks)] * chunks
    lighter = [chunks - 1, 0, *([chunks - 1] if has_draft_block and sizes[0] > 1 else []), *range(chunks - 2, 0, -1)]
    for chunk in lighter[: sum(sizes) - layers]:
        sizes[chunk] -= 1
    return sizes


@lru_cache(maxsize=256)
def rank_layers(pp: int, virtual_stages: int, layers: int, has_draft_block: bool) -> tuple[int, ...]:
    sizes = chunk_layers(pp * virtual_stages, layers, has_draft_block)
    return tuple(sum(sizes[rank::pp]) for rank in range(pp))


def _stages_of_blocks(graph: Graph, spans: list[BlockSpan], context: Context) -> list[int]:
    """A rank's virtual stages are taken to follow one another, which leaves its work and its memory the same."""
    layout, layers = context.layout, len(spans)
    _check_stages(layout, layers, context.training)
    if context.training.balances_head:
        return _balanced_stages(graph, spans, layout.pp)
    sizes = rank_layers(layout.pp, layout.virtual_stages, layers, context.training.trains_draft_block(context.trace))
    return [rank for rank, size in enumerate(sizes) for _ in range(size)]


def _check_stages(layout: Layout, layers: int, framework: TrainingFacts) -> None:
    pp, virtual_stages = layout.pp, layout.virtual_stages
    if not framework.uneven_stages:
        must_divide("pp", pp, layers, "layers")
        must_divide("virtual_stages", virtual_stages, layers // pp, "layers of a stage")
    most = layers + 2  # the embedding and the loss may each be alone
    if pp > most:
        raise RuncastError(f"pp={pp} is too many for {layers} layers. {nearest(pp, range(1, most + 1))}")
    if pp * virtual_stages > most:
        raise RuncastError(
            f"virtual_stages={virtual_stages} on each of {pp} stages is too many for {layers} layers. "
            f"{nearest(virtual_stages, range(1, most // pp + 1))}"
        )
    if virtual_stages > 1 and layout.accumulate < pp:
        raise RuncastError(
            f"an interleaved pipeline needs a micro-batch for each stage. Set accumulate to {pp} or more, "
            f"not {layout.accumulate}."
        )


def _balanced_stages(graph: Graph, spans: list[BlockSpan], pp: int) -> list[int]:
    """The stage of each block, such that all stages run about the same MACs in the forward pass."""
    macs = [0 if node.op.phase == "backward" else node.facts.work.macs for node in graph.nodes]
    block_macs = [sum(macs[span.forward.first : span.forward.last + 1]) for span in spans]
    total = max(sum(macs), 1)
    return [min(pp - 1, before * pp // total) for before in accumulate(block_macs[:-1], initial=0)]


def _stages_of_nodes(
    graph: Graph, spans: dict[str, BlockSpan], stage_of_block: dict[str, int], pp: int
) -> NDArray[np.int64]:
    """A node outside the blocks stays on the stage of the node before it, until the head or the embedding begins."""
    head = max(span.forward.last for span in spans.values()) + 1
    embedding_backward = max((span.backward.last + 1 for span in spans.values() if span.backward), default=-1)
    stages, stage = [], 0
    for position, node in enumerate(graph.nodes):
        block = block_of(node.op.module)
        if block in stage_of_block:
            stage = stage_of_block[block]
        elif position == head:
            stage = pp - 1
        elif position == embedding_backward:
            stage = 0
        stages.append(_EVERY_STAGE if node.op.phase == "optimizer" else stage)
    return np.array(stages)


def _equal_stages(spans: dict[str, BlockSpan], stage_of_block: dict[str, int], pp: int) -> list[list[int]]:
    """The ranks, in groups whose blocks run as many operators. The first and the last are each alone."""
    lengths: list[list[int]] = [[] for _ in range(pp)]
    for block, span in spans.items():
        lengths[stage_of_block[block]].append(span.forward.last - span.forward.first)
    groups: dict[object, list[int]] = defaultdict(list)
    for rank in range(pp):
        groups[rank == 0, rank == pp - 1, tuple(lengths[rank])].append(rank)
    return list(groups.values())


def _stage_graph(graph: Graph, positions: list[int]) -> Graph:
    """The graph of the nodes at those positions alone. Buffers keep their numbers."""
    nodes = [graph.nodes[position].copy() for position in positions]
    used = {index for node in nodes if node.op.phase != "optimizer" for index in node.reads + node.op.writes}
    weights = {index: source for index, source in graph.weights.items() if index in used}
    # For each position of the whole graph, that of the stage's first node from there on.
    next_own: list[int] = np.searchsorted(positions, np.arange(len(graph.nodes) + 1)).tolist()

    own_positions = set(positions)
    parameters = {graph.buffers[source].name for source in weights.values()}
    blocks = {block_of(node.op.module) for node in nodes} - {""}
    buffers = []
    for index, buffer in enumerate(graph.buffers):
        if buffer.name:
            is_own = buffer.name in parameters or block_of(buffer.name) in blocks
        else:
            is_own = index in used or buffer.born in own_positions
        buffers.append(_moved(buffer, next_own) if is_own else _ABSENT)

    updated_share = _gradient_bytes(buffers) / (_gradient_bytes(graph.buffers) or 1)
    _scale_update(nodes, buffers, next_own[graph.backward_end() + 1], updated_share)
    background = []
    for stream in graph.background:
        if own := [(next_own[position], each) for position, each in stream.collectives if position in own_positions]:
            background.append(Background(own, _last_own(stream.until, next_own), stream.every_micro_batch))
    return replace(graph, nodes=nodes, buffers=buffers, weights=weights, background=background, notes=list(graph.notes))


def _last_own(position: int, next_own: list[int]) -> int:
    """The stage's last node up to a position of the whole graph."""
    return max(next_own[min(position + 1, len(next_own) - 1)] - 1, 0)


def _moved(buffer: Buffer, next_own: list[int]) -> Buffer:
    """A copy whose lifetime is in the stage's positions."""
    whole_nodes, own_nodes = len(next_own) - 1, next_own[-1]
    moved = buffer.copy()
    moved.freed = own_nodes if buffer.freed >= whole_nodes else _last_own(buffer.freed, next_own)
    moved.born = -1 if buffer.born < 0 else min(next_own[buffer.born], own_nodes - 1, moved.freed)
    return moved


def _gradient_bytes(buffers: list[Buffer]) -> float:
    return sum(each.held_bytes for each in buffers if each.role == "gradient")


def _scale_update(nodes: list[Node], buffers: list[Buffer], start: int, share: float) -> None:
    """The optimizer's nodes, from `start` on, were traced for all the parameters."""
    for buffer in buffers:
        if buffer.role == "activation" and buffer.born >= start:
            buffer.size_bytes *= share
    for node in nodes[start:]:
        node.kernels = scaled_traffic(node.kernels, share)


def _add_sends(stage: Graph, sent_bytes: float, context: Context) -> None:
    layout = context.layout
    if context.trace.options.mode == "train":
        exchanges = training_sends(layout, context.training, sent_bytes)
        forward_end = stage.forward_end()
        for start, end in ((0, forward_end), (forward_end, stage.backward_end())):
            if hides_sends(layout, context.training):
                stage.background.append(Background([(start, each) for each in exchanges], end))
            else:
                stage.nodes[end].collectives += exchanges
    elif stage.ranks[0] < layout.pp - 1:
        send = layout.collective("send", sent_bytes / _slices(layout, context.training), "pp")
        stage.nodes[stage.forward_end()].collectives += (replace(send, serving=stage.served),)


def _slices(layout: Layout, framework: TrainingFacts) -> int:
    """Without sequence parallelism, Megatron's ranks of tp each send a slice, and then gather the whole."""
    return layout.tp if framework.merges_projections and not framework.sequence_parallel else 1


def _hold_micro_batches_in_flight(stage: Graph, layout: Layout) -> None:
    """Adds what the other micro-batches have saved for their backward passes, on the first of the stage's ranks."""
    forward_end, backward_end = stage.forward_end(), stage.backward_end()
    saved_bytes: dict[tuple[int, int], float] = defaultdict(float)  # by how they grow with the batch and the tokens
    most = in_flight(layout, stage.ranks[0])
    for buffer in list(stage.buffers):
        if buffer.role != "activation" or not 0 <= buffer.born <= forward_end < buffer.freed:
            continue
        if buffer.on_host:
            stage.buffers.append(
                replace(buffer, size_bytes=buffer.size_bytes * (most - 1), born=-1, freed=backward_end)
            )
        else:
            saved_bytes[buffer.batch_power, buffer.token_power] += buffer.held_bytes
    for (batch_power, token_power), size_bytes in saved_bytes.items():
        stage.buffers.append(Buffer(size_bytes * (most - 1), "activation", -1, backward_end, batch_power, token_power))
    stage.lighter_bytes = tuple(sum(saved_bytes.values()) * (most - in_flight(layout, rank)) for rank in stage.ranks)
