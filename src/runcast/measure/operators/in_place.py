"""Timing a model's operators inside the running model, where they meet its caches, its operands and its threads."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from runcast.base.units import format_bytes
from runcast.measure.operators.distinct import describe_call
from runcast.measure.operators.machine_speed import MachineSpeed
from runcast.measure.recordings import IN_MODEL
from runcast.runtimes.eager import eager_kernels
from runcast.runtimes.kernels import Kernel
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.sources.workloads.stepping import RunnableStep
from runcast.step.costs.calibrated.between import between_counts
from runcast.step.costs.calibrated.stored import encode_kernels
from runcast.trace.steps import call_at
from runcast.trace.summary import Summary
from runcast.trace.trace import Call, Op, Trace
from runcast.trace.workload_options import Options

_VISITS, _MOST_RUNS = 3, 5
_MOST_MEMORY_SHARE = 0.4  # of what is free: a run also holds its libraries' scratch memory, and keeps what it frees
_MOST_FLOPS_PER_THREAD = 4e11  # some ten seconds a step


def _calls(trace: Trace) -> Iterator[tuple[Op, Call, int]]:
    """Each op, its call at the segment's middle step, and how often it runs."""
    for segment in trace.segments:
        middles = {
            (first, last): call_at(first or last, last, segment.steps // 2, segment.steps)
            for first, last in {(op.first_call, op.call) for op in segment.ops}
        }
        yield from ((op, middles[op.first_call, op.call], segment.steps) for op in segment.ops)


def step_totals(trace: Trace, *, cpu: bool) -> dict[str, Any]:
    """What a fit needs to know of a whole step."""
    calls: Counter[Call] = Counter()
    for _, call, steps in _calls(trace):
        calls[call] += steps
    kernels: Counter[Kernel] = Counter()
    for call, count in calls.items():
        for kernel in eager_kernels(call, cpu=cpu):
            kernels[kernel] += count
    between: Counter[str] = Counter()
    for segment in trace.segments:
        between.update({name: count * segment.steps for name, count in between_counts(segment).items()})
    return {"kernels": encode_kernels(kernels.items()), "between": dict(between)}


def time_in_place(step: RunnableStep, machine_speed: MachineSpeed, seconds: float, visit: int) -> list[dict[str, Any]]:
    """A row for each distinct operator of a step on a CPU. The step must have run before."""
    traces, deadline = list[Trace](), time.monotonic() + seconds
    with machine_speed.throughout() as clock:
        while not traces or (time.monotonic() < deadline and len(traces) < _MOST_RUNS):
            traces.append(trace_workload(step.workload, clock=clock))
    reading = machine_speed.take()
    return [row | {"pace_seconds": reading} for row in _operator_rows(traces, visit)]


def _operator_rows(traces: list[Trace], visit: int) -> Iterator[dict[str, Any]]:
    """Calls that launch the same kernels share a row. A sample is their mean in one run."""
    described: dict[tuple[Kernel, ...], dict[str, Any]] = {}
    taken: defaultdict[tuple[Kernel, ...], list[list[float]]] = defaultdict(lambda: [[] for _ in traces])
    for run, trace in enumerate(traces):
        for op, call, _ in _calls(trace):
            if op.seconds and (kernels := eager_kernels(call, cpu=True)):
                taken[kernels][run].append(op.seconds)
                if kernels not in described:
                    described[kernels] = describe_call(call, op.phase, visit=visit, **{IN_MODEL: True})
    for kernels, runs in taken.items():
        samples = [float(f"{fmean(seconds):.5g}") for seconds in runs if seconds]
        yield described[kernels] | {"samples_seconds": samples, "kernels": encode_kernels(Counter(kernels).items())}


def why_not_run(trace: Trace, threads: int) -> str | None:
    summary = Summary(trace)
    if trace.options.autocast or trace.options.quantize not in (None, "none"):
        return "a CPU would not run it in this precision as a GPU does"
    if summary.peak_memory_bytes > _MOST_MEMORY_SHARE * psutil.virtual_memory().available:
        return f"it needs {format_bytes(summary.peak_memory_bytes)}, too much of this machine's free memory"
    return "one step would take too long" if summary.flops > _MOST_FLOPS_PER_THREAD * threads else None


def running_tasks(model: str, options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The model comes round again, since a single timing is at the mercy of its moment."""
    settings = " ".join(f"{name}={value}" for name, value in sorted(options.items()))
    described = {"operator": "model", "pass": Options.from_dict(options).mode, "dtype": options.get("dtype", "")}
    inputs = f"{Path(model).name} {settings}".strip()
    return [
        {**described, "model": [model, dict(options)], "parameters": {"inputs": inputs, "visit": visit}}
        for visit in range(1, _VISITS + 1)
    ]
