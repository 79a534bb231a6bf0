"""One step of a segment as a graph that the lowering passes edit in place.

A pass removes an op by emptying its kernels, and a tensor by setting its size to zero, so that positions and buffers'
numbers stay valid.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from runcast.runtimes.eager import factors, kernels_of
from runcast.runtimes.kernels import Collective, Kernel, MemoryBoundKernel, Transfer
from runcast.runtimes.layout import Layout
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.target import Target
from runcast.trace.counting import work_of
from runcast.trace.trace import Call, Op, Segment, Tensor
from runcast.trace.work import GroupedProduct, Work

FORWARD_PHASES = ("forward", "encode", "prefill", "decode")
_ONE_DEVICE = Layout()


class Facts(NamedTuple):
    """What every execution of a call has in common."""

    call: Call
    work: Work
    inputs: tuple[Tensor, ...]
    kernels: tuple[Kernel, ...]
    elements: int  # of the largest operand
    input_bytes: tuple[int, ...]
    output_bytes: tuple[int, ...]
    factors: tuple[int, int]  # of a matrix product, among the inputs


@dataclass(slots=True, eq=False)
class Node:
    op: Op
    facts: Facts
    family: str
    kernels: tuple[Kernel, ...]
    reads: tuple[int, ...]
    module: str  # that its time is charged to
    position: int  # of its op in the segment
    collectives: tuple[Collective, ...] = ()  # run after the kernels; the next op waits for them
    before: tuple[Kernel, ...] = ()  # run ahead of the kernels
    compiled: bool = False  # launched by compiled code, not through torch's dispatcher
    on_host: bool = False  # its `kernels` run on the job's second device
    python_calls: int = 0  # hooks that the host runs before it
    inner_launches: int = 0  # kernels that its library launches one by one, and that are priced as one
    replayed: bool = False  # from a CUDA graph, which costs the host nothing
    synchronises: bool = False  # the host then waits for a size that the device has worked out

    def copy(self) -> "Node":
        return Node(*_NODE_FIELDS(self))


@dataclass(slots=True, eq=False)
class Buffer:
    """`share` is the part of `size_bytes` that one device holds."""

    size_bytes: float
    role: str
    born: int
    freed: int
    batch_power: int = 0
    token_power: int = 0
    name: str = ""
    share: float = 1.0
    narrowed: float = 1.0  # the share of its bytes that it has in the type that is computed with
    most_tokens: int = 0  # of each request, that a cache with a window keeps
    on_host: bool = False  # it lies in the host's memory

    def copy(self) -> "Buffer":
        return Buffer(*_BUFFER_FIELDS(self))

    @property
    def held_bytes(self) -> float:
        """In the device's own memory."""
        return 0.0 if self.on_host else self.size_bytes * self.share


_NODE_FIELDS, _BUFFER_FIELDS = attrgetter(*Node.__slots__), attrgetter(*Buffer.__slots__)


class Background(NamedTuple):
    """Collectives on their own stream. Each starts once the node at its position has run, and `until` waits for all."""

    collectives: Sequence[tuple[int, Transfer]]
    until: int
    every_micro_batch: bool = True  # or only in the last of a step


@dataclass(slots=True, eq=False)
class Graph:
    nodes: list[Node]
    buffers: list[Buffer]
    # For each weight and each whole copy of one, such as autocast's: the weight's buffer.
    weights: dict[int, int]
    background: list[Background] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    num_micro_batches: int = 1  # for each optimizer step
    between_micro_batches: tuple[Kernel, ...] = ()  # run after each but the last
    served: bool = False  # by an engine, which replays decode steps from a CUDA graph
    chunked_tokens: int = 0  # the prompt tokens, if they are prefilled in chunks
    ranks: tuple[int, ...] = (0,)  # the stages of a pipeline that it stands for
    lighter_bytes: tuple[float, ...] = ()  # for each of them: how much less it holds than the first
    spread: dict[str, int] = field(default_factory=dict)  # by parameter: replicas that each hold a different part
    summed_in_place: bool = False  # the products add their gradients to fp32 ones that are always there
    own_layers: bool = False  # a framework's own Python launches each kernel, and not the code that was traced
    bucket_bytes: float = 0  # of the gradients in the weights' own type, where wider ones are kept

    def copy(self) -> "Graph":
        nodes, buffers = [each.copy() for each in self.nodes], [each.copy() for each in self.buffers]
        return replace(self, nodes=nodes, buffers=buffers, background=list(self.background), notes=list(self.notes))

    def forward_end(self) -> int:
        return next((at for at in reversed(range(len(self.nodes))) if self.nodes[at].op.phase in FORWARD_PHASES), 0)

    def backward_end(self) -> int:
        """The position of the last node before the optimizer's."""
        return next((at for at in reversed(range(len(self.nodes))) if self.nodes[at].op.phase != "optimizer"), 0)

    def gradients(self) -> list[Buffer]:
        return sorted((each for each in self.buffers if each.role == "gradient"), key=lambda each: each.born)

    def weight_factor(self, node: Node) -> int | None:
        """Which of a matrix product's inputs is a weight, if exactly one is."""
        left, right = node.facts.factors
        if left == right or (node.reads[left] in self.weights) == (node.reads[right] in self.weights):
            return None
        return right if node.reads[right] in self.weights else left

    def remove(self, node: Node) -> None:
        node.family, node.kernels, node.reads = "allocate", (), ()
        for index in node.op.writes:
            self.buffers[index].size_bytes = 0

    def add_scratch(self, size_bytes: float, like: int, born: int, freed: int | None = None) -> None:
        """Memory that no traced tensor shows. It grows and is divided as the buffer `like` is."""
        model = self.buffers[like]
        powers = (model.batch_power, model.token_power)
        name = model.name if model.role == "weight" else ""
        self.buffers.append(Buffer(size_bytes, "activation", born, freed or born, *powers, name, model.share))


def runs_experts(work: Work) -> bool:
    return any(isinstance(part, GroupedProduct) for part in work.parts)


def facts_of(call: Call, target: Target) -> Facts:
    return _facts_of(call, target.cpu, target.tf32, target.runtime.compiled)


# A search lowers the same calls for many layouts.
@lru_cache(maxsize=4096)
def _facts_of(call: Call, cpu: bool, tf32: bool, compiled: bool) -> Facts:
    target = Target(Runtime(compiled=compiled), _ONE_DEVICE, cpu=cpu, tf32=tf32)
    work, inputs = work_of(call), call.inputs
    elements = max((tensor.elements for tensor in (*inputs, *call.outputs)), default=0)
    sizes = (tuple(tensor.stored_bytes for tensor in tensors) for tensors in (inputs, call.outputs))
    return Facts(call, work, inputs, kernels_of(call, work, target), elements, next(sizes), next(sizes), factors(call))


def graph_of(segment: Segment, facts: Callable[[Call | None, Call], Facts]) -> Graph:
    """`facts` is given each op's first and last call, and chooses the step between them."""
    buffers = [Buffer(row[0], *row[2:]) for row in segment.storages]
    weights = {index: index for index, buffer in enumerate(buffers) if buffer.role == "weight"}
    nodes: list[Node] = []
    for op in segment.ops:
        known = facts(op.first_call, op.call)
        family = known.work.family
        nodes.append(Node(op, known, family, known.kernels, op.reads, op.module, len(nodes)))
        if family == "copy" and len(op.reads) == len(op.writes) == 1 and op.reads[0] in weights:
            weights.setdefault(op.writes[0], weights[op.reads[0]])
    return Graph(nodes, buffers, weights)


@lru_cache(maxsize=4096)
def scaled_traffic(kernels: tuple[Kernel, ...], share: float) -> tuple[Kernel, ...]:
    """The kernels with their streams cut to a share of the data."""
    return tuple(
        replace(
            kernel,
            read_bytes=ceil(kernel.read_bytes * share),
            written_bytes=ceil(kernel.written_bytes * share),
            elements=ceil(kernel.elements * share),
            flops=ceil(kernel.flops * share),
            row_length=min(kernel.row_length, ceil(kernel.elements * share)),
        )
        if isinstance(kernel, MemoryBoundKernel)
        else replace(kernel, size_bytes=ceil(kernel.size_bytes * share))
        if isinstance(kernel, Collective)
        else kernel
        for kernel in kernels
    )
