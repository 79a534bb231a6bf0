"""Where each of a model's repeated blocks runs in a graph."""

from dataclasses import dataclass
from typing import NamedTuple

from runcast.runtimes.graph import Graph
from runcast.trace.blocks import block_of


class Positions(NamedTuple):
    """A run of a graph's nodes, with both ends included."""

    first: int
    last: int


@dataclass(slots=True)
class BlockSpan:
    forward: Positions
    backward: Positions | None = None


def spans_of(graph: Graph) -> dict[str, BlockSpan]:
    """The span of each block, by its path, in the order in which the blocks first run."""
    forward: dict[str, list[int]] = {}
    backward: dict[str, list[int]] = {}
    for position, node in enumerate(graph.nodes):
        block = block_of(node.op.module)
        if block and node.op.phase != "optimizer":
            direction = backward if node.op.phase == "backward" else forward
            direction.setdefault(block, []).append(position)
    spans = {block: BlockSpan(Positions(own[0], own[-1])) for block, own in forward.items()}
    for block in spans.keys() & backward.keys():
        spans[block].backward = Positions(backward[block][0], backward[block][-1])
    return spans


def handed_on_bytes(graph: Graph, span: BlockSpan) -> float:
    """What a device holds of the tensor that the block passes to the next one."""
    for node in reversed(graph.nodes[span.forward.first : span.forward.last + 1]):
        for index, size_bytes in zip(node.op.writes, node.facts.output_bytes, strict=True):
            if graph.buffers[index].role == "activation":
                return size_bytes * graph.buffers[index].share
    return 0
