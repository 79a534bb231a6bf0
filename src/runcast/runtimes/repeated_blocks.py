"""A model's repeated blocks, such as a transformer's layers: the outermost modules that are numbered."""

import re
from dataclasses import dataclass
from functools import lru_cache

from runcast.runtimes.graph import Graph

_BLOCK = re.compile(r"(?:.*?\.)??\d+(?=\.|$)")


@dataclass(slots=True)
class BlockSpan:
    """The positions of a block's nodes, first and last, in each direction."""

    forward: tuple[int, int]
    backward: tuple[int, int] | None = None


@lru_cache(maxsize=65536)
def block_of(path: str) -> str:
    """For a module or a parameter. Empty outside every block."""
    return match[0] if (match := _BLOCK.match(path)) else ""


def spans_of(graph: Graph) -> dict[str, BlockSpan]:
    """In the order in which the blocks first run."""
    spans: dict[str, BlockSpan] = {}
    for at, node in enumerate(graph.nodes):
        if not (block := block_of(node.op.module)) or node.op.phase == "optimizer":
            continue
        if node.op.phase != "backward":
            span = spans.setdefault(block, BlockSpan((at, at)))
            span.forward = (span.forward[0], at)
        elif block in spans:
            spans[block].backward = ((spans[block].backward or (at,))[0], at)
    return spans


def handed_on_bytes(graph: Graph, span: BlockSpan) -> float:
    """What a device holds of the tensor that the block passes to the next one."""
    for node in reversed(graph.nodes[span.forward[0] : span.forward[1] + 1]):
        for index, size in zip(node.op.writes, node.facts.output_bytes, strict=True):
            if graph.buffers[index].role == "activation":
                return size * graph.buffers[index].share
    return 0
