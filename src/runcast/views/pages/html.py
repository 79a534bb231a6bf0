"""The one way to make a page: escaped templates and charts, in a file that needs no network."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import plotly.io
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from runcast.base import units

# Told apart under the common kinds of colour blindness, and dark enough for white labels.
COLORS = ("#3b6fd4", "#d9730d", "#1a9c84", "#9a5bc9", "#cf4a6b", "#8a7a1e", "#2b93b8", "#7b8594")

_AXIS: dict[str, Any] = {"gridcolor": "#e9ecf1", "linecolor": "#c9ced8", "zeroline": False, "automargin": True}
_AXIS |= {"ticklabelstandoff": 4, "title": {"font": {"size": 13, "color": "#5c6678"}, "standoff": 10}}
_STYLE = {
    "font": {"family": "system-ui, sans-serif", "size": 13, "color": "#1d2433"},
    "colorway": COLORS,
    "paper_bgcolor": "#fff",
    "plot_bgcolor": "#fff",
    "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
    "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    "hoverlabel": {"align": "left", "namelength": 0},
    "xaxis": _AXIS,
    "yaxis": _AXIS,
}


@dataclass(frozen=True, slots=True)
class Section:
    """A card of a page. Plain strings are escaped; `chart`, `table` and `render` give markup."""

    title: str
    body: Markup
    caption: str = ""
    half_width: bool = False


class Page(str):
    """A whole file, which keeps what it was made from, so that the server can show that in a frame of its own."""

    contents: dict[str, Any]


@cache
def environment() -> Environment:
    """Templates in report/templates. For a folder of your own, use `environment().overlay(loader=...)`."""
    result = Environment(
        loader=PackageLoader("runcast.views"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    result.filters |= {"seconds": units.format_seconds, "bytes": units.format_bytes, "count": units.format_count}
    result.globals["plotly_script"] = lambda: Markup(get_plotlyjs())
    return result


def render(template: str, **values: Any) -> Markup:
    return Markup(environment().get_template(template).render(**values))


def label(text: object) -> str:
    """Users' text for a chart. Plotly reads tags in every name, tick and hover text, and %{...} in hover templates."""
    return html.escape(str(text), quote=False).replace("%{", "%&#123;")


def chart(traces: Sequence[dict[str, Any]], layout: dict[str, Any] | None = None, *, height: int = 340) -> Markup:
    """A plotly chart from plain dicts. Pass users' text through `label`."""
    figure = {"data": list(traces), "layout": {"template": {"layout": _STYLE}, "height": height, **(layout or {})}}
    # An attribute holds the data, so that nothing in it is ever parsed as script.
    return Markup('<div class="chart" style="height:{}px" data-figure="{}"></div>').format(
        height, plotly.io.json.to_json_plotly(figure)
    )


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> Markup:
    """A header that starts with ">" marks a right-aligned column, as in the terminal."""
    return render("table.html", headers=headers, rows=rows)


def page(
    title: str,
    sections: Sequence[Section],
    *,
    subtitle: str = "",
    figures: Sequence[tuple[str, str]] = (),
    notes: Sequence[str] = (),
) -> str:
    """`figures` are the headline (name, value) pairs."""
    contents = {"title": title, "subtitle": subtitle, "figures": figures, "notes": notes, "sections": sections}
    result = Page(render("report.html", **contents))
    result.contents = contents
    return result
