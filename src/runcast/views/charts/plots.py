"""What all charts share: their colours, their style and safe labels."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any

from runcast.views.report import Plot

# Told apart under the common kinds of colour blindness, and dark enough for white labels.
COLORS = ("#3b6fd4", "#d9730d", "#1a9c84", "#9a5bc9", "#cf4a6b", "#8a7a1e", "#2b93b8", "#7b8594")
BLUE, ORANGE, GREEN, PURPLE, RED, OLIVE, CYAN, GREY = COLORS
INK = "#1d2433"
PALE = "#c9ced8"
LINE_BREAK = "<br >"  # inside a name, as opposed to one between two facts

_AXIS = {
    "gridcolor": "#e9ecf1",
    "linecolor": "#c9ced8",
    "zeroline": False,
    "automargin": True,
    "ticklabelstandoff": 4,
    "title": {"font": {"size": 13, "color": "#5c6678"}, "standoff": 10},
}
_STYLE = {
    "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
    "colorway": COLORS,
    "paper_bgcolor": "#fff",
    "plot_bgcolor": "#fff",
    "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
    "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    "hoverlabel": {"align": "left", "namelength": 0},
    "xaxis": _AXIS | {"tickangle": 0},
    "yaxis": _AXIS,
}


def plot(
    traces: Sequence[dict[str, Any]],
    layout: dict[str, Any] | None = None,
    *,
    height: int = 340,
    is_listed: bool = False,
) -> Plot:
    """A plotly figure in the product's style. Pass users' text through `label`.

    A page adds a table of its points, unless it `is_listed` in one already. A plot without traces is not shown.
    """
    layout = {"template": {"layout": _STYLE}, "height": height, **(layout or {})}
    return {"data": list(traces), "layout": layout, "is_listed": is_listed}


def label(text: object) -> str:
    """Users' text for a chart. Plotly reads tags in every name, tick and hover text, and %{...} in hover templates."""
    return html.escape(str(text), quote=False).replace("%{", "%&#123;")


def wrapped_label(text: str, width: int = 24) -> str:
    """A name for a legend or an axis, in lines of `width` characters, so that it fits on a phone."""
    return LINE_BREAK.join(map(label, textwrap.wrap(text, width, drop_whitespace=False)))


def fitted_axis(title: str, values: Sequence[float]) -> dict[str, Any]:
    """An axis that is logarithmic only for a wide range, since a narrow one would have too few ticks."""
    scale = {"type": "log", "dtick": "D2"} if values and max(values) > 10 * min(values) else {}
    return {"title": {"text": title}, "tickformat": ",~r", **scale}


def vertical_rule(x: float, color: str = INK) -> dict[str, Any]:
    """A dotted line over the whole height, for a layout's `shapes`."""
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": _dotted(color)}


def horizontal_rule(y: float, color: str = INK) -> dict[str, Any]:
    """A dotted line over the whole width, for a layout's `shapes`."""
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": _dotted(color)}


def _dotted(color: str) -> dict[str, Any]:
    return {"color": color, "width": 1, "dash": "dot"}
