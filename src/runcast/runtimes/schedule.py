"""The launches of one step, in order, as arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.runtimes.graph import Background, Graph, Node
from runcast.runtimes.kernels import Kernel

Indices = NDArray[np.integer]

PARTS = ("forward", "backward", "optimizer")
_PART_OF = {"backward": PARTS.index("backward"), "optimizer": PARTS.index("optimizer")}

# These hand a value or a data-dependent size to the host, which has to wait for it.
_SYNCHRONISING = ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount")
# Python's loops over the parameters cost about this many view operators for each.
_OPTIMIZER_VIEWS = 8


class HostWork(NamedTuple):
    """What the host does for one launch. All but the first count the costs of the same names in `HostCosts`."""

    dispatch: int = 0  # 1 if it goes through torch's dispatcher, at the kernel's own cost
    view: int = 0  # operators before it that launch nothing
    autograd: int = 0
    gradient_sum: int = 0
    compiled_launch: int = 0
    python_function: int = 0


_NO_HOST_WORK = HostWork()
_DISPATCH = HostWork(dispatch=1)
_GRADIENT_SUM = HostWork(gradient_sum=1)
_COMPILED_LAUNCH = HostWork(compiled_launch=1)
_OWN_LAYER = HostWork(dispatch=1, autograd=1, python_function=1)


@dataclass(frozen=True, slots=True, eq=False)
class Overlap:
    """Collectives that run behind the launches. Each starts after launch `after`, and launch `until` waits for all."""

    kernel: Indices
    after: Indices
    until: int


@dataclass(frozen=True, slots=True, eq=False)
class EngineStep:
    """What a serving engine's host needs to know of one of its steps."""

    runs: NDArray[np.float64]  # how often each launch runs
    tokens: float
    requests: float
    context: float  # the mean of its decoding requests
    has_prompts: bool


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Schedule:
    """The arrays have one entry per launch."""

    phase: str  # forward, train, prefill or decode
    repeats: float
    segment: int  # in the trace
    kernel: Indices  # into the lowering's kernels
    op: Indices  # into the segment's ops
    module: Indices  # into the trace's modules
    part: Indices  # into PARTS
    host_work: Indices  # a row for each field of `HostWork`
    waits: Indices  # the launches that the host waits for, in order; the last launch is always one
    overlaps: tuple[Overlap, ...] = ()
    idle: tuple[str, ...] = ()  # the host's costs that it pays once, while the device idles
    ranks: tuple[int, ...] = (0,)  # the stages of a pipeline that run it
    updates: bool = True  # false for the micro-batches that are accumulated before the last
    engine_step: EngineStep | None = None


class KernelIndex:
    """Numbers the distinct kernels, and the modules. A kernel that runs on both devices has two numbers."""

    def __init__(self, modules: Iterable[str]) -> None:
        self.modules = {path: number for number, path in enumerate(modules)}
        self.kernels: list[Kernel] = []
        self.on_host: dict[Kernel, int] = {}
        self._on_device: dict[Kernel, int] = {}
        self._seen: dict[int, tuple[tuple[Kernel, ...], list[int]]] = {}

    def number(self, kernel: Kernel, *, on_host: bool = False) -> int:
        known = self.on_host if on_host else self._on_device
        number = known.setdefault(kernel, len(self.kernels))
        if number == len(self.kernels):
            self.kernels.append(kernel)
        return number

    def numbers(self, kernels: tuple[Kernel, ...]) -> list[int]:
        # Layers share their tuples, and identity is far quicker to look up than a kernel's hash.
        if id(kernels) not in self._seen:
            self._seen[id(kernels)] = (kernels, [self.number(each) for each in kernels])
        return self._seen[id(kernels)][1]


def schedules_of(
    graph: Graph, index: KernelIndex, phase: str, repeats: float, segment: int, *, staged: bool
) -> list[Schedule]:
    """The micro-batch that ends in the optimizer's step, then one that stands for those accumulated before it."""
    repeats *= len(graph.ranks)
    last = _schedule(graph, graph.nodes, graph.background, index, phase, updates=True)
    schedules = [replace(last, repeats=repeats, segment=segment)]
    if graph.num_micro_batches > 1 or (staged and phase == "train"):
        *nodes, end = graph.nodes[: graph.backward_end() + 1]
        nodes.append(replace(end, kernels=end.kernels + graph.between_micro_batches))
        background = [each for each in graph.background if each.every_micro_batch]
        earlier = _schedule(graph, nodes, background, index, phase, updates=False)
        schedules.append(replace(earlier, repeats=repeats * (graph.num_micro_batches - 1), segment=segment))
    return schedules


class _Launches:
    """The columns of a schedule, filled in node by node."""

    def __init__(
        self, index: KernelIndex, *, records_gradients: bool, replayed_from_graph: bool, own_layers: bool
    ) -> None:
        self.kernel: list[int] = []
        self.op: list[int] = []
        self.module: list[int] = []
        self.part: list[int] = []
        self.host_work: list[HostWork] = []
        self.waits: list[int] = []
        self.last_of_node: list[int] = []  # for each node, the last launch up to it
        self._index, self._records_gradients = index, records_gradients
        self._compiled_launch = _NO_HOST_WORK if replayed_from_graph else _COMPILED_LAUNCH
        self._own_layers = own_layers
        self._views = self._python_calls = 0  # since the last launch

    def add(self, node: Node) -> None:
        self._views += _views_of(node)
        self._python_calls += node.python_calls
        if node.kernels or node.before or node.collectives:
            self._launch(node)
        synchronises = node.family == "sync" or node.op.call.name in _SYNCHRONISING
        if ((synchronises and not node.compiled) or node.synchronises) and self.kernel and not node.replayed:
            self.waits.append(len(self.kernel) - 1)
        self.last_of_node.append(max(0, len(self.kernel) - 1))

    def _launch(self, node: Node) -> None:
        index, op = self._index, node.op
        if node.on_host:
            numbers = [index.number(kernel, on_host=True) for kernel in node.kernels]
        else:
            numbers = index.numbers(node.kernels)
        if node.before or node.collectives:
            numbers = index.numbers(node.before) + numbers + index.numbers(node.collectives)
        if node.replayed:
            first = further = _NO_HOST_WORK
        elif node.compiled:
            first = further = self._compiled_launch
        elif self._own_layers and node.family != "optimizer":
            first = further = _OWN_LAYER
        elif op.phase == "backward" and op.call.name == "add":
            # Autograd's engine adds up gradients itself, with no Python in the way.
            first, further = HostWork(view=self._views, gradient_sum=1), _GRADIENT_SUM
        else:
            is_recorded = self._records_gradients and node.family != "optimizer"
            first, further = HostWork(dispatch=1, view=self._views, autograd=int(is_recorded)), _DISPATCH
        if (self._python_calls or node.inner_launches) and not node.replayed:
            first = first._replace(
                python_function=first.python_function + self._python_calls,
                compiled_launch=first.compiled_launch + node.inner_launches,
            )
        self._views = self._python_calls = 0
        count = len(numbers)
        self.kernel += numbers
        self.op += [node.position] * count
        self.module += [index.modules[node.module]] * count
        self.part += [_PART_OF.get(op.phase, 0)] * count
        self.host_work += [first] + [further] * (count - 1)


def _views_of(node: Node) -> int:
    """The host's work up to and in this node, besides its launches, counted in view operators."""
    views = node.op.views + node.op.module_calls
    if node.family == "optimizer":
        views += _OPTIMIZER_VIEWS * len(node.reads)
    elif node.family == "concat":  # each part is unpacked and checked
        views += len(node.reads) // 2
    return views if node.kernels else views + 1


def _schedule(
    graph: Graph, nodes: Sequence[Node], background: Sequence[Background], index: KernelIndex, phase: str, updates: bool
) -> Schedule:
    # A script's rollouts are a part of its training, and have no backward pass.
    learns = phase == "train" and any(node.op.phase == "backward" for node in reversed(nodes))
    replayed = graph.served and phase == "decode"
    launches = _Launches(index, records_gradients=learns, replayed_from_graph=replayed, own_layers=graph.own_layers)
    for node in nodes:
        launches.add(node)
    overlaps, waits = [], []
    if launches.kernel:
        overlaps = [_overlap(each, index, launches.last_of_node) for each in background if each.collectives]
        waits = [*launches.waits, len(launches.kernel) - 1]
    host_work = np.fromiter(chain.from_iterable(launches.host_work), np.int32)
    return Schedule(
        phase=phase,
        repeats=1,
        segment=0,
        kernel=np.array(launches.kernel, np.int32),
        op=np.array(launches.op, np.int32),
        module=np.array(launches.module, np.int32),
        part=np.array(launches.part, np.int32),
        host_work=host_work.reshape(-1, len(HostWork._fields)).T.copy(),
        waits=np.array(sorted(set(waits)), np.int64),  # np.unique would import numpy.ma
        overlaps=tuple(overlaps),
        idle=_paid_once(graph, phase, learns=learns, updates=updates),
        ranks=graph.ranks,
        updates=updates,
    )


def _overlap(background: Background, index: KernelIndex, last_of_node: Sequence[int]) -> Overlap:
    last = len(last_of_node) - 1
    return Overlap(
        kernel=np.array([index.number(collective) for _, collective in background.collectives]),
        after=np.array([last_of_node[min(at, last)] for at, _ in background.collectives]),
        until=last_of_node[min(background.until, last)],
    )


def _paid_once(graph: Graph, phase: str, *, learns: bool, updates: bool) -> tuple[str, ...]:
    """The names of the host's costs that a step pays while the device idles."""
    costs = []
    if graph.ranks[0] == 0:  # only the first stage of a pipeline waits for the caller
        if phase not in ("prefill", "decode"):
            costs.append("step")
        else:
            costs.append("serving_step" if graph.served else "generate_step")
    if learns:
        if not graph.nodes[0].replayed:
            costs.append("training_pass")
        # A recorded step has a segment for each micro-batch, and only the last ends in the optimizer.
        if updates and graph.backward_end() < len(graph.nodes) - 1:
            costs.append("training_step")
    return tuple(costs)
