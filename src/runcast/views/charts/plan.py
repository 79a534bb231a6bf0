"""A plan's chart of cost against time."""

from collections.abc import Sequence
from typing import Any

from runcast.jobs.planning.result import Tradeoff, TradeoffPoint
from runcast.views.charts.plots import COLORS, INK, PALE, RED, fitted_axis, label, plot, vertical_rule, wrapped_label
from runcast.views.report import Chart


def tradeoff_chart(tradeoff: Tradeoff, devices: Sequence[str]) -> Chart:
    """The first of `devices` get colours of their own."""
    colors = dict(zip(devices, COLORS[:-1], strict=False))
    met = [each for each in tradeoff.points if each.meets_limits]
    missed = [each for each in tradeoff.points if not each.meets_limits]
    others = [each for each in met if each.device not in colors]
    markers = [
        _markers(tradeoff, "misses a limit", missed, color=PALE, symbol="circle-open"),
        _markers(tradeoff, "other devices", others, color=PALE, size=6),
    ]
    for device, color in colors.items():
        markers.append(_markers(tradeoff, device, [each for each in met if each.device == device], color=color))
    frontier = {
        "name": "Pareto front",
        "x": [each.time for each in tradeoff.frontier],
        "y": [each.cost for each in tradeoff.frontier],
        "mode": "lines",
        "line": {"color": INK, "width": 1.5, "shape": "hv"},
        "hoverinfo": "skip",
    }
    layout = {
        "xaxis": fitted_axis(tradeoff.time_title, [each.time for each in tradeoff.points]),
        "yaxis": fitted_axis(tradeoff.cost_title, [each.cost for each in tradeoff.points]),
        "shapes": [vertical_rule(tradeoff.time_limit, RED)] if tradeoff.time_limit else [],
    }
    return Chart(
        title="Cost against time",
        caption="Each point is a configuration that fits in memory. Nothing beats the line in both respects.",
        plot=plot([*(each for each in markers if each["x"]), frontier], layout, height=460),
    )


def _markers(tradeoff: Tradeoff, name: str, points: Sequence[TradeoffPoint], **marker: Any) -> dict[str, Any]:
    figures = f"{tradeoff.time_title}: %{{x:.3~r}}<br>{tradeoff.cost_title}: %{{y:,.3~r}}"
    return {
        "name": wrapped_label(name),
        "x": [each.time for each in points],
        "y": [each.cost for each in points],
        "text": [label(each.description) for each in points],
        "mode": "markers",
        "marker": {"size": 8, **marker},
        "hovertemplate": f"%{{text}}<br>{figures}<extra></extra>",
    }
