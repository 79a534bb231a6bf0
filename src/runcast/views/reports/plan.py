"""The report of `plan`. Its outline is the same for every plan; the words for a kind of choice are a `PlanWording`."""

from collections.abc import Iterator, Sequence
from typing import Any

from runcast.base.units import format_money
from runcast.jobs.planning.result import Plan, ServingPlan
from runcast.views.report import Chart, Excerpt, Later, Report, Section, Table, Text, table, table_of
from runcast.views.reports.plan_wording import PlanWording, rate_wording, workload_wording
from runcast.views.wording import about, split_off

_ROWS_PRINTED = 8


def plan_report(plan: Plan[Any]) -> Report:
    words = rate_wording(plan) if isinstance(plan, ServingPlan) else workload_wording(plan)
    problem, printed = plan.problem or "", plan.choices[:_ROWS_PRINTED] or [plan.best_or_closest]
    return Report(
        title=plan.model,
        subtitle=words.subtitle,
        verdict=words.verdict if plan.best else problem,
        figures=words.figures,
        sections=[
            *words.command,
            Later(lambda: _charts(plan), page_only=True),
            *_choice_tables(plan, words),
            *words.sections,
            *_ruled_out_table(plan),
            Later(lambda: _fine_print(plan, words), page_only=True),
        ],
        notes=[*_ruled_out_notes(plan), *words.limit_notes, *plan.notes, *words.notes_on(printed)],
        document=plan.to_dict,
        failure="" if plan.best else problem,
    )


def _charts(plan: Plan[Any]) -> Iterator[Chart]:
    from runcast.views.charts.plan import tradeoff_chart

    if plan.tradeoff.points:
        yield tradeoff_chart(plan.tradeoff, [each.device for each in plan.choices])


def _choice_tables(plan: Plan[Any], words: PlanWording) -> Iterator[Section]:
    if plan.choices:
        excerpt = _first_rows(len(plan.choices), "more devices meet the limits; --json and --html list them.")
        yield table_of(plan.choices, words.costs | split_off(words.details), title=words.choices_title, excerpt=excerpt)
    if len(plan.pareto) > 1:
        cheapest_first = plan.pareto[::-1]
        yield table_of(cheapest_first, words.pareto, title="Faster for more money", excerpt=_spread(cheapest_first))


def _first_rows(count: int, about_the_others: str) -> Excerpt | None:
    if count <= _ROWS_PRINTED:
        return None
    return Excerpt(list(range(_ROWS_PRINTED)), f"{count - _ROWS_PRINTED} {about_the_others}")


def _spread(rows: Sequence[object]) -> Excerpt | None:
    """A screenful of evenly spaced rows, with both ends."""
    if len(rows) <= _ROWS_PRINTED:
        return None
    return Excerpt([row * (len(rows) - 1) // (_ROWS_PRINTED - 1) for row in range(_ROWS_PRINTED)])


def _ruled_out_notes(plan: Plan[Any]) -> list[str]:
    """A few devices get a note each, unless the verdict has that reason already."""
    if len(plan.excluded) > _ROWS_PRINTED:
        return []
    reasons = {device: reason for device, reason in plan.excluded.items() if not (plan.problem or "").endswith(reason)}
    return [f"Ruled out: {about(device, reason)}" for device, reason in reasons.items()]


def _ruled_out_table(plan: Plan[Any]) -> Iterator[Table]:
    if len(plan.excluded) > _ROWS_PRINTED:
        excerpt = Excerpt([], f"{len(plan.excluded)} devices were ruled out; --json and --html say why.")
        yield table(["Device", "Why"], plan.excluded.items(), title="Ruled out", excerpt=excerpt)


def _fine_print(plan: Plan[Any], words: PlanWording) -> Iterator[Section]:
    """The notes on the choices that only a page lists, and every price."""
    if others := plan.choices[_ROWS_PRINTED:]:
        yield Text(title=f"Notes on {', '.join(each.device for each in others)}", lines=words.notes_on(others))
    rows = [[price.device, f"{format_money(price.per_hour)} an hour ({price.basis})"] for price in plan.prices]
    if rows:
        yield table(["Device", "Price"], rows, title="The prices that were used", folded=True)
