"""A trace's collectives on other devices, and among another number of replicas."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import log, prod, sqrt
from typing import cast

from runcast.base.errors import RuncastError
from runcast.runtimes.kernels import Collective, Exchange
from runcast.runtimes.parallel.sharding import buckets
from runcast.runtimes.training_facts import TrainingFacts
from runcast.sources.profiler.arguments import ELEMENT_BYTES
from runcast.sources.profiler.priced.expected import seconds_of
from runcast.sources.profiler.priced.replay import ADDED_STREAM, AddedWork
from runcast.sources.profiler.recorded import ProfiledKernel, ProfiledOperator, ProfiledStep, ProfilerTrace, RuntimeCall
from runcast.step.costs.cost_model import CostModel

# A broadcast and the other kinds go round the ring once, as a gather does.
_KINDS = {"all_reduce": "all_reduce", "all_to_all": "all_to_all", "send_recv": "send"}
_UNKNOWN_BYTES = 2**26  # of a collective whose size is not recorded, for the ratio of two links' rates


@dataclass
class Exchanges:
    seconds: dict[ProfiledKernel, float] = field(default_factory=dict)
    added: AddedWork = field(default_factory=AddedWork)
    waiting_seconds: float = 0.0  # of a step's collectives, for other ranks
    gradient_bytes: int = 0  # that added collectives sum in a step


def traced_ranks(trace: ProfilerTrace) -> int:
    sizes = (kernel.collective.group_size or 1 for kernel in trace.step_kernels() if kernel.collective)
    return trace.world_size or max(sizes, default=1)


def carried_exchanges(trace: ProfilerTrace, source: CostModel, target: CostModel, dp: int | None) -> Exchanges:
    """What a collective takes beyond its transfer is the wait for the last rank, which no link shortens."""
    ranks = traced_ranks(trace)
    replicas = dp or ranks
    measured = [kernel for kernel in trace.step_kernels() if kernel.kind == "collective"]
    if replicas != ranks:
        _check_only_replicas(trace, measured, ranks)
    if not measured:
        return _gradient_sums(trace, target, replicas) if replicas > max(ranks, 1) == 1 else Exchanges()
    if replicas == 1 < ranks:
        return Exchanges(dict.fromkeys(measured, 0.0))
    here = seconds_of([(_collective(kernel, ranks, ranks),) for kernel in measured], source)
    there = seconds_of([(_collective(kernel, ranks, replicas),) for kernel in measured], target)
    # The latest of n ranks is later than their mean by about the root of log n.
    later = sqrt(log(replicas) / log(ranks)) if ranks > 1 else 1.0
    result = Exchanges()
    for kernel, expected, moved in zip(measured, here.tolist(), there.tolist(), strict=True):
        waiting = max(0.0, kernel.seconds - expected) if _size_bytes(kernel, ranks) else 0.0
        result.seconds[kernel] = (kernel.seconds - waiting) * moved / expected + waiting * later
        result.waiting_seconds += waiting * later / len(trace.steps)
    return result


def _check_only_replicas(trace: ProfilerTrace, measured: list[ProfiledKernel], ranks: int) -> None:
    groups = {kernel.collective.group_size or ranks for kernel in measured if kernel.collective}
    if groups - {ranks, 1}:
        raise RuncastError(
            f"dp cannot be changed: the trace's collectives join groups of {min(groups - {1})} among {ranks} ranks, "
            "and it does not say which of them are replicas."
        )
    if measured and ranks == 1:
        raise RuncastError("dp cannot be changed: the trace has collectives, and does not say among how many ranks.")
    if measured and not trains(trace) and any(each.is_annotation is False for each in trace.operators):
        raise RuncastError(
            f"dp cannot be changed: the trace's {ranks} ranks exchange data without a backward pass, so they share "
            "one model and are no replicas."
        )


def trains(trace: ProfilerTrace) -> bool:
    return any(each.name.startswith("autograd::engine") or "Backward" in each.name for each in trace.operators)


def _size_bytes(kernel: ProfiledKernel, ranks: int) -> int:
    """Of the whole tensor. 0 if it is not recorded."""
    recorded = kernel.collective
    if recorded is None:
        return 0
    if recorded.name == "all_gather" and not recorded.output_bytes:
        return max(0, recorded.input_bytes or 0) * (recorded.group_size or ranks)
    return max(0, recorded.input_bytes or 0, recorded.output_bytes or 0)


def _collective(kernel: ProfiledKernel, ranks: int, replicas: int) -> Collective:
    recorded = kernel.collective
    kind = cast(Exchange, _KINDS.get(recorded.name if recorded else "", "all_gather"))
    group = (recorded and recorded.group_size) or ranks
    members = recorded.ranks if recorded else ()
    stride = max(1, members[1] - members[0]) if len(members) > 1 else 1
    devices = max(2, replicas if group == ranks else group)
    return Collective(kind, _size_bytes(kernel, ranks) or _UNKNOWN_BYTES, devices, stride=stride)


def _gradient_sums(trace: ProfilerTrace, target: CostModel, replicas: int) -> Exchanges:
    """The all-reduces that DistributedDataParallel would add to the steps of one device."""
    if not trains(trace):
        return Exchanges()
    gradients = [each for each in trace.operators if each.name == "torch::autograd::AccumulateGrad" and each.inputs]
    result = Exchanges()
    by_step, awaited_by = {}, {}
    for step in trace.steps:
        own = _of_last_pass([each for each in gradients if step.host_start <= each.start < step.host_end], step)
        launched = sorted((each for each in step.kernels if each.launch and each.kind == "compute"), key=_launched)
        if not own or not launched:
            continue
        sums = by_step[step] = list(_buckets(own, launched))
        sizes = [each.bytes or 0 for each in sums]
        seconds = seconds_of([(Collective("all_reduce", size, replicas),) for size in sizes], target)
        result.seconds.update(zip(sums, seconds.tolist(), strict=True))
        result.gradient_bytes = max(result.gradient_bytes, sum(sizes))
        if (after := bisect_right(launched, own[-1].end, key=_launched)) < len(launched):
            awaited_by[launched[after]] = sums[-1]
    if not by_step:
        raise RuncastError(
            "dp cannot be changed: the trace does not have the sizes of the gradients. Record it with "
            "record_shapes=True, and with the host's activity."
        )
    result.added = AddedWork(by_step, awaited_by)
    return result


def _launched(kernel: ProfiledKernel) -> float:
    return kernel.launch.start if kernel.launch else kernel.start


def _of_last_pass(gradients: list[ProfiledOperator], step: ProfiledStep) -> list[ProfiledOperator]:
    """With accumulation, each backward pass has the same gradients, and only the last is summed among replicas."""
    forward = sorted(
        _launched(kernel)
        for kernel in step.kernels
        if kernel.kind == "compute" and kernel.operator and not kernel.operator.is_backward
    )
    if not gradients:
        return []
    last_pass = bisect_right(forward, gradients[-1].start)
    return [each for each in gradients if bisect_right(forward, each.start) == last_pass]


def _buckets(gradients: list[ProfiledOperator], launched: list[ProfiledKernel]) -> Iterator[ProfiledKernel]:
    """Each stands in the trace as a kernel of no length, right after the one that makes its last gradient."""
    tensors = [(each.inputs or ())[0] for each in gradients]
    sizes = [prod(each.shape) * ELEMENT_BYTES.get(each.dtype, 4) for each in tensors]
    for position, size_bytes in buckets(enumerate(sizes), len(sizes) - 1, TrainingFacts()):
        ready = gradients[position]
        made = launched[max(0, bisect_right(launched, ready.end, key=_launched) - 1)]
        launch = RuntimeCall("all_reduce", ready.end, ready.end, ready.thread)
        start = max(made.end, ready.end)
        yield ProfiledKernel(
            "all_reduce", start, start, "collective", made.device, ADDED_STREAM, launch, bytes=round(size_bytes)
        )
