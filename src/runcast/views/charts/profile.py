"""The charts of a profile: its modules, a roofline plot and its memory over time."""

from collections import defaultdict
from collections.abc import Iterator

from runcast.base.units import format_bytes, format_count, format_seconds
from runcast.trace.counting import work_of
from runcast.trace.lifetimes import live_bytes
from runcast.trace.steps import call_at
from runcast.trace.summary import Summary, trace_of
from runcast.trace.trace import ROLES, Call, Trace
from runcast.views.charts.flame import PARAMETERS, Metric, flame_plot
from runcast.views.charts.memory import memory_plot
from runcast.views.charts.roofline import Point, roofline_plot
from runcast.views.report import Chart
from runcast.views.roofline import REFERENCE_DEVICE, Roof, reference_roof

_METRICS = (
    Metric("Time", lambda node: node.figures.seconds or 0.0, format_seconds),
    Metric("FLOPs", lambda node: node.figures.flops, format_count),
    Metric("Bytes moved", lambda node: node.figures.bytes_moved, format_bytes),
    Metric("Memory", lambda node: node.figures.memory_bytes, format_bytes),
    PARAMETERS,
)


def profile_charts(summary: Summary) -> Iterator[Chart]:
    caption = "Identical layers are folded into one. Click a module to zoom."
    yield Chart(title="Modules", caption=caption, plot=flame_plot(summary, _METRICS))
    yield _roofline(trace_of(summary))
    yield _memory_timeline(trace_of(summary))


def _roofline(trace: Trace) -> Chart:
    points = _points(trace)
    if roof := _best_seen(points):
        caption = "Measured rates. The line joins the best arithmetic and memory rates seen in this run."
    else:
        roof = reference_roof(trace.options)
        caption = f"Not measured: each operator sits at its limit on {REFERENCE_DEVICE}. Area shows time."
    return Chart(title="Roofline", caption=caption, plot=roofline_plot(points, roof), half_width=True)


def _points(trace: Trace) -> list[Point]:
    """A point for each distinct call. A call that grows while decoding is taken at its middle step."""
    runs: dict[tuple[Call | None, Call, int], list[float | None]] = defaultdict(list)
    for segment in trace.segments:
        for op in segment.ops:
            runs[op.first_call, op.call, segment.steps].append(op.seconds)
    points = []
    for (first, last, steps), times in runs.items():
        call = call_at(first or last, last, steps // 2, steps)
        work, count = work_of(call), steps * len(times)
        shapes = ", ".join(str(list(tensor.shape)) for tensor in call.inputs[:3])
        seconds = steps * sum(filter(None, times))
        moved = work.read_bytes + work.written_bytes
        points.append(Point(f"{call.name} {shapes}", work.family, count * work.flops, count * moved, seconds))
    return points


def _best_seen(points: list[Point]) -> Roof | None:
    """The highest rates that were measured, if any were."""
    timed = [point for point in points if point.seconds and point.flops and point.bytes_moved]
    if not timed:
        return None
    flops_per_second = max(point.flops / point.seconds for point in timed)
    return Roof("best seen", flops_per_second, max(point.bytes_moved / point.seconds for point in timed))


def _memory_timeline(trace: Trace) -> Chart:
    live = [live_bytes(segment) for segment in trace.segments]
    peaks = [max(map(sum, zip(*each.values(), strict=True)), default=0) for each in live]
    shown = sorted({0, peaks.index(max(peaks)), len(live) - 1})
    segments, by_segment = [trace.segments[at] for at in shown], [live[at] for at in shown]
    caption = "In use as each operator runs."
    if len(live) > 1:
        caption += " Of its steps, the first, the fullest and the last are shown."
    series = {role: [size for each in by_segment for size in each[role]] for role in ROLES}
    phases = [op.phase for segment in segments for op in segment.ops]
    return Chart(title="Memory", caption=caption, plot=memory_plot(series, phases), half_width=True)
