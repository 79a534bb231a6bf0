"""The launches of one step, in order, as arrays."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from runcast.runtimes.graph import Background, Graph, Node
from runcast.runtimes.kernels import Kernel

Indices = NDArray[np.integer]

PARTS = ("forward", "backward", "optimizer")
_PART_OF = {"backward": 1, "optimizer": 2}

# These hand a value or a data-dependent size to the host, which has to wait for it.
_WAITS = ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount")
# Python's loops over the parameters cost about this many view operators for each.
_OPTIMIZER_VIEWS = 8


@dataclass(frozen=True, slots=True, eq=False)
class Overlap:
    """Collectives that run behind the launches. Each starts after launch `after`, and launch `until` waits for all."""

    kernel: Indices
    after: Indices
    until: int


@dataclass(frozen=True, slots=True, eq=False)
class Schedule:
    """The arrays have one entry per launch."""

    phase: str  # forward, train, prefill or decode
    repeats: float
    segment: int  # in the trace
    kernel: Indices  # into the lowering's kernels
    op: Indices  # into the segment's ops
    module: Indices  # into the trace's modules
    part: Indices  # into PARTS
    # Rows of counts: the kernel's own dispatch, operators before it that launch nothing, autograd's record of it,
    # a sum of two gradients, and a launch from compiled code.
    host_work: Indices
    waits: Indices  # the launches that the host waits for, in order; the last launch is always one
    overlaps: tuple[Overlap, ...]
    idle: tuple[str, ...]  # the host's costs that it pays once, while the device idles
    ranks: tuple[int, ...]  # the stages of a pipeline that run it
    updates: bool  # false for the passes that are accumulated before the last


class KernelIndex:
    """Numbers the distinct kernels, and the modules."""

    def __init__(self, modules: Iterable[str]) -> None:
        self.modules = {path: number for number, path in enumerate(modules)}
        self.kernels: dict[Kernel, int] = {}
        self._seen: dict[int, tuple[tuple[Kernel, ...], list[int]]] = {}

    def numbers(self, kernels: tuple[Kernel, ...]) -> list[int]:
        # Layers share their tuples, and identity is far quicker to look up than a kernel's hash.
        if id(kernels) not in self._seen:
            self._seen[id(kernels)] = (kernels, [self.kernels.setdefault(each, len(self.kernels)) for each in kernels])
        return self._seen[id(kernels)][1]


def schedules_of(
    graph: Graph, index: KernelIndex, phase: str, repeats: float, segment: int, *, staged: bool
) -> list[Schedule]:
    """The pass that ends in the optimizer's step, then the one that stands for those accumulated before it."""
    repeats *= len(graph.ranks)
    schedules = [_schedule(graph, graph.nodes, graph.background, index, (phase, repeats, segment))]
    if graph.passes > 1 or (staged and phase == "train"):
        *nodes, last = graph.nodes[: graph.backward_end() + 1]
        nodes.append(replace(last, kernels=last.kernels + graph.between_passes))
        background = [each for each in graph.background if each.every_pass]
        schedules.append(_schedule(graph, nodes, background, index, (phase, repeats * (graph.passes - 1), segment)))
    return schedules


def _schedule(
    graph: Graph,
    nodes: Iterable[Node],
    background: Iterable[Background],
    index: KernelIndex,
    head: tuple[str, float, int],
) -> Schedule:
    replayed, modules = graph.served and head[0] == "decode", index.modules
    rows: list[tuple[int, ...]] = []
    waits: list[int] = []
    launched: list[int] = []  # for each node, the last launch up to it
    views = 0
    for node in nodes:
        op = node.op
        views += op.views + op.module_calls
        if node.family == "optimizer":
            views += _OPTIMIZER_VIEWS * len(node.reads)
        elif node.family == "concat":  # each part is unpacked and checked
            views += len(node.reads) // 2
        # The engine adds up gradients between its nodes, and with no Python in the way.
        sums = op.phase == "backward" and op.call.name == "add"
        autograd = head[0] == "train" and node.family != "optimizer" and not sums
        if not node.kernels:
            views += 1
        for kernels in (node.before, node.kernels, node.collectives):
            for number in index.numbers(kernels) if kernels else ():
                work = (0, 0, 0, 0, not replayed) if node.compiled else (not sums, views, autograd, sums, 0)
                rows.append((number, node.position, modules[node.module], _PART_OF.get(op.phase, 0), *work))
                views, autograd = 0, False
        if rows and not node.compiled and (node.family == "sync" or op.call.name in _WAITS):
            waits.append(len(rows) - 1)
        launched.append(max(0, len(rows) - 1))
    columns = np.array(rows, dtype=np.int32).reshape(-1, 9).T.copy()
    overlaps = tuple(
        Overlap(
            np.array(index.numbers(tuple(collective for _, collective in each.collectives))),
            np.array([launched[at] for at, _ in each.collectives]),
            launched[min(each.until, len(launched) - 1)],
        )
        for each in background
        if each.collectives and rows
    )
    ends = np.unique(np.array([*waits, len(rows) - 1] if rows else [], dtype=np.int64))
    idle = "step" if head[0] not in ("prefill", "decode") else "serving_step" if graph.served else "generate_step"
    updates = nodes is graph.nodes
    once: tuple[str, ...] = (idle,) if graph.ranks[0] == 0 else ()
    if head[0] == "train":
        once += ("training_pass",)
        # A recorded step has a segment for each accumulated pass, and only the last ends in the optimizer.
        if updates and graph.backward_end() < len(graph.nodes) - 1:
            once += ("training_step",)
    return Schedule(
        *head, columns[0], columns[1], columns[2], columns[3], columns[4:], ends, overlaps, once, graph.ranks, updates
    )
