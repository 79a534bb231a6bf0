"""The report of `plan`. Its outline is the same for every plan; the words for a kind of choice are a `PlanWording`."""

from collections.abc import Iterator
from typing import Any

from runcast.base.units import format_money
from runcast.jobs.planning.result import Plan, ServingPlan
from runcast.views.notes import Notes, joined, sorted_notes
from runcast.views.report import Chart, Column, Later, Report, Table, table, table_of
from runcast.views.reports.plan_wording import PlanWording, rate_wording, workload_wording
from runcast.views.wording import about, as_detail, first_rows

_ROWS_PRINTED = 5
_MOST_REASONS = 2  # for devices that were ruled out
_WITHOUT_A_PLAN = "Loosen the limit that it misses, allow more devices with --max-devices, or try others with --on."


def plan_report(plan: Plan[Any]) -> Report:
    words = rate_wording(plan) if isinstance(plan, ServingPlan) else workload_wording(plan)
    problem, choices = plan.problem or "", plan.choices or [plan.best_or_closest]
    notes = joined(
        _ruled_out_notes(plan),
        Notes(words.limit_notes),
        sorted_notes(plan.notes),
        words.notes_on(choices, choices[:_ROWS_PRINTED]),
    )
    return Report(
        title=plan.model,
        subtitle=words.subtitle,
        verdict=words.verdict if plan.best else problem,
        figures=words.figures,
        sections=[
            _choices_table(plan, words),
            *words.command,
            Later(lambda: _charts(plan), page_only=True),
            *_pareto_table(plan, words),
            *words.sections,
            *_ruled_out_table(plan),
            Later(lambda: _prices_table(plan), page_only=True, is_detail=True),
        ],
        next_steps=[] if plan.best else [_WITHOUT_A_PLAN],
        notes=notes.key,
        detail_notes=notes.details,
        document=plan.to_dict,
        failure="" if plan.best else problem,
    )


def _charts(plan: Plan[Any]) -> Iterator[Chart]:
    from runcast.views.charts.plan import tradeoff_chart

    if len({(each.time, each.cost) for each in plan.tradeoff.points}) > 1:  # one point shows no trade-off
        yield tradeoff_chart(plan.tradeoff, [each.device for each in plan.choices])


def _choices_table(plan: Plan[Any], words: PlanWording) -> Table:
    cells = words.main | as_detail(words.details)
    if not plan.choices:
        return table_of([plan.closest], cells, title="The closest")
    excerpt = first_rows(plan.choices, plan.choices[:_ROWS_PRINTED], "devices that meet the limits")
    return table_of(plan.choices, cells, title=words.choices_title, excerpt=excerpt)


def _pareto_table(plan: Plan[Any], words: PlanWording) -> Iterator[Table]:
    if len(plan.pareto) > 1:
        yield table_of(plan.pareto[::-1], words.pareto, title="Faster for more money", is_detail=True)


def _ruled_out_notes(plan: Plan[Any]) -> Notes:
    """A few devices get a note each, unless the verdict has that reason already."""
    if len(plan.excluded) > _MOST_REASONS:
        return Notes([f"{len(plan.excluded)} devices were ruled out."])
    reasons = {device: reason for device, reason in plan.excluded.items() if not (plan.problem or "").endswith(reason)}
    return Notes([f"Ruled out: {about(device, reason)}" for device, reason in reasons.items()])


def _ruled_out_table(plan: Plan[Any]) -> Iterator[Table]:
    if len(plan.excluded) > _MOST_REASONS:
        yield table(
            ["Device", Column("Why", has_messages=True)], plan.excluded.items(), title="Ruled out", is_detail=True
        )


def _prices_table(plan: Plan[Any]) -> Iterator[Table]:
    rows = [
        [price.device, f"{format_money(price.per_hour, price.currency)} an hour ({price.basis})"]
        for price in plan.prices
    ]
    if rows:
        yield table(["Device", "Price"], rows, title="The prices that were used", folded=True, is_detail=True)
