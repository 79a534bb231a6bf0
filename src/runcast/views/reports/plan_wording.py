"""What a plan's report says of its choices, which are predictions for a workload and simulations for a rate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from runcast.base.units import format_money
from runcast.jobs.planning.framework_settings import trainer_of
from runcast.jobs.planning.result import Choice, Plan, ServingChoice, ServingPlan
from runcast.views import prediction_text as text
from runcast.views.report import Cells, Code, Figure, Later, Section
from runcast.views.reports.plan_deployment import deployment_sections
from runcast.views.reports.plan_hours import hourly_sections, hourly_verdict
from runcast.views.reports.simulation import describe_load, load_charts, serving_figures, serving_notes
from runcast.views.wording import bytes_text, count_text, filled, share_text, time_text


@dataclass(frozen=True, kw_only=True)
class PlanWording:
    subtitle: str
    verdict: str  # about the best choice, if there is one
    figures: Sequence[Figure]
    choices_title: str
    costs: Cells[Any]  # the first columns of the table of choices
    details: Cells[Any]  # and the others
    pareto: Cells[Any]
    command: Sequence[Section] = ()  # what starts the best choice, under the verdict
    sections: Sequence[Section | Later]  # after the tables
    limit_notes: Sequence[str] = ()
    notes_on: Callable[[Sequence[Any]], list[str]]  # some of the choices: their prices, and what was assumed


def workload_wording(plan: Plan[Choice]) -> PlanWording:
    chosen = plan.best_or_closest
    choices = plan.choices or [chosen]
    costs, details = _training_cells(choices) if chosen.settings and chosen.job_hours else _batch_cells(choices)
    settings = []
    if plan.best and chosen.settings:
        settings.append(Code(title=f"Settings for {trainer_of(chosen.recipe).title}", text=chosen.settings))
    return PlanWording(
        subtitle=f"{plan.workload}, {chosen.engine} engine",
        verdict=_verdict(chosen),
        figures=list(_figures(chosen, "Best" if plan.best else "Closest")),
        choices_title="The cheapest on each device",
        costs=costs,
        details=details,
        pareto=costs,
        sections=settings,
        limit_notes=[f"Limits: {', '.join(plan.limits.words())}. They hold at the slow end of the 80% interval."],
        notes_on=text.footnotes,
    )


def _verdict(best: Choice) -> str:
    latency = f"{time_text(best.seconds)} (80%: {time_text(best.low_seconds)} to {time_text(best.high_seconds)})"
    if not (best.job_hours and best.seconds):
        return f"Best: {best.description}, taking {latency}."
    num_steps = best.job_hours * 3600 / best.seconds
    low, high = (time_text(num_steps * (bound or 0)) for bound in (best.low_seconds, best.high_seconds))
    job = f"{text.job_text(best)} ({low} to {high})"
    cost = f" and costs {format_money(best.job_cost)}" if best.job_cost else ""
    return f"Best: {best.description}. A step takes {latency}. The job takes {job}{cost}."


def _figures(chosen: Choice, name: str) -> Iterator[Figure]:
    unit = text.rate_unit(chosen)
    values = {
        name: f"{chosen.layout.devices:,} x {chosen.device}",
        "Step" if chosen.phase_seconds else "Latency": time_text(chosen.seconds),
        "Job time": text.job_text(chosen),
        "Job cost": format_money(chosen.job_cost),
        f"{unit.title()} per second": text.rate_text(chosen),
        f"Cost per million {unit}": text.unit_cost_text(chosen),
    }
    return (Figure(name, value, is_repeated=True) for name, value in values.items() if value != "-")


def _training_cells(choices: Sequence[Choice]) -> tuple[Cells[Choice], Cells[Choice]]:
    """The columns of a training run of a stated size, whose whole layout was searched."""
    costs: Cells[Choice] = {
        "Device": lambda each: each.device,
        ">Count": lambda each: f"{each.layout.devices:,}",
        "Layout": lambda each: each.layout_text or "-",
        ">Batch": lambda each: f"{each.batch} x {each.accumulate}",
        ">Job time": text.job_text,
    }
    costs |= filled({">Job cost": lambda each: format_money(each.job_cost)}, choices)
    details: Cells[Choice] = {
        ">Step": lambda each: time_text(each.seconds),
        f">{text.rate_unit(choices[0]).title()}/s": text.rate_text,
        ">MFU": lambda each: share_text(each.mfu),
        ">Memory": lambda each: bytes_text(each.peak_memory_bytes),
    }
    return costs, details


def _batch_cells(choices: Sequence[Choice]) -> tuple[Cells[Choice], Cells[Choice]]:
    unit = text.rate_unit(choices[0])
    costs: Cells[Choice] = {
        "Device": lambda each: each.device,
        "Layout": lambda each: each.layout_text or "-",
        ">Batch": lambda each: str(each.batch or "-"),
        ">Step" if choices[0].phase_seconds else ">Latency": lambda each: time_text(each.seconds),
        f">{unit.title()}/s": text.rate_text,
    }
    if any(map(text.unit_cost, choices)):
        costs[f">Cost/M {unit}"] = text.unit_cost_text
    else:
        costs[f">Hours/M {unit}"] = lambda each: format_money(each.device_hours_per_million)
    details: Cells[Choice] = {
        ">Memory": lambda each: bytes_text(each.peak_memory_bytes),
        ">Max batch": lambda each: f"{each.largest_batch:,}" if each.largest_batch else "-",
        ">Max context": lambda each: count_text(each.largest_context or None),
        ">First token": lambda each: time_text(each.prefill_seconds),
        ">Per token": lambda each: time_text(each.decode_step_seconds),
        ">Job time": text.job_text,
        ">Job cost": lambda each: format_money(each.job_cost),
    }
    return costs, filled(details, choices)


def rate_wording(plan: ServingPlan) -> PlanWording:
    chosen = plan.best_or_closest
    choices = plan.choices or [chosen]
    layout: Cells[ServingChoice] = {
        "Device": lambda each: each.device,
        ">GPUs": lambda each: f"{each.devices:,}",
        "Layout": lambda each: each.layout_text or "-",
    }
    if len({each.features_text for each in choices}) > 1:
        layout["With"] = lambda each: each.features_text or "-"
    hourly: Cells[ServingChoice] = filled({">Cost/hour": lambda each: format_money(each.cost_per_hour)}, choices)
    per_token = filled({">Cost/M tokens": lambda each: format_money(each.cost_per_million_tokens)}, choices)
    details: Cells[ServingChoice] = {
        ">First token, p99": lambda each: time_text(each.ttft_p99_seconds),
        ">Per token, p99": lambda each: time_text(each.tpot_p99_seconds),
        ">Whole request, p99": lambda each: "-" if each.ttft_p99_seconds else time_text(each.e2el_p99_seconds),
        ">Highest rate": lambda each: count_text(each.max_requests_per_second),
    }
    return PlanWording(
        subtitle=describe_load(chosen),
        verdict=hourly_verdict(chosen) if chosen.hourly_fleets else f"Best: {chosen.description}.",
        figures=serving_figures(
            chosen,
            Figure("Best" if plan.best else "Closest", f"{chosen.devices:,} x {chosen.device}", is_repeated=True),
        ),
        choices_title="The fewest of each device",
        costs=layout | hourly | per_token,
        details=filled(details, choices),
        pareto=layout | hourly | {">Mean latency": lambda each: time_text(each.e2el_seconds)},
        command=list(deployment_sections(chosen)) if plan.best else [],
        sections=[*hourly_sections(chosen), load_charts(choices, [chosen])],
        notes_on=serving_notes,
    )
