"""Charts of records."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runcast.results.benchmark_record import Record, process_samples
from runcast.views import record_text as text
from runcast.views.charts.plots import COLORS, horizontal_rule, label, plot, wrapped_label
from runcast.views.report import Chart, Plot
from runcast.views.wording import time_text

_MAX_POINTS = 5000
_MAX_NAMED = 6
_ROW_HEIGHT, _AXIS_HEIGHT = 40, 52
_GREY = "#9aa3b2"


class Predicted(NamedTuple):
    """A record, with the time that runcast predicts for it and the 80% interval."""

    record: Record
    seconds: float
    low_seconds: float
    high_seconds: float


class Ranked(NamedTuple):
    """A record as a row of a chart across devices."""

    record: Record
    name: str
    link: str


def _time_axis(title: str, seconds: Sequence[float]) -> dict[str, Any]:
    """A logarithmic axis, since pooled times span many orders of magnitude."""
    low, high = math.log10(min(seconds)), math.log10(max(seconds))
    steps: tuple[float, ...] = (1, 1.5, 2, 3, 5, 7)
    if high - low > 2.5:
        steps = (1,)
    elif high - low > 0.7:
        steps = (1, 2, 5)
    ticks = [step * 10.0**power for power in range(math.floor(low) - 1, math.ceil(high) + 1) for step in steps]
    margin = max(0.2, (high - low) * 0.12)
    return {
        "type": "log",
        "title": {"text": title, "standoff": 12},
        "range": [low - margin, high + margin],
        "tickvals": ticks,
        "ticktext": [time_text(tick) for tick in ticks],
    }


def _linear_axis(title: str) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 12}, "rangemode": "tozero", "tickformat": "~s", "ticksuffix": "s"}


def _short(name: str, length: int = 48) -> str:
    return label(name if len(name) <= length else name[: length - 1] + "…")


def _hover(record: Record) -> str:
    library = str(record.choices.get("library", record.source))
    lines = (record.model, text.workload_text(record), record.device, library)
    return "<br>".join(
        [*(_short(line, 70) for line in lines if line), f"{text.latency_text(record)}, {text.rate_text(record)}"]
    )


def _points(records: Sequence[Record], x: Sequence[Any], y: Sequence[Any], **style: Any) -> dict[str, Any]:
    hover = {"hovertext": [_hover(record) for record in records], "hoverinfo": "text"}
    return {"type": "scatter", "mode": "markers", "x": list(x), "y": list(y), "marker": {"size": 9}, **hover, **style}


def median(record: Record) -> float:
    return record.median_seconds or 0.0


def samples_chart(record: Record) -> Chart:
    stride = math.ceil(len(record.samples_seconds) / _MAX_POINTS)
    processes = [at for at, samples in enumerate(process_samples(record)) for _ in samples][::stride]
    shades = [COLORS[at % 2] if len(record.samples_seconds) > processes[-1] + 1 else COLORS[0] for at in processes]
    trace = {
        "type": "scatter",
        "mode": "markers",
        "marker": {"color": shades, "size": 7},
        "hoverinfo": "y",
        "x": list(range(1, len(record.samples_seconds) + 1, stride)),
        "y": record.samples_seconds[::stride],
    }
    layout = {
        "xaxis": {"title": {"text": "Sample"}, **({"dtick": 1} if len(processes) < 12 else {})},
        "yaxis": {**_linear_axis("Time"), "name": "Seconds", "range": [0, 1.1 * max(record.samples_seconds)]},
        "shapes": [horizontal_rule(median(record), _GREY)],
    }
    caption = "In the order taken. Where a process took several, the colour changes with the process."
    if stride > 1:
        caption += f" One in {stride} is drawn."
    return Chart(title="Samples", caption=caption, plot=plot([trace], layout, height=260))


def devices_plot(rows: Sequence[Ranked]) -> Plot:
    times = [median(row.record) for row in rows]
    return _rows_plot(rows, times, [text.latency_text(row.record) for row in rows], _time_axis("Median time", times))


def rates_plot(rows: Sequence[Ranked], rates: Sequence[float], unit: str) -> Plot:
    axis = {"type": "log", "dtick": 1, "tickformat": "~s", "title": {"text": f"{unit.capitalize()} per second"}}
    axis["range"] = [math.floor(math.log10(min(rates)) - 0.05), math.log10(max(rates)) + 0.2]
    return _rows_plot(rows, rates, [text.rate_text(row.record) for row in rows], axis)


def _rows_plot(rows: Sequence[Ranked], values: Sequence[float], figures: Sequence[str], axis: dict[str, Any]) -> Plot:
    """One row for each record, in the order given. The page sets its figure and name above it, as text that wraps."""
    layout = {
        "xaxis": axis | {"showgrid": False, "automargin": False},
        "yaxis": {"showticklabels": False, "automargin": False, "fixedrange": True},
        "margin": {"l": 16, "r": 16, "t": 0, "b": _AXIS_HEIGHT},
    }
    points = _points([row.record for row in rows], values, range(len(rows)))
    names = [{"figure": figure, "name": row.name, "link": row.link} for row, figure in zip(rows, figures, strict=True)]
    return plot([points], layout, height=_AXIS_HEIGHT + _ROW_HEIGHT * len(rows), is_listed=True) | {"rows": names}


def history_chart(series: Mapping[str, Sequence[Record]], caption: str) -> Chart:
    traces = [
        _points(
            runs, [r.measured_at for r in runs], [median(r) for r in runs], name=_short(name, 110), mode="lines+markers"
        )
        for name, runs in series.items()
    ]
    times = [median(record) for runs in series.values() for record in runs]
    axis = _linear_axis("Median time") | {"range": [0, 1.15 * max(times)]}
    layout = {
        "xaxis": {"type": "date"},
        "yaxis": axis if max(times) < 20 * min(times) else _time_axis("Median time", times),
        "showlegend": False,
    }
    legend = dict(zip(series, COLORS, strict=False))
    return Chart(
        title="Median time by date",
        caption=caption,
        plot=plot(traces, layout, height=380, is_listed=True),
        legend=legend,
    )


def _device_and_batch(record: Record) -> str:
    return wrapped_label(f"{record.device}, batch {record.batch}" if record.batch else record.device, 40)


def pareto_plot(front: Sequence[Record], others: Sequence[Record]) -> Plot:
    def trace(records: Sequence[Record], **style: Any) -> dict[str, Any]:
        return _points(records, [median(r) for r in records], [r.samples_per_second for r in records], **style)

    throughputs = [record.samples_per_second or 1 for record in (*front, *others)]
    rates = {"dtick": 1} if max(throughputs) > 100 * min(throughputs) else {"type": "linear", "rangemode": "tozero"}
    names = [_device_and_batch(record) for record in front] if len(front) <= _MAX_NAMED else []
    named = {"mode": "lines+markers+text", "text": names, "textposition": "top right", "cliponaxis": False}
    traces = [
        trace(others, name="Beaten on both", marker={"size": 8, "color": _GREY}),
        trace(front, name="Pareto front", line={"shape": "hv", "color": COLORS[0]}, **named),
    ]
    layout = {
        "xaxis": _time_axis("Median latency", [median(record) for record in (*front, *others)]),
        "yaxis": {"type": "log", "title": {"text": "Samples per second", "standoff": 12}, **rates},
    }
    return plot(traces, layout, height=440, is_listed=True)


def accuracy_plot(predicted: Sequence[Predicted]) -> Plot:
    records = [each.record for each in predicted]
    measured = [median(record) for record in records]
    times = [*measured, *(bound for each in predicted for bound in (each.low_seconds, each.high_seconds))]
    whiskers = {
        "array": [each.high_seconds - each.seconds for each in predicted],
        "arrayminus": [each.seconds - each.low_seconds for each in predicted],
        "thickness": 1,
    }
    ends = [min(times) / 10, max(times) * 10]
    seconds = [each.seconds for each in predicted]
    traces = [
        _points(records, measured, seconds, error_y=whiskers, name="Prediction and its 80% interval"),
        {"x": ends, "y": ends, "mode": "lines", "line": {"color": _GREY, "dash": "dot"}, "name": "Exact"},
    ]
    axes = {"xaxis": _time_axis("Measured", times), "yaxis": _time_axis("Predicted", times)}
    return plot(traces, axes, height=440, is_listed=True)
