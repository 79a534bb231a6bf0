"""The three views of a workload: a module flame chart, a roofline plot and a memory timeline."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from markupsafe import Markup

from runcast.base.units import format_bytes, format_count, format_seconds
from runcast.trace.summary import Summary, ancestors
from runcast.views.module_tree import TreeNode, module_tree
from runcast.views.pages.html import COLORS, chart, label
from runcast.views.profile_figures import ROLE_NAMES, format_rate
from runcast.views.roofline import Roof

_MOST_SAMPLES = 600
_MOST_LEVELS = 10
_DEPTH_COLORS = ("#1f3a6e", "#264c94", "#2f5db5", "#3b6fd4", "#2b83c4", "#1f8fa8", "#1a9484", "#3c8f5a")
_FAMILY_COLORS = dict(zip(("matmul", "convolution", "attention", "recurrent"), COLORS, strict=False))
_ROLE_COLORS = dict(zip(ROLE_NAMES, (COLORS[index] for index in (0, 6, 3, 2, 7, 4, 1)), strict=True))


@dataclass(frozen=True, slots=True)
class Point:
    """All the runs of one operator on one shape. Without a time, it is drawn at the roof."""

    name: str
    family: str
    flops: float
    bytes_moved: float
    seconds: float | None = None


class _Cell(NamedTuple):
    node: TreeNode
    parent: TreeNode | None
    depth: int
    is_own: bool  # what the module does outside its children


def flame_chart(summary: Summary, own_seconds: Mapping[str, float] | None = None) -> Markup:
    """`own_seconds` is a predicted time by module path, children not included. Buttons switch between figures."""
    root = module_tree(summary)
    cells = list(_cells(root, None, 0))
    predicted: dict[str, float] = defaultdict(float)
    for path, seconds in (own_seconds or {}).items():
        for ancestor in ancestors(path):
            predicted[ancestor] += seconds

    def seconds_of(node: TreeNode) -> float:
        return sum(predicted[path] for path in node.paths) if own_seconds else node.figures.seconds or 0.0

    metrics: dict[str, tuple[Callable[[TreeNode], float], Callable[[float], str]]] = {
        "Time": (seconds_of, format_seconds),
        "FLOPs": (lambda node: node.figures.flops, format_count),
        "Bytes moved": (lambda node: node.figures.bytes_moved, format_bytes),
        "Memory": (lambda node: node.figures.memory_bytes, format_bytes),
        "Parameters": (lambda node: node.figures.params, format_count),
    }

    def size(cell: _Cell, value: Callable[[TreeNode], float]) -> float:
        whole = value(cell.node)
        return max(whole - sum(map(value, cell.node.children)), 0) if cell.is_own else whole

    # A cell with children has no width but theirs, so that rounding can never make them wider than it.
    views = {
        title: {
            "values": [float(size(cell, value)) if cell.is_own or not cell.node.children else 0 for cell in cells],
            "text": [f"{show(size(cell, value))} · {size(cell, value) / value(root):.0%}" for cell in cells],
        }
        for title, (value, show) in metrics.items()
        if value(root)
    }
    levels = min(1 + max(cell.depth for cell in cells), _MOST_LEVELS)
    trace = {
        "type": "icicle",
        "maxdepth": levels,
        "ids": [f"{cell.is_own:d}/{cell.node.paths[0]}" for cell in cells],
        "parents": [f"0/{cell.parent.paths[0]}" if cell.parent else "" for cell in cells],
        "labels": ["own operators" if cell.is_own else label(cell.node.title) for cell in cells],
        "hovertext": [label(_described(cell.node)) for cell in cells],
        "hovertemplate": "<b>%{label}</b><br>%{hovertext}<br>%{text}<extra></extra>",
        "texttemplate": "<b>%{label}</b><br>%{text}",
        "textposition": "middle left",
        "textfont": {"color": "#fff", "size": 12},
        "marker": {
            "colors": [COLORS[-1] if cell.is_own else _DEPTH_COLORS[cell.depth % len(_DEPTH_COLORS)] for cell in cells],
            "line": {"color": "#fff", "width": 1},
        },
        "tiling": {"orientation": "v"},
        "leaf": {"opacity": 1},
        "sort": False,
        **next(iter(views.values()), {}),
    }
    buttons = [
        {"label": title, "method": "restyle", "args": [{key: [column] for key, column in view.items()}]}
        for title, view in views.items()
    ]
    layout = {
        "updatemenus": [{"buttons": buttons}],
        "uniformtext": {"minsize": 11, "mode": "hide"},
        "margin": {"l": 0, "r": 0, "t": 0, "b": 0},
    }
    return chart([trace], layout, height=40 * levels)


def _described(node: TreeNode) -> str:
    others = f" and {len(node.paths) - 1} like it" if len(node.paths) > 1 else ""
    return f"{node.paths[0] or 'the model'} ({node.class_name}){others}"


def _cells(node: TreeNode, parent: TreeNode | None, depth: int) -> Iterator[_Cell]:
    yield _Cell(node, parent, depth, is_own=False)
    for child in node.children:
        yield from _cells(child, node, depth + 1)
    if node.children:
        yield _Cell(node, node, depth + 1, is_own=True)


def roofline_chart(points: Iterable[Point], roof: Roof) -> Markup:
    """A marker's area is its share of the time. Operators with next to no arithmetic or time are left out."""
    timed = [
        (point, point.seconds or roof.seconds(point.flops, point.bytes_moved))
        for point in points
        if point.flops and point.bytes_moved
    ]
    all_seconds = sum(seconds for _, seconds in timed)
    timed = sorted(timed, key=lambda pair: -pair[1])[:_MOST_SAMPLES]
    # Trifles, and copies with a stray addition, would stretch the axes until the rest was one blot.
    timed = [pair for pair in timed if pair[1] > all_seconds / 2000 and pair[0].flops > pair[0].bytes_moved / 100]
    ridge = roof.flops_per_second / roof.bytes_per_second
    intensities = [ridge, *(point.flops / point.bytes_moved for point, _ in timed)]
    ends = [min(intensities) / 2, ridge, max(intensities) * 3]
    traces: list[dict[str, Any]] = [
        {
            "name": label(roof.name),
            "x": ends,
            "y": [min(roof.flops_per_second, x * roof.bytes_per_second) for x in ends],
            "mode": "lines",
            "line": {"color": "#1d2433", "width": 1.5},
            "hoverinfo": "skip",
        }
    ]
    for family in (*_FAMILY_COLORS, "other"):
        own = [pair for pair in timed if (pair[0].family if pair[0].family in _FAMILY_COLORS else "other") == family]
        if own:
            sizes = [6 + 44 * math.sqrt(seconds / all_seconds) for _, seconds in own]
            traces.append(
                {
                    "name": family,
                    "x": [point.flops / point.bytes_moved for point, _ in own],
                    "y": [point.flops / seconds for point, seconds in own],
                    "text": [
                        f"{label(point.name)}<br>{format_seconds(seconds)}, {format_rate(point.flops / seconds)}"
                        for point, seconds in own
                    ],
                    "mode": "markers",
                    "marker": {"size": sizes, "color": _FAMILY_COLORS.get(family, COLORS[-1]), "opacity": 0.65},
                    "hoverinfo": "text",
                }
            )
    layout = {
        "xaxis": {"type": "log", "dtick": 1, "title": {"text": "FLOPs per byte moved"}},
        "yaxis": {"type": "log", "dtick": 1, "tickformat": "~s", "title": {"text": "FLOP/s"}},
        "legend": {"itemsizing": "constant"},
    }
    return chart(traces, layout)


def memory_chart(
    live_bytes: Mapping[str, Sequence[float]], phases: Sequence[str] = (), capacity_bytes: float | None = None
) -> Markup:
    """`live_bytes` has, by role, the memory in use at each operator, and `phases` each operator's phase."""
    series = {role: live_bytes[role] for role in (*ROLE_NAMES, *live_bytes) if any(live_bytes.get(role, ()))}
    totals = [sum(column) for column in zip(*series.values(), strict=True)]
    # Each stretch is stood for by its fullest moment, so that the peak survives.
    stride = max(1, math.ceil(len(totals) / _MOST_SAMPLES))
    stretches = (range(start, min(start + stride, len(totals))) for start in range(0, len(totals), stride))
    samples = [max(stretch, key=totals.__getitem__) for stretch in stretches]
    peak = max(totals, default=0)
    scale, unit = next(((2**p, u) for p, u in ((30, "GiB"), (20, "MiB"), (10, "KiB")) if peak >= 2**p), (1, "B"))
    traces = []
    for index, (role, sizes) in enumerate(series.items()):
        color, name = _ROLE_COLORS.get(role, COLORS[index % len(COLORS)]), label(ROLE_NAMES.get(role, role))
        traces.append(
            {
                "name": name,
                "x": [*samples, len(totals)],
                "y": [float(sizes[sample]) / scale for sample in (*samples, samples[-1])],
                "stackgroup": "memory",
                "mode": "lines",
                "line": {"width": 0, "shape": "hv", "color": color},
                "fillcolor": color,
                "showlegend": bool(max(sizes) > peak / 200),
                "hovertemplate": f"{name}: %{{y:.3~f}} {unit}<extra></extra>",
            }
        )
    shapes: list[dict[str, Any]] = []
    annotations, start = [], 0
    rule = {"type": "line", "line": {"color": "#1d2433", "width": 1, "dash": "dot"}}
    for phase, run in groupby(phases):
        end = start + len(list(run))
        if start and len(shapes) < 8:
            shapes.append({**rule, "x0": start, "x1": start, "yref": "paper", "y0": 0, "y1": 1})
        if end - start > len(phases) / 12:
            annotations.append({"text": phase, "x": (start + end) / 2, "yref": "paper", "y": 1, "showarrow": False})
        start = end
    top = peak
    if capacity_bytes is not None and capacity_bytes < 4 * peak:
        top, level = max(peak, capacity_bytes), capacity_bytes / scale
        shapes.append({**rule, "xref": "paper", "x0": 0, "x1": 1, "y0": level, "y1": level})
        place = {"xref": "paper", "x": 0, "y": level, "yanchor": "top", "showarrow": False}
        annotations.append({"text": f"capacity {format_bytes(capacity_bytes)}", **place})
    layout = {
        "xaxis": {"title": {"text": "Operators, in order"}, "showgrid": False},
        "yaxis": {"title": {"text": unit}, "range": [0, 1.12 * top / scale]},
        "legend": {"traceorder": "normal"},
        "showlegend": True,
        "hovermode": "x unified",
        "shapes": shapes,
        "annotations": annotations,
    }
    return chart(traces, layout)
