"""The finding about operators that take far longer than the GPU should need for their shapes."""

from collections.abc import Container, Iterator, Mapping

from runcast.jobs.explaining.finding import Finding, costliest, place_of
from runcast.jobs.explaining.savings import NewSeconds, kernel_finding
from runcast.sources.profiler.priced.moving import BY_VALUES
from runcast.sources.profiler.priced.operators import MeasuredOperator
from runcast.sources.profiler.recorded import ProfiledKernel, ProfilerTrace

# The model is often off by half for one shape, and a few microseconds are only a kernel's start.
_LEAST_RATIO = 2
_LEAST_SECONDS = 20e-6


def slow_kernels(
    trace: ProfilerTrace, expected: Mapping[MeasuredOperator, float], taken: Container[ProfiledKernel]
) -> Iterator[Finding]:
    """`taken` are the kernels that another finding would replace."""
    slow = [
        each
        for each, seconds in expected.items()
        if each.seconds / len(each.runs) > max(_LEAST_RATIO * seconds, _LEAST_SECONDS)
        and each.family not in BY_VALUES
        and each.runs[0][0] not in taken
    ]
    if not slow:
        return
    changed: NewSeconds = {}
    for each in slow:
        factor = expected[each] * len(each.runs) / each.seconds
        changed |= {kernel: kernel.seconds * factor for run in each.runs for kernel in run}
    ratio = sum(each.seconds for each in slow) / sum(changed.values())
    advice = "Check whether another process or stream shares the GPU, and whether it is throttled."
    if max(slow, key=lambda each: each.seconds).family == "convolution":
        advice = f"Try torch.backends.cudnn.benchmark = True, and channels_last. {advice}"
    else:
        advice = f"Try contiguous inputs, or torch.compile. {advice}"
    yield kernel_finding(
        trace,
        changed,
        kind="slow_kernels",
        title=f"Some operators take {ratio:.1f} times as long as this GPU usually needs for their shapes.",
        advice=advice,
        places=costliest((place_of(each.operator), each.seconds) for each in slow if each.operator),
    )
