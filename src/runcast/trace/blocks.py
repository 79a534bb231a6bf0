"""The blocks that a model repeats, such as a transformer's layers, and which of them are equal.

A block is an outermost numbered module, such as "model.layers.7".
"""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache

from runcast.trace.trace import Trace

_BLOCK = re.compile(r"(?:.*?\.)??\d+(?=\.|$)")
_INNER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


@dataclass(frozen=True, slots=True)
class EqualBlocks:
    """Blocks of one list that hold the same weights and run the same calls, so that any one stands for them all."""

    paths: tuple[str, ...]  # in the order in which they first run; other blocks may lie between them

    @property
    def count(self) -> int:
        return len(self.paths)


@lru_cache(maxsize=65536)
def block_of(path: str) -> str:
    """The block that holds a module or a parameter. It is empty for a path outside every block."""
    match = _BLOCK.match(path)
    return match[0] if match else ""


def is_within(path: str, module: str) -> bool:
    """Whether the path is that of the module, or of something inside it."""
    return path == module or path.startswith(f"{module}.")


def across_blocks(path: str) -> str:
    """One name for a part in all the blocks that have it: "layers.7.mlp" gives "layers.*.mlp"."""
    return _INNER_NUMBER.sub("*", path)


@lru_cache(maxsize=4)
def blocks_of(trace: Trace) -> tuple[str, ...]:
    """The blocks that run, in the order in which they first do."""
    modules = dict.fromkeys(op.module for segment in trace.segments for op in segment.ops)
    return tuple(block for block in dict.fromkeys(map(block_of, modules)) if block)


@lru_cache(maxsize=4)
def equal_blocks(trace: Trace) -> tuple[EqualBlocks, ...]:
    """Each block that runs is in exactly one group. Groups are in the order of their first blocks."""
    contents = _contents(trace)
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for block in blocks_of(trace):
        parent = block.rpartition(".")[0]
        groups[parent, tuple(contents[block])].append(block)
    return tuple(EqualBlocks(tuple(paths)) for paths in groups.values())


def _contents(trace: Trace) -> dict[str, list[Hashable]]:
    """All that each block holds and runs, under paths that leave the block's own out."""
    contents: dict[str, list[Hashable]] = defaultdict(list)

    def add(path: str, *facts: Hashable) -> None:
        if block := block_of(path):
            contents[block].append((path.removeprefix(block), *facts))

    for path, class_name in trace.modules.items():
        add(path, class_name, trace.windows.get(path))
    for parameter in trace.parameters:
        add(parameter.name, parameter.shape, parameter.dtype, parameter.trainable, parameter.quantized)
    for number, segment in enumerate(trace.segments):
        for op in segment.ops:
            add(op.module, number, op.phase, op.call, op.first_call, op.recomputed, op.compiled)
    return contents
