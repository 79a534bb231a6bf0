"""A flame chart of a model's modules, with buttons that switch between time, work and memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from runcast.base.units import format_count
from runcast.trace.blocks import across_blocks
from runcast.trace.summary import Summary, ancestors
from runcast.views.charts.plots import GREY, label, plot
from runcast.views.module_tree import TreeNode, module_tree
from runcast.views.report import Plot
from runcast.views.wording import share_text

_MOST_LEVELS = 10
_DEPTH_COLORS = ("#1f3a6e", "#264c94", "#2f5db5", "#3b6fd4", "#2b83c4", "#1f8fa8", "#1a9484", "#3c8f5a")
_WAITING_ID, _WAITING_COLOR = "waiting", "#566070"


class _Cell(NamedTuple):
    node: TreeNode
    parent: TreeNode | None
    depth: int
    is_own: bool  # what the module does outside its children


class Metric(NamedTuple):
    title: str
    value: Callable[[TreeNode], float]  # with the module's children
    show: Callable[[float], str]
    waiting: float = 0.0  # the part of the whole that is in no module


PARAMETERS = Metric("Parameters", lambda node: node.figures.params, format_count)


def summed(own_values: Mapping[str, float]) -> Callable[[TreeNode], float]:
    """A metric's `value`, from what each module has without its children, by path."""
    totals: dict[str, float] = defaultdict(float)
    for path, value in own_values.items():
        for ancestor in ancestors(path):
            totals[ancestor] += value
    return lambda node: sum(totals[path] for path in node.paths)


def flame_plot(summary: Summary, metrics: Sequence[Metric]) -> Plot:
    """A metric that is zero for the whole model gets no button."""
    root = module_tree(summary)
    cells = list(_cells(root, None, 0))
    has_waiting = any(metric.waiting for metric in metrics)
    views = {metric.title: _sized(cells, metric, has_waiting) for metric in metrics if metric.value(root)}
    deepest = max(cell.depth for cell in cells)
    levels = min(1 + (max(deepest, 1) if has_waiting else deepest), _MOST_LEVELS)
    buttons = [
        {"label": title, "method": "restyle", "args": [{key: [column] for key, column in view.items()}]}
        for title, view in views.items()
    ]
    layout = {
        "updatemenus": [{"buttons": buttons}],
        "uniformtext": {"minsize": 11, "mode": "hide"},
        "margin": {"l": 0, "r": 0, "t": 0, "b": 0},
    }
    icicle = _icicle(cells, levels)
    if has_waiting:
        _add_waiting(icicle)
    return plot([icicle | next(iter(views.values()), {})], layout, height=40 * levels)


def _sized(cells: Sequence[_Cell], metric: Metric, has_waiting: bool) -> dict[str, Any]:
    """The cells' widths and texts under one metric. The first cell is the whole."""
    whole = metric.value(cells[0].node) + metric.waiting
    widths, sizes = [], []
    for cell in cells:
        size = metric.value(cell.node)
        if cell.is_own:
            size = max(size - sum(map(metric.value, cell.node.children)), 0)
        # A cell with children has no width but theirs, so that rounding can never make them wider than it.
        widths.append(float(size) if cell.is_own or not cell.node.children else 0)
        sizes.append(size)
    sizes[0] = whole
    if has_waiting:
        widths.append(metric.waiting)
        sizes.append(metric.waiting)
    return {"values": widths, "text": [f"{metric.show(size)} · {share_text(size / whole)}" for size in sizes]}


def _add_waiting(icicle: dict[str, Any]) -> None:
    icicle["parents"].append(icicle["ids"][0])
    icicle["ids"].append(_WAITING_ID)
    icicle["labels"].append("waiting")
    icicle["hovertext"].append("waiting for the host or for other devices")
    icicle["marker"]["colors"].append(_WAITING_COLOR)


def _icicle(cells: Sequence[_Cell], levels: int) -> dict[str, Any]:
    return {
        "type": "icicle",
        "maxdepth": levels,
        "ids": [f"{cell.is_own:d}/{cell.node.paths[0]}" for cell in cells],
        "parents": [f"0/{cell.parent.paths[0]}" if cell.parent else "" for cell in cells],
        "labels": ["own operators" if cell.is_own else label(cell.node.title) for cell in cells],
        "hovertext": [label(_described(cell)) for cell in cells],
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


def _described(cell: _Cell) -> str:
    node = cell.node
    name = node.paths[0] or "the model"
    if len(node.paths) > 1:
        name = f"{across_blocks(name)}, {len(node.paths)} of them"
    return f"{name}, own operators" if cell.is_own else f"{name} ({node.class_name})"


def _cells(node: TreeNode, parent: TreeNode | None, depth: int) -> Iterator[_Cell]:
    yield _Cell(node, parent, depth, is_own=False)
    for child in node.children:
        yield from _cells(child, node, depth + 1)
    if node.children:
        yield _Cell(node, node, depth + 1, is_own=True)
