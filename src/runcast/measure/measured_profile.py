"""Real times for a profile: of each operator, of the whole step, and of generation's tokens."""

import inspect
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from runcast.base.timing.clocks import Clock
from runcast.base.timing.noise import noise_warning
from runcast.base.timing.sampling import Budget, time_call
from runcast.hardware.host import describe_host
from runcast.measure.device_clocks import clock_for, device_title, find_torch_device, wall_clock_for
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.sources.workloads.stepping import RunnableStep, running
from runcast.sources.workloads.tensors import tensors_in
from runcast.sources.workloads.workload import Workload
from runcast.trace.trace import Measured, Trace

_BUDGET = Budget(seconds=2.0, min_samples=3, warmup_seconds=0.2)
_REPEATS = 3
_LONG_SECONDS = 3.0  # a slower step is instrumented only once


def measure_profile(workload: Workload) -> Trace:
    """The total is from uninstrumented runs, since timing each operator slows the whole."""
    device = _device_for(workload)
    with running(workload, device) as step:
        # A training step makes the optimizer's state the first time, and reuses freed memory only after the second.
        budget = replace(_BUDGET, warmup_calls=2 if workload.options.mode == "train" else 1)
        samples = time_call(step, budget=budget, clock=wall_clock_for(device))
        repeats = 1 if samples.median_seconds > _LONG_SECONDS else _REPEATS
        first_token, per_token = _token_seconds(step, samples.median_seconds, repeats)
        traces = [trace_workload(step.workload, clock=clock_for(device)) for _ in range(repeats)]
    host = describe_host()
    measured = Measured(
        device=device_title(device),
        samples_seconds=samples.seconds,
        first_token_seconds=first_token,
        per_token_seconds=per_token,
        threads=torch.get_num_threads() if device.type == "cpu" else None,
        hardware_id=host.hardware_id,
    )
    trace = _with_median_times(traces)
    return replace(trace, measured=measured, notes=(*trace.notes, *filter(None, [noise_warning(samples)])))


def _device_for(workload: Workload) -> torch.device:
    """The caller's module runs where it is. One that runcast built runs on the accelerator, if there is one."""
    tensors = [*workload.module.parameters(), *tensors_in((workload.args, workload.kwargs))]
    placed = next((tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")), None)
    return placed or (torch.device("cpu") if workload.borrowed else find_torch_device(None))


class _TokenMarks:
    """A stopping criterion that never stops: `generate()` calls it once after each token."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.marks = [clock.mark()]

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        self.marks.append(self._clock.mark())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def _token_seconds(step: RunnableStep, total_seconds: float, repeats: int) -> tuple[float | None, float | None]:
    """The first token, with any encoder, and each later one. They add up to the uninstrumented total."""
    workload, clock = step.workload, wall_clock_for(step.device)
    if workload.options.mode != "generate":
        return None, None
    accepted = inspect.signature(workload.module.generate).parameters  # type: ignore[arg-type]
    if "stopping_criteria" not in accepted and all(each.kind != each.VAR_KEYWORD for each in accepted.values()):
        return None, None
    shares, tokens = [], 0
    for _ in range(repeats):
        marks = _TokenMarks(clock)
        criteria = [*(workload.kwargs.get("stopping_criteria") or ()), marks]
        replace(step, workload=replace(workload, kwargs={**workload.kwargs, "stopping_criteria": criteria}))()
        if not (tokens := len(marks.marks) - 1):
            return None, None
        shares.append(clock.seconds(marks.marks[0], marks.marks[1]) / clock.seconds(marks.marks[0], marks.marks[-1]))
    first = statistics.median(shares) * total_seconds
    return first, (total_seconds - first) / (tokens - 1) if tokens > 1 else None


def _with_median_times(traces: Sequence[Trace]) -> Trace:
    """A run that took another path, as sampling may, has no op-by-op match and is left out."""

    def outline(trace: Trace) -> list[list[str]]:
        return [[op.call.name for op in segment.ops] for segment in trace.segments]

    last = traces[-1]
    alike = [trace for trace in traces if outline(trace) == outline(last)]
    segments = []
    for index, segment in enumerate(last.segments):
        columns = zip(*(trace.segments[index].ops for trace in alike), strict=True)
        times = [[op.seconds for op in column if op.seconds is not None] for column in columns]
        ops = (
            op._replace(seconds=statistics.median(each) if each else None)
            for op, each in zip(segment.ops, times, strict=True)
        )
        segments.append(replace(segment, ops=tuple(ops)))
    return replace(last, segments=tuple(segments))
