"""Pipeline parallelism: each stage holds a run of the repeated blocks, and passes its result to the next.

The first stage also has what comes before the blocks, and the last what comes after. Stages that run the same
operators are lowered once. Training follows the 1F1B schedule, in which stage s keeps up to pp - s micro-batches.
"""

from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from runcast.base.errors import RuncastError
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Buffer, Graph, scaled_traffic
from runcast.runtimes.layout import Layout, must_divide, nearest
from runcast.runtimes.repeated_blocks import BlockSpan, block_of, handed_on_bytes, spans_of

_ABSENT = Buffer(0, "activation", 0, 0)


def split_layers(graph: Graph, context: Context) -> list[Graph]:
    if (layout := context.layout).pp == 1:
        return [graph]
    if not (spans := spans_of(graph)):
        raise RuncastError(f"pp divides a model's repeated blocks, and {context.trace.name} has none.")
    stage_of = dict(zip(spans, _stages(graph, list(spans.values()), context), strict=True))
    owner = _owners(graph, spans, stage_of, layout.pp)
    kinds: dict[object, list[int]] = {}
    for stage in range(layout.pp):
        lengths = tuple(span.forward[1] - span.forward[0] for name, span in spans.items() if stage_of[name] == stage)
        kinds.setdefault((stage == 0, stage == layout.pp - 1, lengths), []).append(stage)
    sent = handed_on_bytes(graph, list(spans.values())[len(spans) // 2])
    graphs = []
    for stages in kinds.values():
        part = _part(graph, np.flatnonzero((owner == stages[0]) | (owner < 0)).tolist())
        part.ranks = tuple(stages)
        _connect(part, sent, context)
        graphs.append(part)
    return graphs


def _stages(graph: Graph, spans: list[BlockSpan], context: Context) -> list[int]:
    """The stage of each block."""
    layout, count = context.layout, len(spans)
    if not context.training.uneven_stages:
        must_divide("pp", layout.pp, count, "layers")
        must_divide("virtual_stages", layout.virtual_stages, count // layout.pp, "layers of a stage")
        if layout.virtual_stages > 1 and layout.accumulate % layout.pp:
            valid = range(layout.pp, layout.accumulate + 3 * layout.pp, layout.pp)
            message = (
                f"an interleaved pipeline needs accumulate to be a multiple of pp={layout.pp}, not {layout.accumulate}."
            )
            raise RuncastError(f"{message} {nearest(layout.accumulate, valid)}")
    elif layout.pp > count + 1:
        raise RuncastError(f"pp={layout.pp} is more than the {count} layers. {nearest(layout.pp, range(1, count + 1))}")
    elif count % layout.pp or context.training.balances_head:
        macs = [node.facts.work.macs * (node.op.phase != "backward") for node in graph.nodes]
        done = list(accumulate(sum(macs[span.forward[0] : span.forward[1] + 1]) for span in spans))
        total = max(sum(macs) if context.training.balances_head else done[-1], 1)
        return [min(layout.pp - 1, before * layout.pp // total) for before in (0, *done[:-1])]
    return [number * layout.pp // count for number in range(count)]


def _owners(graph: Graph, spans: dict[str, BlockSpan], stage_of: dict[str, int], stages: int) -> NDArray[np.int64]:
    """The stage of each node, or -1 for the optimizer's, which all of them run."""
    head = max(span.forward[1] for span in spans.values()) + 1
    tail = max((span.backward[1] + 1 for span in spans.values() if span.backward), default=-1)
    owners, stage = [], 0
    for at, node in enumerate(graph.nodes):
        stage = stage_of.get(block_of(node.op.module), stages - 1 if at == head else 0 if at == tail else stage)
        owners.append(-1 if node.op.phase == "optimizer" else stage)
    return np.array(owners)


def _part(graph: Graph, positions: list[int]) -> Graph:
    """The graph of those nodes alone. Buffers keep their numbers."""
    nodes = [graph.nodes[at].copy() for at in positions]
    end, own = len(graph.nodes), set(positions)
    used = {index for node in nodes if node.op.phase != "optimizer" for index in node.reads + node.op.writes}
    weights = {index: source for index, source in graph.weights.items() if index in used}
    names = {graph.buffers[source].name for source in weights.values()} - {""}
    blocks = {block_of(node.op.module) for node in nodes} - {""}
    after = np.searchsorted(positions, np.arange(end + 1)).tolist()  # the first of the part's positions from each on
    buffers = [
        replace(
            each,
            born=min(after[each.born], len(nodes) - 1) if each.born >= 0 else -1,
            freed=len(nodes) if each.freed >= end else max(after[each.freed + 1] - 1, 0),
        )
        if (each.name in names or block_of(each.name) in blocks if each.name else index in used or each.born in own)
        else _ABSENT
        for index, each in enumerate(graph.buffers)
    ]
    last = graph.backward_end()
    trained = (sum(each.held_bytes for each in of if each.role == "gradient") for of in (buffers, graph.buffers))
    share = next(trained) / (next(trained) or 1)
    for buffer in buffers:
        buffer.born = min(buffer.born, buffer.freed)
        if buffer.role == "activation" and buffer.born >= after[last + 1]:
            buffer.size_bytes *= share
    for node in nodes[after[last + 1] :]:
        node.kernels = scaled_traffic(node.kernels, share)
    background = [
        Background(kept, max(after[min(each.until + 1, end)] - 1, 0), each.every_pass)
        for each in graph.background
        if (kept := [(after[at], collective) for at, collective in each.collectives if at in own])
    ]
    return replace(graph, nodes=nodes, buffers=buffers, weights=weights, background=background, notes=list(graph.notes))


def _connect(part: Graph, sent_bytes: float, context: Context) -> None:
    """Sending and receiving run together. The ranks of tp each send their own slice."""
    layout = context.layout
    sliced = 1 if context.training.sequence_parallel or not context.training.merges_projections else layout.tp
    sends = (
        replace(layout.collective("send", sent_bytes / sliced, "pp"), serving=part.served),
    ) * layout.virtual_stages
    turn = part.forward_end()
    if context.trace.options.mode != "train":
        part.nodes[turn].collectives += sends * (part.ranks[0] < layout.pp - 1)
        return
    if sliced > 1:
        sends += (layout.collective("all_gather", sent_bytes, "tp"),) * layout.virtual_stages
    part.nodes[turn].collectives += sends
    part.nodes[part.backward_end()].collectives += sends
    waiting = in_flight(layout, part.ranks[0]) - 1
    kept: dict[tuple[int, int], float] = {}
    for each in part.buffers:
        if each.role == "activation" and 0 <= each.born <= turn < each.freed:
            powers = (each.batch_power, each.token_power)
            kept[powers] = kept.get(powers, 0) + each.held_bytes
    part.buffers += [Buffer(size * waiting, "activation", -1, part.backward_end(), *key) for key, size in kept.items()]
    part.lighter_bytes = tuple(sum(kept.values()) * (waiting + 1 - in_flight(layout, rank)) for rank in part.ranks)


def in_flight(layout: Layout, rank: int) -> float:
    """The micro-batches whose activations a stage holds at once."""
    pp, chunks = layout.pp, layout.virtual_stages
    most = pp - rank if chunks == 1 else (2 * (pp - rank - 1) + (chunks - 1) * pp + 1) / chunks
    return min(most, layout.accumulate)
