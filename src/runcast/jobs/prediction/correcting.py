"""Corrects a predicted step by a profiler's trace of the same job.

Each predicted kernel takes the time that the measured kernels of its shape are carried to. The step then takes as long
as the trace's replay does, whose host and waits are the real ones.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from runcast.base.errors import RuncastError
from runcast.jobs.prediction.result import OperatorDifference
from runcast.jobs.prediction.same_job import has_product_shapes, steps_in_traced_step
from runcast.jobs.prediction.scaling import OtherJobError, Scaling
from runcast.jobs.prediction.trace_prediction import carried_times, carrying_notes
from runcast.runtimes.kernels import Attention, Convolution, Kernel, Matmul, MemoryBoundKernel, Transfer
from runcast.sources.profiler.priced.carrying import Carrier, is_cpu
from runcast.sources.profiler.priced.exchanges import traced_ranks
from runcast.sources.profiler.priced.operators import MeasuredOperator
from runcast.step.costs.cost_model import Array
from runcast.step.job import Job, Terms
from runcast.step.pricing import price
from runcast.step.step import Step

DIFFERENCES_LISTED = 12

_OTHERS = "other kernels"
_POINTWISE = ("elementwise", "strided", "transpose")
# Kernels without shapes are matched by their kind.
_KIND_BY_FAMILY = {
    "matmul": "matmuls",
    "thin matmul": "matmuls",
    "convolution": "convolutions",
    "attention": "attention",
    "decoding attention": "attention",
}
_KIND_BY_CLASS: dict[type, str] = {Matmul: "matmuls", Convolution: "convolutions", Attention: "attention"}


@dataclass
class _Match:
    """The kernels of one shape, in a step."""

    label: str
    launches: float = 0.0
    predicted_seconds: float = 0.0
    measured_seconds: float = 0.0


def corrected(step: Step, carrier: Carrier) -> tuple[Step, Scaling]:
    """Raises OtherJobError if the trace is not of the step's job, and RuncastError if its device cannot take it."""
    job, trace = step.job, carrier.trace
    try:
        repeats, dp = steps_in_traced_step(step, carrier), _replicas(job, carrier)
    except RuncastError as error:
        raise OtherJobError(str(error)) from error
    notes = [f"The trace's step holds {repeats} of the job's, and their mean is used."] if repeats > 1 else []
    if not has_product_shapes(carrier):
        notes.append("The trace lacks the shapes of its products, so it is only assumed to be of this job.")
    if is_cpu(job.device) != (trace.platform == "cpu"):
        unused = "The trace is of this job, but is not used: a CPU's times and a GPU's say nothing of each other."
        return step, Scaling(notes=(unused,), differences=_differences(step, carrier, repeats))

    carried = carrier.carry(job.device, dp, job.wiring, job.terms.clock_mhz)
    times = carried_times(carrier, carried, is_as_traced=dp is None and not job.terms.clock_mhz)
    per_operator = {operator: seconds / repeats for operator, seconds in carried.operator_seconds.items()}
    by_operator = price(job, op_factors=_op_factors(step, _matches(step, per_operator)))
    source = carrier.device or job.device
    return _lasting(by_operator, times["seconds"] / repeats), Scaling(
        interval=(times["low_seconds"] / times["seconds"], times["high_seconds"] / times["seconds"]),
        basis=f"Corrected operator by operator by a trace on {source.name}.",
        notes=(*notes, *carrying_notes(carrier, carried, times["bound_seconds"])),
        differences=_differences(step, carrier, repeats),
    )


def _replicas(job: Job, carrier: Carrier) -> int | None:
    """Those to carry the trace to. None where it has the job's devices already."""
    layout, ranks = job.as_run.layout, traced_ranks(carrier.trace)
    if layout.devices == ranks:
        return None
    if layout.devices == layout.dp and (layout.shard == "none" or ranks > 1):
        return layout.dp
    raise RuncastError(
        f"{carrier.trace.path} was taken on {ranks} of the job's {layout.devices} devices. Only the replicas of plain "
        f"data parallelism can be added to a trace, and the job has {', '.join(layout.words())}."
    )


def _shape_of(kernel: Kernel) -> Hashable:
    """What a measured kernel and a predicted one share if they do the same work."""
    if isinstance(kernel, Matmul):
        return "product", kernel.batch, min(kernel.m, kernel.n), max(kernel.m, kernel.n), kernel.k
    if isinstance(kernel, Convolution):  # one operator takes both gradients
        plain = replace(kernel, dtype="", channels_last=False, compiled=False, which="forward")
        return plain, kernel.which == "forward"
    if isinstance(kernel, Attention):
        return "attention", kernel.requests, kernel.heads, kernel.head_dim, kernel.backward
    if isinstance(kernel, MemoryBoundKernel) and kernel.kind in _POINTWISE:
        return "elementwise", kernel.elements
    if isinstance(kernel, MemoryBoundKernel):
        return kernel.kind, kernel.elements, "backward" in kernel.name
    return _OTHERS


def _nearest(kernel: Kernel, known: Container[Hashable]) -> Hashable:
    return next((key for key in (_shape_of(kernel), _KIND_BY_CLASS.get(type(kernel))) if key in known), _OTHERS)


def _label(kernel: Kernel) -> str:
    if isinstance(kernel, Matmul):
        batch = f"{kernel.batch} x " if kernel.batch > 1 else ""
        return f"matmul {batch}[{kernel.m}, {kernel.k}] x [{kernel.k}, {kernel.n}]"
    if isinstance(kernel, Convolution):
        window, image = ("x".join(map(str, sizes)) for sizes in (kernel.window, kernel.in_size))
        name = "convolution" if kernel.which == "forward" else "convolution backward"
        return f"{name} {window}, {kernel.in_channels} to {kernel.out_channels} channels, on {image}"
    if isinstance(kernel, Attention):
        _, queries, keys = kernel.requests[0]
        return f"attention{' backward' if kernel.backward else ''}, {kernel.heads} heads, {queries} x {keys}"
    if isinstance(kernel, MemoryBoundKernel):
        kind = "elementwise" if kernel.kind in _POINTWISE else kernel.kind.replace("_", " ")
        backward = " backward" if kind != "elementwise" and "backward" in kernel.name else ""
        return f"{kind}{backward}, {kernel.elements:,} elements"
    return _OTHERS


def _main_kernel(operator: MeasuredOperator) -> Kernel | None:
    arithmetic = (kernel for kernel in operator.kernels if not isinstance(kernel, MemoryBoundKernel))
    return next(arithmetic, operator.kernels[-1] if operator.kernels else None)


def _matches(step: Step, measured: Mapping[MeasuredOperator, float]) -> dict[Hashable, _Match]:
    """By shape. What only one side has is pooled, such as the kernels that a compiler made."""
    by_shape: dict[Hashable, float] = defaultdict(float)
    for operator, seconds in measured.items():
        kernel = _main_kernel(operator)
        by_shape[_shape_of(kernel) if kernel else _KIND_BY_FAMILY.get(operator.family, _OTHERS)] += seconds
    line = step.timeline
    launches = np.bincount(line.kernel, step.launch_counts(), len(line.kernels))
    predicted = np.bincount(line.kernel, step.launch_seconds(), len(line.kernels))
    matches: dict[Hashable, _Match] = {_OTHERS: _Match(_OTHERS)}
    for kernel, count, seconds in zip(line.kernels, launches.tolist(), predicted.tolist(), strict=True):
        if count and not isinstance(kernel, Transfer):
            shape = _nearest(kernel, by_shape)
            match = matches.setdefault(shape, _Match(shape if isinstance(shape, str) else _label(kernel)))
            match.launches += count
            match.predicted_seconds += seconds
    for shape, seconds in by_shape.items():
        matches.get(shape, matches[_OTHERS]).measured_seconds += seconds
    return matches


def _op_factors(step: Step, matches: Mapping[Hashable, _Match]) -> list[Array]:
    """An op with several kernels takes the factor of their sum."""
    line = step.timeline
    of_kernels = (matches[_nearest(kernel, matches)] for kernel in line.kernels)
    factors = np.array([each.measured_seconds / (each.predicted_seconds or np.inf) for each in of_kernels])
    computes = np.array([not isinstance(kernel, Transfer) for kernel in line.kernels])
    before = step.launch_seconds() * computes[line.kernel]
    after = before * factors[line.kernel]
    sums = [np.zeros((2, len(segment.ops))) for segment in step.trace.segments]
    for schedule, start, end in zip(step.lowered.schedules, line.starts, line.starts[1:], strict=False):
        own = sums[schedule.segment]
        own += [np.bincount(schedule.op, each[start:end], own.shape[1]) for each in (before, after)]
    return [np.divide(new, old, out=np.ones(len(old)), where=old > 0) for old, new in sums]


def _lasting(step: Step, seconds: float) -> Step:
    """What the kernels leave of a longer step is the host's. A shorter one had more overlap, or a faster host."""
    missing = seconds - step.seconds()
    if missing <= 0:
        return step.scaled(seconds / step.seconds())
    # The host is slow all through the step, so each launch gets a share.
    path, line = step.path, step.timeline
    share = missing / path.repeats[line.schedule_of].sum()
    slower = replace(
        path,
        launch=np.where(path.on_host, path.launch, 0.0) + share,
        on_host=np.ones_like(path.on_host),
        seconds=path.seconds + share * np.diff(line.starts),
    )
    return replace(step, path=slower)


def _differences(step: Step, carrier: Carrier, repeats: int) -> tuple[OperatorDifference, ...]:
    """The prediction against the trace on the traced device. There are none without a model of that."""
    device = carrier.device or (
        step.job.device if is_cpu(step.job.device) and carrier.trace.platform == "cpu" else None
    )
    if device is None:
        return ()
    there = price(replace(step.job, device=device, terms=Terms(), measured_trace=None))
    steps = len(carrier.trace.steps) * repeats
    matches = _matches(there, {operator: operator.seconds / steps for operator in carrier.operators}).values()
    rows = sorted(matches, key=lambda each: -abs(each.measured_seconds - each.predicted_seconds))
    measured_step = carrier.trace.step_seconds / repeats
    return tuple(_rows(rows, device.name, there.seconds(), measured_step))


def _rows(matches: list[_Match], device: str, predicted: float, measured: float) -> Iterator[OperatorDifference]:
    """The largest differences, then the sums, whose launches are not given."""
    for each in matches[:DIFFERENCES_LISTED]:
        if each.predicted_seconds or each.measured_seconds:
            yield OperatorDifference(each.label, device, each.predicted_seconds, each.measured_seconds, each.launches)
    kernels = sum(each.predicted_seconds for each in matches), sum(each.measured_seconds for each in matches)
    yield OperatorDifference("all kernels", device, *kernels)
    yield OperatorDifference("the step", device, predicted, measured)
