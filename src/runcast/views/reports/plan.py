"""The report of `plan`. Its outline is the same for every plan; the words for a kind of choice are a `PlanWording`."""

from collections.abc import Iterator, Sequence
from typing import Any

from runcast.base.units import format_money
from runcast.jobs.planning.result import Plan, ServingPlan
from runcast.views.report import Chart, Excerpt, Later, Report, Section, Table, table, table_of
from runcast.views.reports.plan_wording import PlanWording, rate_wording, workload_wording
from runcast.views.wording import split_off

_ROWS_PRINTED = 8


def plan_report(plan: Plan[Any]) -> Report:
    words = rate_wording(plan) if isinstance(plan, ServingPlan) else workload_wording(plan)
    problem = plan.problem or ""
    return Report(
        title=plan.model,
        subtitle=words.subtitle,
        verdict=words.verdict if plan.best else problem,
        figures=words.figures,
        sections=[
            Later(lambda: _charts(plan), page_only=True),
            *_choice_tables(plan, words),
            *words.sections,
            *_ruled_out(plan),
            Later(lambda: _prices(plan), page_only=True),
        ],
        notes=[*words.limit_notes, *plan.notes, *words.choice_notes],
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


def _ruled_out(plan: Plan[Any]) -> Iterator[Table]:
    """The verdict of a plan that failed has the reason of the closest device already."""
    rows = [[device, reason] for device, reason in plan.excluded.items() if not (plan.problem or "").endswith(reason)]
    excerpt = None
    if len(rows) > _ROWS_PRINTED:
        excerpt = Excerpt([], f"{len(plan.excluded)} devices were ruled out; --json and --html say why.")
    if rows:
        yield table(["Device", "Why"], rows, title="Ruled out", excerpt=excerpt)


def _prices(plan: Plan[Any]) -> Iterator[Table]:
    rows = [[price.device, f"{format_money(price.per_hour)} an hour ({price.basis})"] for price in plan.prices]
    if rows:
        yield table(["Device", "Price"], rows, title="The prices that were used", folded=True)
