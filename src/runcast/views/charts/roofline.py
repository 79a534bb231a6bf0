"""A roofline plot: each operator's rate against its arithmetic intensity."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runcast.base.units import format_seconds
from runcast.views.charts.plots import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, label, plot, wrapped_label
from runcast.views.profile_figures import format_rate
from runcast.views.report import Plot
from runcast.views.roofline import Roof

_MOST_POINTS = 600
_FAMILY_COLORS = {"matmul": BLUE, "convolution": ORANGE, "attention": GREEN, "recurrent": PURPLE, "other": GREY}


@dataclass(frozen=True, slots=True)
class Point:
    """All the runs of one operator on one shape. Without a time, it is drawn at the roof."""

    name: str
    family: str
    flops: float
    bytes_moved: float
    seconds: float = 0.0

    @property
    def intensity(self) -> float:
        return self.flops / self.bytes_moved


def roofline_plot(points: Iterable[Point], roof: Roof) -> Plot:
    """A marker's area is its share of the time. Operators with next to no arithmetic or time are left out."""
    timed = [
        replace(
            point,
            family=point.family if point.family in _FAMILY_COLORS else "other",
            seconds=point.seconds or roof.seconds(point.flops, point.bytes_moved),
        )
        for point in points
        if point.flops and point.bytes_moved
    ]
    all_seconds = sum(point.seconds for point in timed)
    slowest = sorted(timed, key=lambda point: -point.seconds)[:_MOST_POINTS]
    # Trifles, and copies with a stray addition, would stretch the axes until the rest was one blot.
    shown = [point for point in slowest if point.seconds > all_seconds / 2000 and point.intensity > 0.01]
    traces = [_roof_line(roof, shown)]
    for family in _FAMILY_COLORS:
        if members := [point for point in shown if point.family == family]:
            traces.append(_markers(family, members, all_seconds))
    layout = {
        "xaxis": {"type": "log", "dtick": 1, "title": {"text": "FLOPs per byte moved"}},
        "yaxis": {"type": "log", "dtick": 1, "tickformat": "~s", "title": {"text": "FLOP/s"}},
        "legend": {"itemsizing": "constant"},
    }
    return plot(traces, layout)


def _roof_line(roof: Roof, points: Sequence[Point]) -> dict[str, Any]:
    ridge = roof.flops_per_second / roof.bytes_per_second
    intensities = [ridge, *(point.intensity for point in points)]
    corners = [min(intensities) / 2, ridge, max(intensities) * 3]
    return {
        "name": wrapped_label(roof.name),
        "x": corners,
        "y": [min(roof.flops_per_second, intensity * roof.bytes_per_second) for intensity in corners],
        "mode": "lines",
        "line": {"color": INK, "width": 1.5},
        "hoverinfo": "skip",
    }


def _markers(family: str, points: Sequence[Point], all_seconds: float) -> dict[str, Any]:
    sizes = [6 + 44 * math.sqrt(point.seconds / all_seconds) for point in points]
    return {
        "name": family,
        "x": [point.intensity for point in points],
        "y": [point.flops / point.seconds for point in points],
        "text": [
            f"{label(point.name)}<br>{format_seconds(point.seconds)}, {format_rate(point.flops / point.seconds)}"
            for point in points
        ],
        "mode": "markers",
        "marker": {"size": sizes, "color": _FAMILY_COLORS[family], "opacity": 0.65},
        "hoverinfo": "text",
    }
