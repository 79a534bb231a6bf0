"""The points of a chart as a table. It is read from the plot itself, so the two cannot differ."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runcast.views.charts.plots import LINE_BREAK
from runcast.views.report import Plot, Table, table

Trace = Mapping[str, Any]


def points_table(plot: Plot) -> Table | None:
    """None for a plot whose page lists its points in a better way. Guides that take no hover are no points."""
    if plot.get("is_listed"):
        return None
    traces = [trace for trace in plot["data"] if trace.get("hoverinfo") != "skip"]
    if traces and traces[0].get("type") == "icicle":
        return _cells_table(traces[0], plot["layout"]["updatemenus"][0]["buttons"])
    titles = {axis: _axis_title(plot, axis) for axis in "xy"}
    along, across = "yx" if any(trace.get("orientation") == "h" for trace in traces) else "xy"
    is_shared = all(trace[along] == traces[0][along] and "base" not in trace for trace in traces)
    if len(traces) > 1 and is_shared:
        return _series_side_by_side(traces, along, across, titles)
    return _point_after_point(traces, titles)


def _cells_table(icicle: Trace, buttons: Sequence[Mapping[str, Any]]) -> Table:
    columns = [button["args"][0]["text"][0] for button in buttons]
    rows = zip(map(_plain, icicle["hovertext"]), *columns, strict=True)
    return table(["Module", *(f">{button['label']}" for button in buttons)], rows)


def _series_side_by_side(traces: Sequence[Trace], along: str, across: str, titles: Mapping[str, str]) -> Table:
    columns = {titles[along]: list(map(_value, traces[0][along]))}
    for trace in traces:
        columns[f">{_name(trace)}"] = list(map(_value, trace[across]))
        if f"error_{across}" in trace:
            columns[">80% interval"] = list(_intervals(trace, across))
    return table(columns, zip(*columns.values(), strict=True), caption=titles[across])


def _point_after_point(traces: Sequence[Trace], titles: Mapping[str, str]) -> Table:
    rows = []
    for trace in traces:
        for at, (x, y) in enumerate(zip(trace["x"], trace["y"], strict=True)):
            start = _value(trace["base"][at]) if "base" in trace else ""
            point = _plain(trace["text"][at]) if "text" in trace else ""
            rows.append([_name(trace), point, start, _value(x), _value(y)])
    headers = ["Series", "Point", ">Start", f">{titles['x']}", f">{titles['y']}"]
    filled = [column for column in range(len(headers)) if any(row[column] for row in rows)]
    return table([headers[column] for column in filled], ([row[column] for column in filled] for row in rows))


def _intervals(trace: Trace, axis: str) -> Iterator[str]:
    whiskers = trace[f"error_{axis}"]
    for value, below, above in zip(trace[axis], whiskers["arrayminus"], whiskers["array"], strict=True):
        yield f"{_value(value - below)} to {_value(value + above)}"


def _axis_title(plot: Plot, axis: str) -> str:
    """An axis that is drawn without a title may have one for its column, under `name`."""
    stated = plot["layout"].get(f"{axis}axis", {})
    return _plain(stated.get("name") or stated.get("title", {}).get("text", ""))


def _name(trace: Trace) -> str:
    """`meta` tells apart the traces that share a name in the legend."""
    return _plain(trace.get("meta") or trace.get("name", ""))


def _value(value: float | str | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return _plain(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _plain(label: str) -> str:
    """Undoes `plots.label`."""
    return html.unescape(label.replace(LINE_BREAK, "").replace("<br>", ", "))
