"""A flame chart of a model's modules, with buttons that switch between time, work and memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from runcast.base.units import format_bytes, format_count, format_seconds
from runcast.trace.summary import Summary, ancestors
from runcast.views.charts.plots import GREY, label, plot
from runcast.views.module_tree import TreeNode, module_tree
from runcast.views.report import Plot

_MOST_LEVELS = 10
_DEPTH_COLORS = ("#1f3a6e", "#264c94", "#2f5db5", "#3b6fd4", "#2b83c4", "#1f8fa8", "#1a9484", "#3c8f5a")


class _Cell(NamedTuple):
    node: TreeNode
    parent: TreeNode | None
    depth: int
    is_own: bool  # what the module does outside its children


class _Metric(NamedTuple):
    title: str
    value: Callable[[TreeNode], float]
    show: Callable[[float], str]


def flame_plot(summary: Summary, own_seconds: Mapping[str, float] | None = None) -> Plot:
    """`own_seconds` is a predicted time by module path, children not included."""
    root = module_tree(summary)
    cells = list(_cells(root, None, 0))
    views = {metric.title: _sized(cells, metric, root) for metric in _metrics(own_seconds) if metric.value(root)}
    levels = min(1 + max(cell.depth for cell in cells), _MOST_LEVELS)
    buttons = [
        {"label": title, "method": "restyle", "args": [{key: [column] for key, column in view.items()}]}
        for title, view in views.items()
    ]
    layout = {
        "updatemenus": [{"buttons": buttons}],
        "uniformtext": {"minsize": 11, "mode": "hide"},
        "margin": {"l": 0, "r": 0, "t": 0, "b": 0},
    }
    return plot([_icicle(cells, levels) | next(iter(views.values()), {})], layout, height=40 * levels)


def _metrics(own_seconds: Mapping[str, float] | None) -> list[_Metric]:
    predicted: dict[str, float] = defaultdict(float)
    for path, seconds in (own_seconds or {}).items():
        for ancestor in ancestors(path):
            predicted[ancestor] += seconds

    def seconds_of(node: TreeNode) -> float:
        return sum(predicted[path] for path in node.paths) if own_seconds else node.figures.seconds or 0.0

    return [
        _Metric("Time", seconds_of, format_seconds),
        _Metric("FLOPs", lambda node: node.figures.flops, format_count),
        _Metric("Bytes moved", lambda node: node.figures.bytes_moved, format_bytes),
        _Metric("Memory", lambda node: node.figures.memory_bytes, format_bytes),
        _Metric("Parameters", lambda node: node.figures.params, format_count),
    ]


def _sized(cells: Sequence[_Cell], metric: _Metric, root: TreeNode) -> dict[str, Any]:
    """The cells' widths and texts under one metric."""
    widths, texts = [], []
    for cell in cells:
        size = metric.value(cell.node)
        if cell.is_own:
            size = max(size - sum(map(metric.value, cell.node.children)), 0)
        # A cell with children has no width but theirs, so that rounding can never make them wider than it.
        widths.append(float(size) if cell.is_own or not cell.node.children else 0)
        texts.append(f"{metric.show(size)} · {size / metric.value(root):.0%}")
    return {"values": widths, "text": texts}


def _icicle(cells: Sequence[_Cell], levels: int) -> dict[str, Any]:
    return {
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
            "colors": [GREY if cell.is_own else _DEPTH_COLORS[cell.depth % len(_DEPTH_COLORS)] for cell in cells],
            "line": {"color": "#fff", "width": 1},
        },
        "tiling": {"orientation": "v"},
        "leaf": {"opacity": 1},
        "sort": False,
    }


def _described(node: TreeNode) -> str:
    others = f" and {len(node.paths) - 1} like it" if len(node.paths) > 1 else ""
    return f"{node.paths[0] or 'the model'} ({node.class_name}){others}"


def _cells(node: TreeNode, parent: TreeNode | None, depth: int) -> Iterator[_Cell]:
    yield _Cell(node, parent, depth, is_own=False)
    for child in node.children:
        yield from _cells(child, node, depth + 1)
    if node.children:
        yield _Cell(node, node, depth + 1, is_own=True)
