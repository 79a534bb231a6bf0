"""Ties each kernel to its launch, each launch to its operator, and each operator to its parent and source line."""

from collections import defaultdict
from dataclasses import replace
from operator import attrgetter

from runcast.sources.profiler.arguments import collective_name, collective_of_range
from runcast.sources.profiler.events import MODULE_FRAME, PythonFrame, SortedEvents
from runcast.sources.profiler.recorded import ProfiledCollective, ProfiledKernel, ProfiledOperator, RuntimeCall

COLLECTIVE_RANGES = ("nccl:", "gloo:", "xccl:", "mpi:", "ucc:")
_PACKING_RANGES = ("torch.distributed.ddp.reducer", "FSDP::all_gather", "FSDP::post_backward_reduce", "c10d::")
# Lineages are walked often, and no real one is nearly this long.
MAX_NESTING = 200

HostRange = ProfiledOperator | RuntimeCall | PythonFrame


def link(events: SortedEvents) -> None:
    threads: dict[int, list[HostRange]] = defaultdict(list)
    for thread, frames in events.frames.items():
        threads[thread] += frames
    # Of two ranges with the same times, the one that is listed first here is taken to be the outer.
    for operator in sorted(events.operators, key=attrgetter("is_annotation"), reverse=True):
        threads[operator.thread].append(operator)
    for call in events.calls:
        threads[call.thread].append(call)
    for ranges in threads.values():
        _nest(ranges)
    _link_backward(events)
    _link_calls_by_id(events)
    _link_kernels(events)
    _sort_outer_first(events.operators)
    events.calls.sort(key=attrgetter("start"))
    events.kernels.sort(key=attrgetter("start"))


def _sort_outer_first(ranges: list[HostRange] | list[ProfiledOperator]) -> None:
    ranges.sort(key=attrgetter("end"), reverse=True)
    ranges.sort(key=attrgetter("start"))


def _nest(ranges: list[HostRange]) -> None:
    """Goes through one thread in time, and keeps the operators and the Python frames that are open."""
    _sort_outer_first(ranges)
    operators: list[ProfiledOperator] = []
    frames: list[tuple[float, str, str]] = []  # its end, and the source line and module inside it
    for each in ranges:
        while frames and frames[-1][0] <= each.start:
            frames.pop()
        _, source, module = frames[-1] if frames else (0.0, "", "")
        if isinstance(each, PythonFrame):
            if each.name.startswith(MODULE_FRAME):
                frames.append((each.end, source, each.name.removeprefix(MODULE_FRAME)))
            else:
                frames.append((each.end, each.name, module))
            continue
        while operators and operators[-1].end <= each.start and operators[-1].end < each.end:
            operators.pop()
        parent = operators[-1] if operators else None
        if isinstance(each, RuntimeCall):
            each.operator = parent
            each.source = source or (parent.source if parent else "")
            continue
        each.parent = parent
        each.source = each.source or source
        each.module = module
        if len(operators) < MAX_NESTING and each.end > each.start:
            operators.append(each)


def _link_backward(events: SortedEvents) -> None:
    """A backward operator has the sequence number of its forward one, and takes its source line from there."""
    forward: dict[int, ProfiledOperator] = {}
    for operator, number, is_backward in sorted(events.sequenced, key=lambda entry: entry[0].start):
        if is_backward:
            operator.forward = forward.get(number)
        else:  # operators that need no gradient share the number of the next one that does
            forward[number] = operator
    if not forward:
        return
    for operator in sorted(events.operators, key=attrgetter("start")):
        if operator.forward is None and operator.parent is not None:
            operator.forward = operator.parent.forward
        if operator.forward is not None and operator.forward.source:
            operator.source = operator.forward.source
            operator.module = operator.forward.module


def _link_calls_by_id(events: SortedEvents) -> None:
    """Some releases number the runtime's threads otherwise than the operators'."""
    for call, operator_id in zip(events.calls, events.call_ids, strict=True):
        if call.operator is None and operator_id:
            operator = events.operator_by_id.get(operator_id)
            if operator is not None and operator.start <= call.start <= operator.end:
                call.operator = operator
                call.source = operator.source


def _link_kernels(events: SortedEvents) -> None:
    for kernel, (correlation, operator_id) in zip(events.kernels, events.kernel_ids, strict=True):
        if correlation is not None:
            kernel.launch = events.call_by_correlation.get(correlation)
        if kernel.launch is not None:
            kernel.operator = kernel.launch.operator
        elif operator_id and operator_id != correlation:
            operator = events.operator_by_id.get(operator_id)
            if operator is not None and operator.start <= kernel.start:
                kernel.operator = operator
        if kernel.kind == "collective" and kernel.collective is None:
            kernel.collective = _collective_around(kernel)
        elif kernel.kind == "copy" and _serves_collective(kernel.operator):
            kernel.kind = "bucket_copy"


def _serves_collective(operator: ProfiledOperator | None) -> bool:
    """DistributedDataParallel copies its broadcast buffers itself, just before it calls the model."""
    if operator is None or operator.parent is None:
        return False
    if operator.name == "aten::copy_" and operator.parent.name == "DistributedDataParallel.forward":
        return True
    return any(each.name.startswith(_PACKING_RANGES) for each in operator.lineage())


def _collective_around(kernel: ProfiledKernel) -> ProfiledCollective:
    # The arguments in a kernel's name have types, whose names mislead.
    own_name = collective_name(kernel.name.partition("(")[0])
    if kernel.operator is None or kernel.from_graph:
        return ProfiledCollective(own_name)
    for operator in kernel.operator.lineage():
        if operator.collective is not None:
            return operator.collective
    for operator in kernel.operator.lineage():
        if operator.name.startswith(COLLECTIVE_RANGES):
            collective = collective_of_range(operator.name, operator.inputs)
            return replace(collective, name=collective.name or own_name)
    return ProfiledCollective(own_name)
