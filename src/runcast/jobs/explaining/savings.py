"""What a step gains when some of its kernels get faster."""

from runcast.base.units import format_seconds
from runcast.jobs.explaining.finding import LEAST_SAVING, Finding, FindingKind
from runcast.sources.profiler.priced.replay import replayed_step_seconds
from runcast.sources.profiler.recorded import ProfiledKernel, ProfilerTrace

NewSeconds = dict[ProfiledKernel, float]


def kernel_finding(
    trace: ProfilerTrace, changed: NewSeconds, *, kind: FindingKind, title: str, advice: str, places: tuple[str, ...]
) -> Finding:
    """A faster kernel shortens the step only as far as the step waits for it, so the step is replayed."""
    of_kernels = sum(kernel.seconds - seconds for kernel, seconds in changed.items()) / len(trace.steps)
    of_step = 0.0
    if of_kernels > LEAST_SAVING * trace.step_seconds:  # a replay of a long trace takes a while
        of_step = max(0.0, min(of_kernels, trace.step_seconds - replayed_step_seconds(trace, changed)))
    if of_step < of_kernels / 2:
        advice += (
            f" The kernels would take {format_seconds(of_kernels)} less, but the step mostly waits for other things,"
            " so fix those first."
        )
    return Finding(
        kind=kind, title=title, advice=advice, saved_seconds=of_step, saved_kernel_seconds=of_kernels, places=places
    )
