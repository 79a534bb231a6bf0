"""Simulations, or a plan for a rate, as one HTML file: latency against load, and the queue and cache over time."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from runcast.base.units import format_money
from runcast.jobs.planning.serving_plan import ServingPlan
from runcast.jobs.serving.curves import History, history, load_curve
from runcast.jobs.serving.simulation import Simulation
from runcast.views.pages import html
from runcast.views.terminal.prediction_view import time_text
from runcast.views.terminal.serving_plan_view import choice_columns, command_lines, starting, verdict
from runcast.views.terminal.simulation_view import (
    Columns,
    count_text,
    describe_serving,
    remarks,
    shared_notes,
    tables_of,
)

_CHARTED = 5
_RULE = {"color": "#1d2433", "width": 1, "dash": "dot"}


def simulation_page(simulations: Sequence[Simulation]) -> str:
    ran = [each for each in simulations if not each.error]
    tables = [
        html.Section(title, _table(ran, columns), half_width=title.startswith("Time"))
        for title, columns in tables_of(ran)
    ]
    return html.page(
        ran[0].model,
        [*_charts(ran[:_CHARTED], ran[:_CHARTED]), *tables],
        subtitle=describe_serving(ran[0]),
        figures=[("Device", ran[0].device), *_figures(ran[0])] if len(ran) == 1 else (),
        notes=remarks(simulations) + [f"The charts show the first {_CHARTED} devices."] * (len(ran) > _CHARTED),
    )


def serving_plan_page(plan: ServingPlan) -> str:
    shown, sections = plan.best or plan.closest, []
    assert shown is not None
    if plan.best and shown.command:
        commands = Markup("<br>").join(Markup("<code>{}</code>").format(line) for line in command_lines(shown))
        sections.append(html.Section("Command", commands, starting(shown)))
    if plan.choices:
        costs, latencies = choice_columns(plan.choices)
        sections.append(html.Section("The fewest of each device", _table(plan.choices, costs | latencies)))
    sections += _charts(plan.choices[:_CHARTED] or [shown], [shown])
    if plan.excluded:
        sections.append(html.Section("Ruled out", html.table(["Device", "Why"], list(plan.excluded.items()))))
    return html.page(
        shown.model,
        sections,
        subtitle=describe_serving(shown, layout=False),
        figures=[("Best" if plan.best else "Closest", shown.description), *_figures(shown)],
        notes=[*[verdict(plan)] * (plan.best is None), *plan.notes, *shared_notes(plan.choices or [shown])],
    )


def _figures(simulation: Simulation) -> list[tuple[str, str]]:
    figures = [
        ("First token, p99", time_text(simulation.ttft_p99_seconds)),
        ("Per token, p99", time_text(simulation.tpot_p99_seconds)),
        ("Output tokens per second", count_text(simulation.output_tokens_per_second)),
        ("Cost per million tokens", format_money(simulation.cost_per_million_tokens)),
    ]
    return [(name, text) for name, text in figures if text != "-"]


def _table(simulations: Sequence[Simulation], columns: Columns) -> Markup:
    rows = [[each.device, *(cell(each) for cell in columns.values())] for each in simulations]
    return html.table(["Device", *columns], rows)


def _charts(simulations: Sequence[Simulation], over_time: Sequence[Simulation]) -> list[html.Section]:
    curves = {each.device: load_curve(each) for each in simulations}
    histories = {each.device: history(each) for each in over_time}
    assert simulations[0]._run is not None
    rate = simulations[0]._run[1].offered_rate
    lines = "Solid is the median, and dashed the 99th percentile. Each line ends at the highest rate that holds."
    first = "Of the first replica, from an empty start."
    charts = [
        ("Time to first token against load", _latency_chart(curves, "ttft", rate), lines),
        ("Time per output token against load", _latency_chart(curves, "tpot", rate), lines),
        ("Queue over time", _history_chart(histories, "Requests", waiting="solid", running="dash"),
         f"Solid is waiting, and dashed running. {first}"),
        ("KV cache over time", _history_chart(histories, "Percent in use", cache_percent="solid"), first),
    ]  # fmt: skip
    return [html.Section(*each, half_width=True) for each in charts]


def _line(number: int, device: str, dash: str, x: Sequence[Any], y: Sequence[Any]) -> dict[str, Any]:
    return {
        **{"name": html.label(device), "legendgroup": str(number), "showlegend": dash == "solid"},
        **{"x": list(x), "y": list(y), "mode": "lines", "hovertemplate": "%{x:.3~r}, %{y:.3~r}<extra></extra>"},
        "line": {"color": html.COLORS[number], "width": 2 if dash == "solid" else 1.2, "dash": dash},
    }


def _latency_chart(curves: dict[str, list[Simulation]], name: str, rate: float | None) -> Markup:
    traces = []
    for number, (device, curve) in enumerate(curves.items()):
        for statistic, dash in (("median", "solid"), ("p99", "dash")):
            seconds = [getattr(each, f"{name}_{statistic}_seconds") for each in curve]
            rates = [each.requests_per_second for each in curve]
            traces.append(_line(number, device, dash, rates, [each and each * 1000 for each in seconds]))
    layout: dict[str, Any] = {
        "xaxis": {"title": {"text": "Requests per second"}, "rangemode": "tozero"},
        "yaxis": {"title": {"text": "Milliseconds"}, "type": "log", "dtick": "D2", "tickformat": ",~r"},
        "showlegend": True,
    }
    if rate:
        layout["shapes"] = [{"type": "line", "x0": rate, "x1": rate, "yref": "paper", "y0": 0, "y1": 1, "line": _RULE}]
        place = {"x": rate, "yref": "paper", "y": 0, "xanchor": "left", "showarrow": False}
        layout["annotations"] = [{"text": " this load", **place}]
    return html.chart(traces, layout)


def _history_chart(histories: dict[str, History], unit: str, **dashes: str) -> Markup:
    traces = [
        _line(number, device, dash, each.seconds, getattr(each, name))
        for number, (device, each) in enumerate(histories.items())
        for name, dash in dashes.items()
    ]
    axes = {"xaxis": {"title": {"text": "Seconds"}}, "yaxis": {"title": {"text": unit}, "rangemode": "tozero"}}
    return html.chart(traces, {**axes, "showlegend": True})
