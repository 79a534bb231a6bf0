"""`runcast.explain`"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, NoReturn

from runcast.base.collector import collector_paused
from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath
from runcast.base.units import format_bytes
from runcast.hardware.catalogue import find_device
from runcast.hardware.device import Device
from runcast.jobs.explaining.attention import find_unfused_attention, unfused_attention
from runcast.jobs.explaining.communication import exposed_communication
from runcast.jobs.explaining.finding import LEAST_SAVING, Finding
from runcast.jobs.explaining.operator_times import operator_times
from runcast.jobs.explaining.products import fp32_products, unaligned_shapes
from runcast.jobs.explaining.result import Explanation, RankStep
from runcast.jobs.explaining.slow_kernels import slow_kernels
from runcast.jobs.explaining.waiting import waiting_findings
from runcast.sources.profiler.priced.carrying import is_cpu
from runcast.sources.profiler.priced.expected import can_price, expected_seconds, profiled_model
from runcast.sources.profiler.priced.operators import MeasuredOperator, measured_operators
from runcast.sources.profiler.reading import read_trace
from runcast.sources.profiler.recorded import ProfilerTrace, RankTimes
from runcast.step.costs.cost_model import CostModel

if TYPE_CHECKING:
    from runcast.jobs.prediction.trace_prediction import TracePrediction

_NOTABLE_SHARE = 0.1


@collector_paused()
def explain(
    trace: StrPath,
    *,
    on: str | Device | Sequence[str | Device] | None = None,
    dp: int | None = None,
    traced_on: str | Device | None = None,
    prices: Mapping[str, float] | None = None,
) -> Explanation:
    """Says where the step in a torch.profiler trace went, what would make it faster, and what it takes elsewhere.

    `trace` is a file, or a folder with one for each rank. `on` names the devices to predict the step on, and `dp` the
    number of replicas there; `dp` alone means the trace's own GPU. `traced_on` names that, where the trace does not.
    """
    targets = _targets(on, dp)
    given = find_device(traced_on) if isinstance(traced_on, str) else traced_on
    recorded = read_trace(trace)
    device = _traced_device(recorded, given)
    if dp and not targets:
        targets = [device or _refuse_unnamed(recorded)]
    if targets and device is None and recorded.platform != "cpu":
        _refuse_unnamed(recorded)
    model = profiled_model(device) if device else None
    operators = measured_operators(recorded)
    expected = expected_seconds(operators, model) if model else {}
    memory = None if recorded.platform == "cpu" else recorded.memory
    return Explanation(
        trace=recorded.path,
        device=device.name if device else "cpu" if recorded.platform == "cpu" else None,
        gpu=(recorded.gpu.name or None) if recorded.gpu else None,
        steps=len(recorded.steps),
        steps_found_by=recorded.steps_found_by or None,
        step_seconds=recorded.step_seconds,
        kernel_seconds=recorded.kernel_seconds,
        collective_seconds=recorded.collective_seconds,
        breakdown_seconds=asdict(recorded.breakdown),
        peak_memory_bytes=memory.allocated_bytes if memory else None,
        reserved_memory_bytes=memory.reserved_bytes if memory else None,
        rank=recorded.rank,
        world_size=recorded.world_size,
        awaited_rank=recorded.awaited_rank,
        ranks=tuple(map(_rank_step, recorded.ranks)),
        operators=tuple(operator_times(operators, len(recorded.steps), expected)),
        findings=_findings(recorded, operators, model, expected),
        predictions=_predictions(recorded, targets, device, dp, prices),
        notes=(*_notes(recorded, device), *recorded.notes),
    )


def _targets(on: str | Device | Sequence[str | Device] | None, dp: int | None) -> list[Device]:
    """Checks both before a long read begins."""
    if on is None and dp is None:
        return []
    from runcast.jobs.parsing import find_devices
    from runcast.runtimes.layout import Layout

    if dp is not None:
        Layout(dp=dp)
    return find_devices(on) if on is not None else []


def _traced_device(trace: ProfilerTrace, given: Device | None) -> Device | None:
    if given is None:
        return find_device(trace.device) if trace.device else None
    if is_cpu(given) != (trace.platform == "cpu"):
        kind = "a CPU" if trace.platform == "cpu" else "a GPU"
        raise RuncastError(f"{trace.path} was taken on {kind}, which {given.name} is not.")
    return given


def _why_unnamed(trace: ProfilerTrace) -> str:
    if trace.gpu and trace.gpu.name:
        size = f"{trace.gpu.multiprocessors} multiprocessors and {format_bytes(trace.gpu.memory_bytes)}"
        return f'The catalogue has no "{trace.gpu.name}" with {size}. Add it with `runcast devices add`'
    return "The trace does not name its GPU"


def _refuse_unnamed(trace: ProfilerTrace) -> NoReturn:
    if trace.platform == "cpu":
        raise RuncastError("dp cannot be changed for a trace that was taken on a CPU.")
    raise RuncastError(f"cannot predict from {trace.path}. {_why_unnamed(trace)}. Name it with --traced-on DEVICE.")


def _findings(
    trace: ProfilerTrace,
    operators: Sequence[MeasuredOperator],
    model: CostModel | None,
    expected: Mapping[MeasuredOperator, float],
) -> tuple[Finding, ...]:
    findings = [*waiting_findings(trace), *exposed_communication(trace, model)]
    if model and trace.platform != "cpu":
        operators = [each for each in operators if can_price(each, model)]
        attention = find_unfused_attention(trace)
        of_attention = {kernel for each in attention for kernel in (*each.forward, *each.backward)}
        findings += fp32_products(trace, operators, model)
        findings += unfused_attention(trace, attention, model)
        findings += unaligned_shapes(trace, operators, model, of_attention)
        findings += slow_kernels(trace, expected, of_attention)
    step = trace.step_seconds
    notable = [
        each
        for each in findings
        if each.saved_seconds > LEAST_SAVING * step or each.saved_kernel_seconds > _NOTABLE_SHARE * step
    ]
    return tuple(sorted(notable, key=lambda each: -each.saved_seconds))


def _predictions(
    trace: ProfilerTrace,
    targets: Sequence[Device],
    device: Device | None,
    dp: int | None,
    prices: Mapping[str, float] | None,
) -> tuple[TracePrediction, ...]:
    if not targets:
        return ()
    from runcast.jobs.prediction.trace_prediction import predict_trace

    return tuple(predict_trace(trace, targets, traced_on=device, dp=dp, prices=prices))


def _rank_step(times: RankTimes) -> RankStep:
    return RankStep(
        rank=times.rank,
        trace=times.path,
        step_seconds=times.breakdown.seconds,
        kernel_seconds=times.kernel_seconds,
        collective_seconds=times.collective_seconds,
        breakdown_seconds=asdict(times.breakdown),
    )


def _notes(trace: ProfilerTrace, device: Device | None) -> Iterator[str]:
    if device is None and trace.platform != "cpu":
        yield f"{_why_unnamed(trace)}. Name it with --traced-on DEVICE, for expected times and findings about kernels."
    if device is None and trace.platform == "cpu" and trace.has_shapes:
        yield "For expected times, measure this CPU with `runcast calibrate`, and name it with --traced-on DEVICE."
    if device and device.name == trace.device and trace.gpu and not re.search(r"\d", trace.gpu.name):
        yield f"The GPU is taken to be {device.name}, by its multiprocessors and memory. --traced-on names another."
