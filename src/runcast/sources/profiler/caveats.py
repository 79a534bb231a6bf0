"""Says what a trace lacks or holds too much of, and what to record for a better one."""

import re
from collections.abc import Iterator

from runcast.base.units import format_seconds
from runcast.sources.profiler.breakdown import Coverage
from runcast.sources.profiler.events import SortedEvents
from runcast.sources.profiler.recorded import ProfilerTrace

_COMPILING = re.compile(r"\(dynamo_timed\)|^(entire_frame_compile|backend_compile|compile_fx|_compile\.)")
_SETTING_UP = re.compile(r"Malloc|Free$|HostAlloc|ModuleLoad|LibraryLoad|Init$|StreamCreate|PriorityRange|Instantiate")
_NOTABLE_SHARE = 0.1


def caveats(trace: ProfilerTrace, events: SortedEvents) -> Iterator[str]:
    yield from _about_steps(trace, events)
    yield from _about_operators(trace)
    if events.untimed:
        yield f"The profiler lost the times of {events.untimed:,} kernels, which are not counted."
    if trace.platform == "cpu" and (events.gpus or events.calls):
        yield (
            "The trace has no GPU kernels, so it is read as a run on the CPU. If the job used a GPU, these are only "
            "the times to launch its work: record with ProfilerActivity.CUDA among the activities."
        )
    gpus = len({kernel.device for kernel in trace.step_kernels() if kernel.kind == "compute"})
    if gpus > 1:
        yield f"This process uses {gpus} GPUs. The time in which any of them computes counts as computing."
    if trace.has_stacks and trace.breakdown.host > _NOTABLE_SHARE * trace.step_seconds:
        yield "Recording Python stacks slows the host greatly. For its real share, record without with_stack."


def _about_steps(trace: ProfilerTrace, events: SortedEvents) -> Iterator[str]:
    if not trace.steps_found_by:
        yield (
            "The trace marks no steps, so all of it counts as one. "
            "To mark them, give the profiler a schedule and call its step() after each."
        )
    start, end = trace.steps[0].start, trace.steps[-1].end
    setting_up = {name for name in {call.name for call in events.calls} if _SETTING_UP.search(name)}
    compiling = {name for name in {operator.name for operator in trace.operators} if _COMPILING.search(name)}
    ranges = [call for call in events.calls if call.name in setting_up]
    seconds = Coverage([*ranges, *(each for each in trace.operators if each.name in compiling)]).seconds(start, end)
    if seconds > _NOTABLE_SHARE * (end - start):
        yield (
            f"The host spent {format_seconds(seconds / len(trace.steps))} of a step on compiling, loading kernels or "
            "allocating, as it does while it warms up. Record later steps."
        )


def _about_operators(trace: ProfilerTrace) -> Iterator[str]:
    if not trace.operators:
        yield (
            "The trace has no operators, so kernels go by their names alone. "
            "Record with ProfilerActivity.CPU among the activities, and record_shapes=True."
        )
    elif not trace.has_shapes:
        yield "The trace has no shapes, so no operator has an expected time. Record with record_shapes=True."
    replayed = sum(kernel.seconds for kernel in trace.step_kernels() if kernel.kind == "compute" and kernel.from_graph)
    share = replayed / len(trace.steps) / trace.kernel_seconds if replayed else 0.0
    if share > _NOTABLE_SHARE:
        yield (
            f"Graphs replay {share:.0%} of the kernels' time, and those kernels have no operators or shapes. "
            "For those, record a step with graphs off, as by vLLM's --enforce-eager."
        )
