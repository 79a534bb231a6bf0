"""The charts of servers under load: latency against load, and the queue and the cache over time."""

from collections.abc import Iterator, Sequence
from typing import Any

from runcast.jobs.serving.curves import History, history, load_curve
from runcast.jobs.serving.simulation import Simulation, run_of
from runcast.views.charts.plots import COLORS, fitted_axis, label, plot, vertical_rule, wrapped_label
from runcast.views.report import Chart, Plot

_MOST_DEVICES = 5


def simulation_charts(simulations: Sequence[Simulation], over_time: Sequence[Simulation]) -> Iterator[Chart]:
    """The queue and the cache are drawn only for those of `over_time`."""
    curves = {each.device: load_curve(each) for each in simulations[:_MOST_DEVICES]}
    traffic = run_of(simulations[0]).traffic
    caption = (
        "Solid is the median, and dashed the 99th percentile. Dots are those of the tables. Each line ends at the "
        "highest rate that holds."
    )
    if len(simulations) > _MOST_DEVICES:
        caption += f" The charts show the first {_MOST_DEVICES} devices."
    of_tokens = (("Time to first token", "ttft"), ("Time per output token", "tpot"))
    for title, latency in of_tokens if traffic.generates else (("Time of a request", "e2el"),):
        drawn = _latency_plot(simulations[:_MOST_DEVICES], curves, latency, traffic.offered_rate)
        yield Chart(title=f"{title} against load", caption=caption, plot=drawn, half_width=True)

    histories = {each.device: history(each) for each in over_time[:_MOST_DEVICES]}
    caption = "Of the first replica, from an empty start."
    yield Chart(
        title="Queue over time",
        caption=f"Solid is waiting, and dashed running. {caption}",
        plot=_history_plot(histories, "Requests", waiting="solid", running="dash"),
        half_width=True,
    )
    if traffic.generates:
        drawn = _history_plot(histories, "Percent in use", cache_percent="solid")
        yield Chart(title="KV cache over time", caption=caption, plot=drawn, half_width=True)


def _line(number: int, device: str, what: str, dash: str, x: Sequence[Any], y: Sequence[Any]) -> dict[str, Any]:
    return {
        "name": wrapped_label(device),
        "meta": label(f"{device}, {what}"),
        "legendgroup": str(number),
        "showlegend": dash == "solid",
        "x": list(x),
        "y": list(y),
        "mode": "lines",
        "hovertemplate": "%{x:.3~r}, %{y:.3~r}<extra></extra>",
        "line": {"color": COLORS[number], "width": 2 if dash == "solid" else 1.2, "dash": dash},
    }


def _latency_plot(
    simulations: Sequence[Simulation], curves: dict[str, list[Simulation]], latency: str, rate: float | None
) -> Plot:
    def line(number: int, device: str, statistic: str, runs: Sequence[Simulation]) -> dict[str, Any]:
        seconds = [getattr(each, f"{latency}_{statistic}_seconds") for each in runs]
        milliseconds = [None if each is None else each * 1000 for each in seconds]
        rates = [each.requests_per_second for each in runs]
        return _line(number, device, statistic, "solid" if statistic == "median" else "dash", rates, milliseconds)

    traces = []
    for number, asked in enumerate(simulations):
        for statistic in ("median", "p99"):
            traces.append(line(number, asked.device, statistic, curves[asked.device]))
            dot = line(number, asked.device, statistic, [asked])
            if not asked.overloaded:  # then its latency grows without end
                style = {"mode": "markers", "marker": {"color": COLORS[number], "size": 8}, "showlegend": False}
                traces.append(dot | style | {"meta": f"{dot['meta']}, at this load"})
    layout: dict[str, Any] = {
        "xaxis": {"title": {"text": "Requests per second"}, "rangemode": "tozero"},
        "yaxis": fitted_axis("Milliseconds", [each for trace in traces for each in trace["y"] if each]),
        "showlegend": True,
    }
    if rate:
        place = {"x": rate, "yref": "paper", "y": 0, "xanchor": "left", "showarrow": False}
        layout |= {"shapes": [vertical_rule(rate)], "annotations": [{"text": " this load", **place}]}
    return plot(traces, layout)


def _history_plot(histories: dict[str, History], unit: str, **dashes: str) -> Plot:
    """`dashes` names the fields of a history to draw, each with the style of its line."""
    traces = [
        _line(number, device, name.replace("_", " "), dash, each.seconds, getattr(each, name))
        for number, (device, each) in enumerate(histories.items())
        for name, dash in dashes.items()
    ]
    axes = {"xaxis": {"title": {"text": "Seconds"}}, "yaxis": {"title": {"text": unit}, "rangemode": "tozero"}}
    return plot(traces, {**axes, "showlegend": True})
