"""What a compiled step keeps for its backward pass, and what it works out again there.

torch.compile keeps the cheapest set of tensors from which fusable operators can remake all that the backward pass
reads. That is a minimum cut. `benchmarks/partitioner.py` holds these rules to torch's own partitioner.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import ceil, inf

import numpy as np

from runcast.runtimes.graph import Buffer, Graph, Node

_REMADE = ("elementwise", "copy", "fill", "softmax", "layer_norm", "batch_norm")
_REMADE_NAMES = ("dropout", "index", "gather")
_UNWRITTEN_COST = 2  # a tensor that only fused operators read must be written too, if it is to be kept
_COST_PER_OPERATOR = 1.1  # for each one between a tensor and the backward pass
_ALL_CAPACITY = 2**29  # scipy's flows are 32-bit integers
_SOURCE, _SINK = 0, 1


def recomputed_by_min_cut(graph: Graph, fuses: Callable[[Node], bool]) -> dict[int, set[int]]:
    """For each tensor that the backward pass works out again, the kept ones that it reads instead."""
    forward = _ForwardPass(graph, fuses)
    needed: set[int] = set()
    for node in graph.nodes:
        if node.op.phase == "backward" and (node.kernels or node.family != "allocate"):
            needed.update(forward.tensors.intersection(node.reads))
            if not fuses(node) or node.family == "pool":  # its kernel needs them in memory
                for index in node.reads:
                    forward.recipes.pop(index, None)
    distances = _distances(needed, forward.recipes)
    recipes = {index: forward.recipes[index] for index in distances.keys() & forward.recipes.keys()}
    if not recipes:
        return {}
    costs = {
        index: _cost(graph.buffers[index], index in forward.in_memory, distance)
        for index, distance in distances.items()
    }
    kept = _minimum_cut(costs, recipes, needed)
    sources: dict[int, set[int]] = {}
    for index, inputs in forward.recipes.items():  # in the order in which they are made
        if index in recipes and index not in kept:
            sources[index] = set().union(*(sources.get(each, {each}) for each in inputs))
    return {index: sources[index] for index in needed - kept if index in sources}


class _ForwardPass:
    def __init__(self, graph: Graph, fuses: Callable[[Node], bool]) -> None:
        self._nodes = {at: node for at, node in enumerate(graph.nodes) if node.op.phase == "forward"}
        self._fused = {at for at, node in self._nodes.items() if fuses(node)}
        self._readers: dict[int, list[int]] = defaultdict(list)
        writers: dict[int, list[int]] = defaultdict(list)
        for at, node in self._nodes.items():
            for index in node.reads if node.kernels else ():
                self._readers[index].append(at)
            for index in node.op.writes if node.kernels else ():
                writers[index].append(at)
        self.tensors = self._readers.keys() | writers.keys()
        self.in_memory = {
            index
            for index in self.tensors
            if index not in writers or not self._fused.issuperset((*writers[index], *self._readers[index]))
        }
        # By tensor, those that it can be remade from.
        self.recipes: dict[int, tuple[int, ...]] = {}
        for at in sorted(self._fused - self._late_readers()):
            node = self._nodes[at]
            if node.op.writes and (node.family in _REMADE or node.facts.call.name in _REMADE_NAMES):
                result, *statistics = node.op.writes
                is_overwritten = any(writers[index][-1] >= at for index in node.reads if index in writers)
                if writers[result] == [at] and graph.buffers[result].born >= 0 and not is_overwritten:
                    self.recipes[result] = (*node.reads, *statistics)

    def _late_readers(self) -> set[int]:
        """Those that read a tensor after another use of it has gone through a kernel, as a residual sum does."""
        next_kernel: dict[int, float] = {}  # by operator: the first that does not fuse, among it and what it leads to
        for at in reversed(self._nodes):
            later = (each for index in self._nodes[at].op.writes for each in self._readers[index] if each > at)
            next_kernel[at] = min(map(next_kernel.__getitem__, later), default=inf) if at in self._fused else at
        late: set[int] = set()
        for readers in self._readers.values():
            if len(readers) > 1:
                first = min(map(next_kernel.__getitem__, readers))
                late.update(at for at in readers if at > first)
        return late


def _distances(needed: set[int], recipes: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """Of each tensor that could be kept: how many operators lie between it and the backward pass."""
    distances, frontier = dict.fromkeys(needed, 0), list(needed)
    for index in frontier:
        for source in recipes.get(index, ()):
            if source not in distances:
                distances[source] = distances[index] + 1
                frontier.append(source)
    return distances


def _cost(buffer: Buffer, in_memory: bool, distance: int) -> float:
    if buffer.role in ("weight", "buffer"):
        return 0
    return buffer.size_bytes * buffer.share * _COST_PER_OPERATOR**distance * (1 if in_memory else _UNWRITTEN_COST)


def _minimum_cut(costs: Mapping[int, float], recipes: Mapping[int, Sequence[int]], needed: set[int]) -> set[int]:
    """Each tensor is an edge between two vertices, with its cost as the capacity. Ties go to less recomputing."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    entry = {index: 2 + 2 * number for number, index in enumerate(costs)}
    unit, unlimited = max(sum(costs.values()) / _ALL_CAPACITY, 1), 2 * _ALL_CAPACITY
    edges = {(entry[index], entry[index] + 1): ceil(cost / unit) for index, cost in costs.items()}
    edges |= {(_SOURCE, entry[index]): unlimited for index in costs.keys() - recipes.keys()}
    edges |= {(entry[source] + 1, entry[index]): unlimited for index, inputs in recipes.items() for source in inputs}
    edges |= {(entry[index] + 1, _SINK): unlimited for index in needed}
    vertices = 2 + 2 * len(costs)
    ends = np.array([*edges], np.int32).T
    capacity = csr_array((np.array([*edges.values()], np.int32), tuple(ends)), shape=(vertices, vertices))
    spare = (capacity - maximum_flow(capacity, _SOURCE, _SINK).flow) > 0
    after_cut = set(breadth_first_order(spare.T, _SINK, return_predecessors=False).tolist())
    return {index for index, vertex in entry.items() if vertex not in after_cut and vertex + 1 in after_cut}
