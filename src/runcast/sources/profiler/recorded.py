"""What a profiler trace holds, as plain data.

Times are seconds on the trace's own clock, whose zero means nothing. A large trace has millions of operators and
kernels, so those are structs that the garbage collector leaves alone. They compare and hash by identity.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

# "copy" and "fill" stay within the device's memory. "upload" comes from the host, and "download" goes to it.
# A "bucket_copy" is a copy that packs or unpacks a collective's buffer.
KernelKind = Literal["compute", "collective", "copy", "bucket_copy", "fill", "upload", "download", "peer_copy"]


@dataclass(frozen=True, slots=True)
class ProfiledInput:
    """One argument of an operator, in the order of its schema."""

    dtype: str = ""  # runcast's name, such as "bf16"; empty for whatever is not one tensor
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None  # None in older traces
    value: Any = None  # of a scalar, or a tuple for a list of them; None where it was not recorded
    tensors: tuple[ProfiledInput, ...] = ()  # of a list of tensors, whose dtypes are never recorded


@dataclass(frozen=True, slots=True)
class ProfiledCollective:
    name: str  # all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, send_recv, ...; empty if unknown
    dtype: str = ""
    input_bytes: int | None = None  # what this rank puts in
    output_bytes: int | None = None
    group_size: int | None = None
    group: str = ""  # the process group's name
    ranks: tuple[int, ...] = ()  # empty if the trace does not list them all


class ProfiledOperator(Struct, gc=False, eq=False):
    """A range on a thread of the host: one of torch's operators, or a `record_function` annotation."""

    name: str  # as in the trace, such as "aten::addmm"
    start: float
    end: float
    thread: int
    is_annotation: bool = False
    inputs: tuple[ProfiledInput, ...] | None = None  # None without `record_shapes`. Equal inputs are one object
    parent: ProfiledOperator | None = None
    source: str = ""  # the innermost Python frame outside torch, such as "train.py(12): loss"
    module: str = ""  # the innermost module, such as "Linear_3". Both need `with_stack`
    collective: ProfiledCollective | None = None
    forward: ProfiledOperator | None = None  # within the backward pass, the operator that is differentiated

    def lineage(self) -> Iterator[ProfiledOperator]:
        """This operator, and then each one that encloses it."""
        operator: ProfiledOperator | None = self
        while operator is not None:
            yield operator
            operator = operator.parent

    @property
    def is_backward(self) -> bool:
        return any(
            each.name.startswith("autograd::engine") or each.name.rstrip("0123456789").endswith("Backward")
            for each in self.lineage()
        )


class RuntimeCall(Struct, gc=False, eq=False):
    """A call of CUDA's or HIP's API."""

    name: str
    start: float
    end: float
    thread: int
    operator: ProfiledOperator | None = None  # the innermost one around it
    source: str = ""


class ProfiledKernel(Struct, gc=False, eq=False):
    """Work on the device. In a trace of a CPU, the operators that do the work stand as its kernels."""

    name: str
    start: float
    end: float
    kind: KernelKind
    device: int = 0
    stream: int = 0
    launch: RuntimeCall | None = None  # None if it was launched before the profiler started, and on a CPU
    operator: ProfiledOperator | None = None  # the innermost operator or annotation around its launch
    bytes: int | None = None  # of a copy or a fill
    collective: ProfiledCollective | None = None

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def from_graph(self) -> bool:
        """Whether a CUDA or HIP graph replayed it. Its `operator` then only encloses the replay."""
        return self.launch is not None and "GraphLaunch" in self.launch.name


@dataclass(frozen=True, slots=True)
class Breakdown:
    """Where a step's seconds go. Each moment counts once, under the first of these that is true of it."""

    compute: float  # a kernel runs; or a copy or a fill within the device, with no collective beside it
    communication: float  # a collective runs, or a copy that serves one, or a copy between devices
    loading: float  # inputs are copied to the device, or the host waits for its data loader
    host: float  # the device waits for anything else that the host does

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.loading + self.host


@dataclass(frozen=True, slots=True, eq=False)
class ProfiledStep:
    """A step lasts from the end of the step before until both the host and the device have finished it."""

    name: str
    start: float
    end: float
    host_start: float  # the range in which the host launched it, which may run ahead of the device
    host_end: float
    kernels: tuple[ProfiledKernel, ...]  # those launched in that range, in the order in which they started
    syncs: tuple[RuntimeCall, ...]  # the calls in that range in which the host waits for the device
    loads: tuple[ProfiledOperator, ...]  # the ranges in which it waits for a batch
    breakdown: Breakdown

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def kernel_seconds(self) -> float:
        """The sum over its kernels, without collectives, copies and fills."""
        return sum(kernel.seconds for kernel in self.kernels if kernel.kind == "compute")


@dataclass(frozen=True, slots=True)
class ProfiledGpu:
    name: str  # as the driver gives it, which may be empty
    memory_bytes: int
    multiprocessors: int
    capability: tuple[int, int]


@dataclass(frozen=True, slots=True)
class ProfiledMemory:
    """The peaks of torch's allocator on the device. On a CPU, they count only what was allocated while profiling."""

    allocated_bytes: int
    reserved_bytes: int


@dataclass(frozen=True, slots=True)
class RankTimes:
    """The mean step of one rank."""

    rank: int
    path: str
    breakdown: Breakdown
    kernel_seconds: float
    collective_seconds: float  # hidden or not, and with the wait for other ranks


@dataclass(frozen=True, slots=True, eq=False)
class ProfilerTrace:
    """The trace of one process."""

    path: str
    platform: Literal["cuda", "rocm", "cpu", "other"]
    gpu: ProfiledGpu | None  # the busiest. None on a CPU, and where the trace describes none
    device: str | None  # that GPU's name in the catalogue, if it can be told
    rank: int | None
    world_size: int | None
    steps: tuple[ProfiledStep, ...]  # at least one
    steps_found_by: str  # such as "ProfilerStep ranges"; empty if the whole trace stands as one step
    kernels: tuple[ProfiledKernel, ...]  # all of them, also those outside the steps, by their start
    operators: tuple[ProfiledOperator, ...]  # by their start
    memory: ProfiledMemory | None
    has_shapes: bool
    has_stacks: bool
    notes: tuple[str, ...] = ()  # what was left out or assumed, and what to record for more
    ranks: tuple[RankTimes, ...] = ()  # every rank of a folder, this one among them
    awaited_rank: int | None = None  # the one that the others wait for

    @property
    def step_seconds(self) -> float:
        return sum(step.seconds for step in self.steps) / len(self.steps)

    @property
    def kernel_seconds(self) -> float:
        return sum(step.kernel_seconds for step in self.steps) / len(self.steps)

    @property
    def collective_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.step_kernels() if kernel.kind == "collective") / len(self.steps)

    @property
    def breakdown(self) -> Breakdown:
        """Of the mean step."""
        parts = [step.breakdown for step in self.steps]
        return Breakdown(
            compute=sum(part.compute for part in parts) / len(parts),
            communication=sum(part.communication for part in parts) / len(parts),
            loading=sum(part.loading for part in parts) / len(parts),
            host=sum(part.host for part in parts) / len(parts),
        )

    def step_kernels(self) -> Iterator[ProfiledKernel]:
        """The kernels of all steps together."""
        for step in self.steps:
            yield from step.kernels
