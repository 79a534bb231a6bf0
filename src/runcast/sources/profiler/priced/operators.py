"""The operators of a trace's steps, each with its measured runs and with the kernels that the step model gives it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from runcast.runtimes.eager import kernels_of
from runcast.runtimes.kernels import Convolution, Kernel, MemoryBoundKernel
from runcast.runtimes.target import Target
from runcast.sources.profiler.priced.calls import call_of
from runcast.sources.profiler.priced.kernel_names import read_kernel_name
from runcast.sources.profiler.priced.old_convolutions import Invocation, completed_convolution
from runcast.sources.profiler.recorded import ProfiledKernel, ProfiledOperator, ProfilerTrace
from runcast.trace.counting import work_of
from runcast.trace.trace import Call
from runcast.trace.work import Work

_QUEUED_GAP_SECONDS = 2.5e-6


@dataclass(eq=False)
class MeasuredOperator:
    """All the runs of one operator on the same shapes. Without shapes, all the runs of one kernel."""

    name: str  # the operator's, or else the kernel's
    operator: ProfiledOperator | None  # of its first run
    family: str  # that of its formula, or else what `kernel_names` tells
    dtype: str  # of its arithmetic; empty if nothing says
    calls: tuple[Call, ...] = ()  # none if its shapes or its formula are missing. On a CPU there may be several
    kernels: tuple[Kernel, ...] = ()  # what the step model prices for those
    work: tuple[Work, ...] = ()  # of each call
    runs: list[list[ProfiledKernel]] = field(default_factory=list)  # in all the steps
    queued: list[int] = field(default_factory=list)  # of each run: its kernels that followed another without a pause

    @property
    def seconds(self) -> float:
        """Of all its runs together."""
        return sum(kernel.seconds for run in self.runs for kernel in run)

    @property
    def flops(self) -> int | None:
        """Of one run."""
        return sum(work.flops for work in self.work) if self.work else None

    @property
    def moved_bytes(self) -> int | None:
        """The least that one run reads and writes."""
        return sum(work.read_bytes + work.written_bytes for work in self.work) if self.work else None


def measured_operators(trace: ProfilerTrace) -> list[MeasuredOperator]:
    """They hold every kernel of the steps that computes, and no collective, copy or fill."""
    if trace.platform == "cpu":
        operators, queued = list(_on_cpu(trace)), set()
    else:
        operators, queued = list(_on_gpu(trace)), queued_kernels(trace)
    for operator in operators:
        operator.queued = [sum(kernel in queued for kernel in run) for run in operator.runs]
    return operators


def queued_kernels(trace: ProfilerTrace) -> set[ProfiledKernel]:
    """Those that were waiting when the one before them on their stream ended."""
    queued = set()
    ends: dict[tuple[int, int], float] = {}
    for kernel in trace.step_kernels():
        stream = (kernel.device, kernel.stream)
        if stream in ends and kernel.start - ends[stream] < _QUEUED_GAP_SECONDS:
            queued.add(kernel)
        ends[stream] = kernel.end
    return queued


def _on_gpu(trace: ProfilerTrace) -> Iterator[MeasuredOperator]:
    launched: dict[ProfiledOperator, list[ProfiledKernel]] = defaultdict(list)
    alone: list[ProfiledKernel] = []
    for kernel in trace.step_kernels():
        if kernel.kind != "compute":
            continue
        if kernel.operator is None or not kernel.operator.inputs or kernel.from_graph:
            alone.append(kernel)
        else:
            launched[kernel.operator].append(kernel)
    found: dict[object, MeasuredOperator | None] = {}
    for operator, run in launched.items():
        completed = completed_convolution(operator, trace.operators)
        key = (operator.name, completed or id(operator.inputs), *(kernel.name for kernel in run))
        if key not in found:
            found[key] = _with_shapes(operator, completed or (operator.name, operator.inputs or ()), run)
        if measured := found[key]:
            measured.runs.append(run)
        else:
            alone += run
    yield from filter(None, found.values())
    yield from _by_name(alone)


def _with_shapes(
    operator: ProfiledOperator, invocation: Invocation, run: Sequence[ProfiledKernel]
) -> MeasuredOperator | None:
    names = [read_kernel_name(kernel.name) for kernel in run]
    call = call_of(*invocation, list_dtype=names[0].dtype)
    if call is None:
        return None
    work = work_of(call)
    tf32 = any(name.dtype == "tf32" for name in names)
    # The copies and the sums that the step model adds round a kernel are operators of their own in a trace.
    kernels = kernels_of(call, work, Target(tf32=tf32))
    kernels = tuple(each for each in kernels if not isinstance(each, MemoryBoundKernel)) or kernels[-1:]
    if not kernels:
        return None
    dtype = str(getattr(kernels[0], "dtype", ""))
    if isinstance(kernels[0], Convolution) and dtype == "tf32" and not tf32:  # it was allowed, and not used
        dtype = "fp32"
    return MeasuredOperator(operator.name, operator, work.family, dtype, (call,), kernels, (work,))


def _by_name(kernels: Sequence[ProfiledKernel]) -> Iterator[MeasuredOperator]:
    found: dict[tuple[str, str], MeasuredOperator] = {}
    for kernel in kernels:
        operator = None if kernel.from_graph else kernel.operator
        name = operator.name if operator and not operator.is_annotation else kernel.name
        if (name, kernel.name) not in found:
            found[name, kernel.name] = MeasuredOperator(name, operator, *read_kernel_name(kernel.name))
        found[name, kernel.name].runs.append([kernel])
    yield from found.values()


def _on_cpu(trace: ProfilerTrace) -> Iterator[MeasuredOperator]:
    """An outer operator, such as `layer_norm`, has the calls of those inside it."""
    children: dict[ProfiledOperator | None, list[ProfiledOperator]] = defaultdict(list)
    for each in trace.operators:
        children[each.parent].append(each)

    def calls_in(outer: ProfiledOperator) -> Iterator[Call]:
        waiting = [outer]
        while waiting:
            operator = waiting.pop()
            if call := call_of(operator.name, operator.inputs, list_dtype="fp32"):
                yield call
            else:
                waiting += reversed(children.get(operator, ()))

    found: dict[object, MeasuredOperator] = {}
    for kernel in trace.step_kernels():
        if kernel.kind != "compute":
            continue
        operator = kernel.operator
        # Whether `to` or `reshape` copies shows only in what runs inside it.
        key = (kernel.name, id(operator.inputs), len(children.get(operator, ()))) if operator else kernel.name
        if key not in found:
            found[key] = _of_calls(kernel, tuple(calls_in(operator)) if operator else ())
        found[key].runs.append([kernel])
    yield from found.values()


def _of_calls(kernel: ProfiledKernel, calls: tuple[Call, ...]) -> MeasuredOperator:
    if not calls:
        return MeasuredOperator(kernel.name, kernel.operator, "unknown", "")
    works = tuple(map(work_of, calls))
    counted = list(zip(calls, works, strict=True))
    main, main_work = max(counted, key=lambda each: (each[1].flops, each[1].written_bytes))
    kernels = tuple(each for call, work in counted for each in kernels_of(call, work, Target(cpu=True)))
    return MeasuredOperator(kernel.name, kernel.operator, main_work.family, main.inputs[0].dtype, calls, kernels, works)
