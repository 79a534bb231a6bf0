"""A timeline of the memory in use, by role."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from runcast.base.units import format_bytes
from runcast.views.charts import plots
from runcast.views.profile_figures import ROLE_NAMES
from runcast.views.report import Plot

ROLE_COLORS = {
    "weight": plots.BLUE,
    "buffer": plots.CYAN,
    "optimizer": plots.PURPLE,
    "gradient": plots.GREEN,
    "input": plots.GREY,
    "kv_cache": plots.RED,
    "activation": plots.ORANGE,
}

_MOST_SAMPLES = 600
_MOST_PHASE_RULES = 8
_UNIT_BYTES = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}

Marks = list[dict[str, Any]]


def memory_plot(
    live_bytes: Mapping[str, Sequence[float]], phases: Sequence[str] = (), capacity_bytes: float | None = None
) -> Plot:
    """`live_bytes` has, by role, the memory in use at each operator, and `phases` each operator's phase."""
    series = {role: live_bytes[role] for role in ROLE_NAMES if any(live_bytes.get(role, ()))}
    totals = [sum(column) for column in zip(*series.values(), strict=True)]
    samples, peak = _fullest_moments(totals), max(totals, default=0)
    unit = next((unit for unit, size in _UNIT_BYTES.items() if peak >= size), "B")
    scale = _UNIT_BYTES.get(unit, 1)
    moments = [*samples, len(totals)]
    traces = [
        {
            "name": ROLE_NAMES[role],
            "x": moments,
            "y": [float(sizes[sample]) / scale for sample in (*samples, samples[-1])],
            "stackgroup": "memory",
            "mode": "lines",
            "line": {"width": 0, "shape": "hv", "color": ROLE_COLORS[role]},
            "fillcolor": ROLE_COLORS[role],
            "showlegend": bool(max(sizes) > peak / 200),
            "hovertemplate": f"{ROLE_NAMES[role]}: %{{y:.3~f}} {unit}<extra></extra>",
        }
        for role, sizes in series.items()
    ]
    if totals:
        traces.append(_peak_mark(totals.index(peak), peak, scale))
    rules, annotations = _phase_marks(phases)
    top = peak
    if capacity_bytes is not None and capacity_bytes < 4 * peak:
        top, level = max(peak, capacity_bytes), capacity_bytes / scale
        rules.append(plots.horizontal_rule(level))
        place = {"xref": "paper", "x": 0, "y": level, "yanchor": "bottom", "showarrow": False}
        annotations.append({"text": f"capacity {format_bytes(capacity_bytes)}", **place})
    layout = {
        "xaxis": {
            "title": {"text": "Operators, in order"},
            "showgrid": False,
            "name": "Operator",
            "range": [0, len(totals)],
        },
        "yaxis": {"title": {"text": unit}, "range": [0, 1.22 * top / scale]},
        "legend": {"traceorder": "normal"},
        "showlegend": True,
        "hovermode": "x unified",
        "shapes": rules,
        "annotations": annotations,
    }
    return plots.plot(traces, layout)


def _peak_mark(moment: int, peak_bytes: float, scale: int) -> dict[str, Any]:
    """A peak may last for one operator, which is too thin to see."""
    return {
        "name": f"peak, {format_bytes(peak_bytes)}",
        "x": [moment],
        "y": [peak_bytes / scale],
        "mode": "markers",
        "marker": {"color": plots.INK, "symbol": "diamond", "size": 8},
        "cliponaxis": False,
        "hoverinfo": "skip",
    }


def _fullest_moments(totals: Sequence[float]) -> list[int]:
    """A long timeline is thinned to the fullest moment of each stretch, so that the peak survives."""
    stride = max(1, math.ceil(len(totals) / _MOST_SAMPLES))
    stretches = (range(start, min(start + stride, len(totals))) for start in range(0, len(totals), stride))
    return [max(stretch, key=totals.__getitem__) for stretch in stretches]


def _phase_marks(phases: Sequence[str]) -> tuple[Marks, Marks]:
    """The rules between phases, and the names of those that are wide enough for one."""
    rules: Marks = []
    names: Marks = []
    start = 0
    for phase, run in groupby(phases):
        end = start + len(list(run))
        if start and len(rules) < _MOST_PHASE_RULES:
            rules.append(plots.vertical_rule(start))
        if end - start > len(phases) / 12:
            names.append({"text": phase, "x": (start + end) / 2, "yref": "paper", "y": 1, "showarrow": False})
        start = end
    return rules, names
