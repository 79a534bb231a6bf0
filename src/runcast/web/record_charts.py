"""Charts of records."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from runcast.results.benchmark_record import Record, process_samples
from runcast.views import record_text as text
from runcast.views.pages.html import COLORS, chart, label
from runcast.web.forecasts import Forecast

_MAX_POINTS = 5000
_MAX_NAMED = 6
_GREY = "#9aa3b2"


def _time_axis(title: str, seconds: Sequence[float]) -> dict[str, Any]:
    """Logarithmic, since pooled times span many orders of magnitude."""
    low, high = math.log10(min(seconds)), math.log10(max(seconds))
    steps = (1,) if high - low > 2.5 else (1, 2, 5) if high - low > 0.7 else (1, 1.5, 2, 3, 5, 7)
    ticks = [step * 10.0**power for power in range(math.floor(low) - 1, math.ceil(high) + 1) for step in steps]
    margin = max(0.2, (high - low) * 0.12)
    return {
        **{"type": "log", "title": {"text": title, "standoff": 12}, "range": [low - margin, high + margin]},
        **{"tickvals": ticks, "ticktext": [text.time_text(tick) for tick in ticks]},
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


def samples_chart(record: Record) -> tuple[Markup, int]:
    """Also gives the stride: a long record shows every n-th sample."""
    stride = math.ceil(len(record.samples_seconds) / _MAX_POINTS)
    processes = [at for at, samples in enumerate(process_samples(record)) for _ in samples][::stride]
    shades = [COLORS[at % 2] if len(record.samples_seconds) > processes[-1] + 1 else COLORS[0] for at in processes]
    trace = {
        **{"type": "scatter", "mode": "markers", "marker": {"color": shades, "size": 7}, "hoverinfo": "y"},
        **{"x": list(range(1, len(record.samples_seconds) + 1, stride)), "y": record.samples_seconds[::stride]},
    }
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": median(record), "y1": median(record)}
    layout = {
        "xaxis": {"title": {"text": "Sample"}, **({"dtick": 1} if len(processes) < 12 else {})},
        "yaxis": {**_linear_axis("Time"), "range": [0, 1.1 * max(record.samples_seconds)]},
        "shapes": [{**line, "line": {"color": _GREY, "dash": "dot", "width": 1}}],
    }
    return chart([trace], layout, height=260), stride


def devices_chart(records: Sequence[Record]) -> Markup:
    times = [median(record) for record in records]
    return _rows_chart(records, times, [text.latency_text(each) for each in records], _time_axis("Median time", times))


def rates_chart(records: Sequence[Record], rates: Sequence[float], unit: str) -> Markup:
    axis = {"type": "log", "dtick": 1, "tickformat": "~s", "title": {"text": f"{unit.capitalize()} per second"}}
    axis["range"] = [math.floor(math.log10(min(rates)) - 0.05), math.log10(max(rates)) + 0.2]
    return _rows_chart(records, rates, [text.rate_text(each) for each in records], axis)


def _rows_chart(
    records: Sequence[Record], values: Sequence[float], figures: Sequence[str], axis: dict[str, Any]
) -> Markup:
    """One row for each record, in the order given. Its figure and name lie above it, to leave the plot its width."""
    rows = list(range(len(records)))
    place = {"xref": "paper", "x": 0, "xanchor": "left", "yanchor": "bottom", "yshift": 3, "showarrow": False}
    names = [
        {"text": f"<b>{figure}</b> {_short(record.dtype or '', 10)} {_short(record.device, 60)}", "y": row, **place}
        for row, record, figure in zip(rows, records, figures, strict=True)
    ]
    rows_axis = {"tickvals": rows, "showticklabels": False, "range": [len(rows) - 0.6, -0.8]}
    layout = {"xaxis": axis | {"showgrid": False}, "yaxis": rows_axis, "annotations": names}
    return chart([_points(records, values, rows)], layout, height=80 + 36 * len(rows))


def history_chart(series: Mapping[str, Sequence[Record]]) -> Markup:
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
    # Plotly's own legend cannot wrap a long name.
    keys = (
        Markup('<li><i style="background:{}"></i>{}</li>').format(*each) for each in zip(COLORS, series, strict=False)
    )
    return chart(traces, layout, height=380) + Markup('<ul class="legend">{}</ul>').format(Markup("").join(keys))


def pareto_chart(front: Sequence[Record], others: Sequence[Record]) -> Markup:
    def trace(records: Sequence[Record], **style: Any) -> dict[str, Any]:
        return _points(records, [median(r) for r in records], [r.samples_per_second for r in records], **style)

    throughputs = [record.samples_per_second or 1 for record in (*front, *others)]
    rates = {"dtick": 1} if max(throughputs) > 100 * min(throughputs) else {"type": "linear", "rangemode": "tozero"}
    names = (
        [_short(r.device, 28) + f", batch {r.batch}" * bool(r.batch) for r in front] if len(front) <= _MAX_NAMED else []
    )
    named = {"mode": "lines+markers+text", "text": names, "textposition": "top right", "cliponaxis": False}
    traces = [
        trace(others, name="Beaten on both", marker={"size": 8, "color": _GREY}),
        trace(front, name="Pareto front", line={"shape": "hv", "color": COLORS[0]}, **named),
    ]
    layout = {
        "xaxis": _time_axis("Median latency", [median(record) for record in (*front, *others)]),
        "yaxis": {"type": "log", "title": {"text": "Samples per second", "standoff": 12}, **rates},
    }
    return chart(traces, layout, height=440)


def accuracy_chart(pairs: Sequence[tuple[Record, Forecast]]) -> Markup:
    records, estimates = [record for record, _ in pairs], [estimate for _, estimate in pairs]
    times = [*map(median, records), *(bound for e in estimates for bound in (e.low_seconds, e.high_seconds))]
    bars = {
        "array": [estimate.high_seconds - estimate.seconds for estimate in estimates],
        "arrayminus": [estimate.seconds - estimate.low_seconds for estimate in estimates],
        "thickness": 1,
    }
    ends = [min(times) / 10, max(times) * 10]
    traces = [
        _points(
            records,
            [*map(median, records)],
            [e.seconds for e in estimates],
            error_y=bars,
            name="Prediction and its 80% interval",
        ),
        {"x": ends, "y": ends, "mode": "lines", "line": {"color": _GREY, "dash": "dot"}, "name": "Exact"},
    ]
    return chart(traces, {"xaxis": _time_axis("Measured", times), "yaxis": _time_axis("Predicted", times)}, height=440)
