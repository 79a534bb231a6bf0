"""A plan as one HTML file, with its cost-against-latency chart."""

import math
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from runcast.base.units import format_money
from runcast.jobs.planning.limits import throughput
from runcast.jobs.planning.ranking import Choice, Plan, describe_choice
from runcast.jobs.planning.search import Candidate, Search
from runcast.jobs.prediction.result import Prediction
from runcast.views.pages import html
from runcast.views.terminal.plan_view import (
    Columns,
    cost_columns,
    describe_search,
    detail_columns,
    plan_notes,
    settings_title,
    verdict,
)
from runcast.views.terminal.prediction_view import job_text, rate_text, rate_unit, time_text, unit_cost


def plan_page(plan: Plan) -> str:
    search = plan._search
    shown = plan.best or plan.closest
    assert shown is not None
    about = "Each point is a device, a layout and a batch that fit in memory. Nothing beats the line in both respects."
    sections = [html.Section("Cost against time", pareto_chart(search, plan, shown), about)]
    if plan.best and plan.best.settings:
        sections.append(html.Section(settings_title(shown), Markup("<pre>{}</pre>").format(shown.settings)))
    if plan.choices:
        columns = cost_columns(plan.choices) | detail_columns(plan.choices)
        sections.append(html.Section("The cheapest on each device", _table(plan.choices, columns)))
    if plan.pareto:
        sections.append(html.Section("Faster for more money", _table(plan.pareto[::-1], cost_columns(plan.pareto))))
    if plan.excluded:
        sections.append(html.Section("Ruled out", html.table(["Device", "Closest"], list(plan.excluded.items()))))
    sections.append(html.Section("What was asked", html.table(["Given", "Value"], _given(search, plan))))
    unit = rate_unit(shown)
    figures = [
        ("Best" if plan.best else "Closest", f"{shown.layout.devices:,} x {shown.device}"),
        ("Step" if shown.phase_seconds else "Latency", time_text(shown.seconds)),
        *[("Job time", job_text(shown))] * bool(shown.job_hours),
        *[("Job cost", format_money(shown.job_cost))] * bool(shown.job_cost),
        (f"{unit.title()} per second", rate_text(shown)),
        *[(f"Cost per million {unit}", format_money(unit_cost(shown)))] * bool(unit_cost(shown)),
    ]
    notes = [verdict(plan), *plan_notes(plan, plan.choices or [shown])]
    return html.page(
        search.trace.name, sections, subtitle=describe_search(search.trace, plan), figures=figures, notes=notes
    )


def _given(search: Search, plan: Plan) -> list[tuple[str, str]]:
    names = [*(each.device for each in plan.choices), *plan.excluded]
    prices = filter(None, map(search.job.terms.known_prices.get, names))
    rows = [(f"Price of {each.device}", f"{format_money(each.per_hour)} an hour ({each.basis})") for each in prices]
    return [("Limits", ", ".join(search.limits.words())), *rows]


def _table(choices: Sequence[Choice], columns: Columns) -> Markup:
    return html.table(
        ["Device", *columns], [[each.device, *(cell(each) for cell in columns.values())] for each in choices]
    )


def pareto_chart(search: Search, plan: Plan, shown: Choice) -> Markup:
    priced, job = bool(unit_cost(shown)), bool(shown.phase_seconds and shown.job_hours)
    unit, money = rate_unit(shown), "Cost" if priced else "Device-hours"
    if job:
        titles = ("Days", f"{money} of the job")
    else:
        titles = (
            f"Seconds per million {unit}" if shown.phase_seconds else "Latency, seconds",
            f"{money} per million {unit}",
        )

    def place(each: Prediction) -> tuple[float, float]:
        per_million, hours = 1e6 / throughput(each), each.job_hours or 0
        cost = (hours if job else per_million / 3600) * each.layout.devices
        price = each.price_per_hour if priced else 1
        return hours / 24 if job else per_million if each.phase_seconds else each.seconds or 0, cost * (
            price or math.inf
        )

    fitting = [each for each in search.candidates if each.prediction.fits and math.isfinite(place(each.prediction)[1])]

    def points(name: str, candidates: Sequence[Candidate], marker: dict[str, Any]) -> dict[str, Any]:
        return {
            "name": html.label(name),
            "x": [place(each.prediction)[0] for each in candidates],
            "y": [place(each.prediction)[1] for each in candidates],
            "text": [html.label(describe_choice(each.prediction)) for each in candidates],
            "mode": "markers",
            "marker": {"size": 8, **marker},
            "hovertemplate": f"%{{text}}<br>{titles[0]}: %{{x:.3~r}}<br>{titles[1]}: %{{y:,.3~r}}<extra></extra>",
        }

    colors = dict(zip((each.device for each in plan.choices), html.COLORS[:-1], strict=False))
    met = [each for each in fitting if not each.misses]
    groups: list[tuple[str, list[Candidate], dict[str, Any]]] = [
        ("misses a limit", [each for each in fitting if each.misses], {"color": "#c9ced8", "symbol": "circle-open"}),
        ("other devices", [each for each in met if each.device.name not in colors], {"color": "#c9ced8", "size": 6}),
        *(
            (name, [each for each in met if each.device.name == name], {"color": color})
            for name, color in colors.items()
        ),
    ]
    frontier = {
        "name": "Pareto front",
        "x": [place(each)[0] for each in plan.pareto],
        "y": [place(each)[1] for each in plan.pareto],
        "mode": "lines",
        "line": {"color": "#1d2433", "width": 1.5, "shape": "hv"},
        "hoverinfo": "skip",
    }
    places = [place(each.prediction) for each in fitting] or [(1, 1)]
    layout: dict[str, Any] = {
        name: _axis(title, values)
        for name, title, values in zip(("xaxis", "yaxis"), titles, zip(*places, strict=True), strict=True)
    }
    deadline, latency = (search.limits.max_job_seconds or 0) / 86400, search.limits.max_latency_seconds
    if limit := deadline if job else not shown.phase_seconds and latency:
        line = {"color": "#cf4a6b", "width": 1, "dash": "dot"}
        layout["shapes"] = [{"type": "line", "x0": limit, "x1": limit, "yref": "paper", "y0": 0, "y1": 1, "line": line}]
    return html.chart([*(points(*group) for group in groups if group[1]), frontier], layout, height=460)


def _axis(title: str, values: Sequence[float]) -> dict[str, Any]:
    """A logarithmic scale has too few ticks for a narrow range."""
    scale = {"type": "log", "dtick": "D2"} if max(values) > 10 * min(values) else {}
    return {"title": {"text": title}, "tickformat": ",~r", **scale}
