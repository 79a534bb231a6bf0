"""Findings about the time in which the device does not compute: the loader, syncs, launches and other ranks."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from runcast.base.units import format_bytes, format_seconds
from runcast.jobs.explaining.finding import Finding, costliest, place_of
from runcast.sources.profiler.breakdown import Coverage
from runcast.sources.profiler.ranks import wait_seconds
from runcast.sources.profiler.recorded import ProfiledKernel, ProfiledOperator, ProfilerTrace, RuntimeCall

# Launching a kernel takes the host tens of microseconds. In a longer gap than this, it does something else.
_LONGEST_LAUNCH_SECONDS = 1e-3
_FEWEST_TINY_KERNELS = 20
_TINY_SECONDS = 20e-6
_READS = ("aten::item", "aten::_local_scalar_dense", "aten::is_nonzero")
_SIZED_BY_VALUES = ("aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::repeat_interleave")


class IdleGap(NamedTuple):
    start: float
    end: float
    seconds: float  # without those spent in the data loader
    before: ProfiledKernel | None  # the kernel that ends it


def waiting_findings(trace: ProfilerTrace) -> Iterator[Finding]:
    busy = Coverage(trace.kernels)
    loads = [load for step in trace.steps for load in step.loads]
    busy_or_loading = Coverage([*trace.kernels, *loads]) if loads else busy
    loader_seconds = [
        busy_or_loading.seconds(step.start, step.end) - busy.seconds(step.start, step.end) for step in trace.steps
    ]
    yield from _loader(trace, loader_seconds)
    yield from _slow_rank(trace)
    if trace.platform != "cpu":
        gaps = list(_gaps(trace, Coverage(loads)))
        yield from _uploads(trace, trace.breakdown.loading - sum(loader_seconds) / len(trace.steps))
        yield from _syncs(trace, busy_or_loading)
        yield from _tiny_kernels(trace, gaps)
        yield from _host_work(trace, gaps)


def _gaps(trace: ProfilerTrace, loading: Coverage) -> Iterator[IdleGap]:
    free, end = trace.steps[0].start, trace.steps[-1].end
    for kernel in trace.kernels:
        if kernel.start > end:
            break
        if kernel.start > free:
            yield IdleGap(free, kernel.start, kernel.start - free - loading.seconds(free, kernel.start), kernel)
        free = max(free, kernel.end)
    if end > free:
        yield IdleGap(free, end, end - free - loading.seconds(free, end), None)


def _loader(trace: ProfilerTrace, seconds: Sequence[float]) -> Iterator[Finding]:
    # Workers start with the first batch, once an epoch.
    later = seconds[1:] or seconds
    saved = min(sum(seconds) / len(seconds), sum(later) / len(later))
    names = {load.name for step in trace.steps for load in step.loads}
    if any("_SingleProcessDataLoaderIter" in name for name in names):
        title = "The data loader has no workers, so each batch is made while the step waits."
        advice = "Give the DataLoader num_workers, as far as there are free cores."
    elif any("_MultiProcessingDataLoaderIter" in name for name in names):
        title = "The step waits for the data loader's workers."
        advice = "Raise num_workers, as far as there are free cores, or prepare the samples ahead of the run."
    else:
        title = "The step waits for its next batch."
        advice = "Fetch batches ahead, in other threads or processes."
    places = costliest((load.source or load.name, load.end - load.start) for step in trace.steps for load in step.loads)
    yield Finding(kind="loader", title=title, advice=advice, saved_seconds=saved, places=places)


def _uploads(trace: ProfilerTrace, exposed_seconds: float) -> Iterator[Finding]:
    uploads = [kernel for kernel in trace.step_kernels() if kernel.kind == "upload"]
    if not uploads or not trace.steps_found_by:  # without steps, these may be the weights
        return
    size = sum(kernel.bytes or 0 for kernel in uploads) / len(trace.steps)
    if size < 2**20:  # no bandwidth is lost, and another stream would only add to the launches
        return
    is_pageable = any("Pageable" in kernel.name for kernel in uploads)
    pinning = "Pin the batches with pin_memory=True, and copy" if is_pageable else "Copy"
    yield Finding(
        kind="uploads",
        title=f"Nothing computes while {format_bytes(size)} are copied to the GPU.",
        advice=f"{pinning} the next batch during this step, on a second stream that the step then waits for.",
        saved_seconds=exposed_seconds,
        places=costliest((place_of(kernel.operator), kernel.seconds) for kernel in uploads if kernel.operator),
    )


def _syncs(trace: ProfilerTrace, busy: Coverage) -> Iterator[Finding]:
    """A host that did not wait would be ahead by that time, which would fill as much of the gaps that follow.

    Gaps in the data loader count as `busy`, since they are another finding's.
    """
    threads = {kernel.launch.thread for kernel in trace.step_kernels() if kernel.launch and kernel.kind == "compute"}
    last_launch = max((kernel.start for kernel in trace.step_kernels()), default=0.0)
    # A wait for an event is deliberate. FSDP bounds its memory so, and a serving engine its queue.
    syncs = [
        sync
        for step in trace.steps
        for sync in step.syncs
        if sync.thread in threads and "Event" not in sync.name and trace.steps[0].start <= sync.end < last_launch
    ]
    if not syncs:
        return
    lead = saved = 0.0
    for sync, until in zip(syncs, [*(later.end for later in syncs[1:]), last_launch], strict=True):
        lead += sync.end - max(sync.start, trace.steps[0].start)
        filled = min(lead, max(0.0, until - sync.end - busy.seconds(sync.end, until)))
        saved += filled
        lead -= filled
    count = len({sync.operator or sync for sync in syncs}) / len(trace.steps)
    times = {0: "less than once", 1: "once", 2: "twice"}.get(round(count), f"{count:,.0f} times")
    uploading = {kernel.operator for kernel in trace.step_kernels() if kernel.kind == "upload" and kernel.operator}
    causes = costliest((_sync_advice(sync, uploading), sync.end - sync.start) for sync in syncs)
    yield Finding(
        kind="syncs",
        title=f"The host stops for the GPU {times} a step, and the GPU then runs out of work.",
        advice=" ".join(causes[:2]),
        saved_seconds=saved / len(trace.steps),
        places=costliest((_sync_place(sync), sync.end - sync.start) for sync in syncs),
    )


def _sync_place(sync: RuntimeCall) -> str:
    if sync.operator is None or sync.operator.is_annotation:
        return f"{sync.name} at {sync.source}" if sync.source else sync.name
    return place_of(sync.operator, sync.source)


def _sync_advice(sync: RuntimeCall, uploading: set[ProfiledOperator]) -> str:
    names = {each.name for each in sync.operator.lineage()} if sync.operator else set()
    if names.intersection(_SIZED_BY_VALUES):
        return "Where a tensor's size depends on its values, as with a Boolean index, try a mask and torch.where."
    if names.intersection(_READS):
        return "Keep values that are only logged on the GPU, and read them every so many steps."
    if sync.operator in uploading:
        return "Make tensors on the GPU, or copy them from pinned memory with non_blocking=True."
    if "aten::copy_" in names:
        return "Copy results to the host later and together, unless the next kernels depend on them."
    return "Take out any synchronize() that only serves a timer."


def _tiny_kernels(trace: ProfilerTrace, gaps: Sequence[IdleGap]) -> Iterator[Finding]:
    launched = [kernel.seconds for kernel in trace.step_kernels() if kernel.kind == "compute" and not kernel.from_graph]
    tiny = sum(seconds < _TINY_SECONDS for seconds in launched) / len(trace.steps)
    if tiny < _FEWEST_TINY_KERNELS:
        return
    late = [gap for gap in gaps if gap.seconds <= _LONGEST_LAUNCH_SECONDS and _was_launched_late(gap)]
    is_compiled = any(kernel.name.startswith(("triton_poi", "triton_red", "triton_per")) for kernel in trace.kernels)
    if is_compiled:
        advice = 'Compile what is still eager. If shapes stay the same, try mode="reduce-overhead", for more memory.'
    else:
        advice = 'Launch fewer: try torch.compile, with mode="reduce-overhead" if shapes stay the same.'
    yield Finding(
        kind="tiny_kernels",
        title=(
            f"The GPU waits for the host to launch {len(launched) / len(trace.steps):,.0f} kernels, "
            f"of which {tiny:,.0f} take under {format_seconds(_TINY_SECONDS)}."
        ),
        advice=advice,
        saved_seconds=sum(gap.seconds for gap in late) / len(trace.steps),
    )


def _was_launched_late(gap: IdleGap) -> bool:
    kernel = gap.before
    return kernel is not None and kernel.launch is not None and not kernel.from_graph and kernel.launch.end > gap.start


def _host_work(trace: ProfilerTrace, gaps: Sequence[IdleGap]) -> Iterator[Finding]:
    long = [
        gap
        for gap in gaps
        if gap.seconds > _LONGEST_LAUNCH_SECONDS
        and (gap.before is None or (gap.before.launch is not None and gap.before.launch.end > gap.start))
    ]
    if not long:
        return
    long.sort(key=lambda gap: -gap.seconds)
    yield Finding(
        kind="host_work",
        title=f"The host launches nothing for up to {format_seconds(long[0].seconds)} at a time, and the GPU idles.",
        advice="Move that work out of the step, or to another process. If it is a warm-up, record later steps.",
        saved_seconds=sum(gap.seconds for gap in long) / len(trace.steps),
        places=costliest((_gap_place(gap, trace), gap.seconds) for gap in long[:8]),
    )


def _gap_place(gap: IdleGap, trace: ProfilerTrace) -> str:
    """The shortest range of the host's that fills most of the gap, or else the launch that ends it."""
    length = gap.end - gap.start
    middle = gap.start + length / 2
    filling = [
        each
        for each in trace.operators
        if each.start <= middle <= each.end
        and min(each.end, gap.end) - max(each.start, gap.start) > length / 2
        and not each.name.startswith("ProfilerStep#")
    ]
    if filling:
        return place_of(min(filling, key=lambda each: each.end - each.start))
    if gap.before is None:
        return "after the last kernel"
    operator = gap.before.operator
    return f"before {place_of(operator) if operator and not operator.is_annotation else gap.before.name[:60]}"


def _slow_rank(trace: ProfilerTrace) -> Iterator[Finding]:
    if trace.awaited_rank is None:
        return
    others = [each.breakdown for each in trace.ranks if each.rank != trace.awaited_rank]
    own = trace.breakdown
    excess = {
        "computing": own.compute - median(each.compute for each in others),
        "loading data": own.loading - median(each.loading for each in others),
        "its host": own.host - median(each.host for each in others),
    }
    cause = max(excess, key=excess.__getitem__)
    advice = {
        "computing": "Check that the ranks get equal work, and that this GPU is not throttled.",
        "loading data": "Check its share of the data, and the storage that it reads.",
        "its host": "Check for work that only this rank does, such as logging, and for other processes on its cores.",
    }
    exposed = median(each.communication for each in others) - own.communication
    more = format_seconds(excess[cause])
    yield Finding(
        kind="slow_rank",
        title=f"The others wait for rank {trace.awaited_rank}, which spends {more} more on {cause}.",
        advice=advice[cause],
        saved_seconds=min(wait_seconds(trace.ranks), exposed, sum(max(0.0, each) for each in excess.values())),
    )
