"""The charts of `explain`: where the step goes, and the measured operators under the GPU's roof."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from runcast.base.units import format_seconds
from runcast.hardware.catalogue import all_devices
from runcast.jobs.explaining.operator_times import OperatorTime
from runcast.jobs.explaining.result import Explanation
from runcast.views.charts.plots import BLUE, GREEN, GREY, ORANGE, plot
from runcast.views.charts.roofline import Point, roofline_plot
from runcast.views.explanation_text import PARTS, shapes_text, short_name
from runcast.views.report import Chart
from runcast.views.roofline import Roof

_COLORS = {"compute": BLUE, "communication": ORANGE, "loading": GREEN, "host": GREY}
_MOST_BARS = 32


def breakdown_chart(explanation: Explanation) -> Chart:
    ranks = sorted(explanation.ranks, key=lambda each: each.collective_seconds)[:_MOST_BARS]
    rows = {f"rank {each.rank}": each.breakdown_seconds for each in sorted(ranks, key=lambda each: each.rank)}
    rows = rows or {"step": explanation.breakdown_seconds}
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": list(rows),
            "x": [row[part] * 1e3 for row in rows.values()],
            "marker": {"color": _COLORS[part]},
            "hovertext": [f"{name}: {format_seconds(row[part])}" for row in rows.values()],
            "hoverinfo": "text",
        }
        for part, name in PARTS.items()
    ]
    layout = {
        "barmode": "stack",
        "showlegend": False,
        "xaxis": {"title": {"text": "Milliseconds"}},
        "yaxis": {"autorange": "reversed", "type": "category", "visible": len(rows) > 1, "name": "Of"},
    }
    return Chart(
        title="The step of each rank" if ranks else "The mean step",
        caption=f"The {_MOST_BARS} ranks that wait least." if len(explanation.ranks) > _MOST_BARS else "",
        plot=plot(bars, layout, height=(70 if ranks else 90) + 28 * len(rows)),
        legend={name: _COLORS[part] for part, name in PARTS.items()},
        half_width=True,
    )


def roofline_charts(explanation: Explanation) -> Iterator[Chart]:
    """There is none without shapes, since a kernel's name does not give its work."""
    counted = [each for each in explanation.operators if each.flops and each.moved_bytes and each.seconds]
    if not counted:
        return
    points = [
        Point(
            f"{short_name(each.name)} {shapes_text(each)}",
            each.family,
            each.flops or 0,
            each.moved_bytes or 0,
            each.seconds,
        )
        for each in counted
    ]
    roof = _datasheet_roof(explanation, counted)
    if roof is None:
        roof = Roof(
            "the best rates in this trace",
            max(point.flops / point.seconds for point in points),
            max(point.bytes_moved / point.seconds for point in points),
        )
    share = sum(each.seconds for each in counted) / explanation.kernel_seconds
    caption = f"Measured rates of the operators with known work, which take {share:.0%} of the kernels' time."
    yield Chart(title="Roofline", caption=f"{caption} Area shows time.", plot=roofline_plot(points, roof))


def _datasheet_roof(explanation: Explanation, operators: Sequence[OperatorTime]) -> Roof | None:
    """In the type that does most of the arithmetic."""
    device = next((each for each in all_devices() if each.name == explanation.device), None)
    if device is None or not device.memory_bytes_per_second:
        return None
    flops: dict[str, float] = defaultdict(float)
    for each in operators:
        flops[each.dtype if each.dtype and each.dtype in device.flops_per_second else "fp32"] += each.flops or 0
    dtype = max(flops, key=flops.__getitem__)
    peak = device.flops_per_second.get(f"{dtype}_matrix") or device.flops_per_second.get(dtype)
    return Roof(f"{device.name} {dtype} peak", peak, device.memory_bytes_per_second) if peak else None
