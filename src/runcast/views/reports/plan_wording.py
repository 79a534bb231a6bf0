"""What a plan's report says of its choices, which are predictions for a workload and simulations for a rate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from runcast.base.units import format_amount
from runcast.jobs.planning.framework_settings import trainer_of
from runcast.jobs.planning.result import Choice, Plan, ServingChoice, ServingPlan
from runcast.views import prediction_text as text
from runcast.views.notes import Notes
from runcast.views.report import Cells, Code, Figure, Later, Section
from runcast.views.reports.plan_deployment import deployment_sections
from runcast.views.reports.plan_hours import hourly_sections, hourly_verdict
from runcast.views.reports.simulation import describe_load, load_charts, serving_figures, serving_notes, tail_cells
from runcast.views.simulation_text import latency_text, money_text
from runcast.views.wording import (
    bytes_text,
    count_text,
    filled,
    interval_text,
    share_text,
    step_name,
    sure_time_text,
    time_text,
)


@dataclass(frozen=True, kw_only=True)
class PlanWording:
    subtitle: str
    verdict: str  # about the best choice, if there is one
    figures: Sequence[Figure]
    choices_title: str
    main: Cells[Any]  # the columns of the table of choices
    details: Cells[Any]  # and those that only --verbose and a page have
    pareto: Cells[Any]
    command: Sequence[Section] = ()  # what starts the best choice, under the table
    sections: Sequence[Section | Later]  # after the tables
    limit_notes: Sequence[str] = ()
    notes_on: Callable[[Sequence[Any], Sequence[Any]], Notes]  # of all the choices, and of those that are printed


def workload_wording(plan: Plan[Choice]) -> PlanWording:
    chosen = plan.best_or_closest
    choices = plan.choices or [chosen]
    main, details = _training_cells(choices) if chosen.settings and chosen.job_hours else _batch_cells(choices)
    limits, settings = ", ".join(plan.limits.words(chosen.currency)), []
    if plan.best and chosen.settings:
        settings.append(Code(title=f"Settings for {trainer_of(chosen.recipe).title}", text=chosen.settings))
    return PlanWording(
        subtitle=f"{plan.workload}, {chosen.engine} engine",
        verdict=_verdict(plan.model, plan.workload.partition(",")[0], chosen),
        figures=list(_figures(chosen, "Best" if plan.best else "Closest")),
        choices_title="The cheapest on each device",
        main=main,
        details=details,
        pareto=main,
        sections=settings,
        limit_notes=[f"Limits: {limits}. They hold at the slow end of the 80% interval."],
        notes_on=text.footnotes,
    )


def _verdict(model: str, mode: str, best: Choice) -> str:
    step = sure_time_text(best.seconds, best.low_seconds, best.high_seconds)
    if best.job_hours and best.seconds:
        num_steps = best.job_hours * 3600 / best.seconds
        low, high = (num_steps * (bound or 0) for bound in (best.low_seconds, best.high_seconds))
        cost = f" and costs {text.job_cost_text(best)}" if best.job_cost else ""
        outcome = f"the job takes {sure_time_text(best.job_hours * 3600, low, high)}{cost}"
    else:
        cost = f", and a million {text.rate_unit(best)} cost {text.unit_cost_text(best)}"
        outcome = f"{step_name(mode)} takes {step}{cost if text.unit_cost(best) else ''}"
    return f"The best plan for {model} is {best.description}: it fits, and {outcome}."


def _figures(chosen: Choice, name: str) -> Iterator[Figure]:
    unit = text.rate_unit(chosen)
    values = {
        name: f"{chosen.layout.devices:,} x {chosen.device}",
        "Step" if chosen.phase_seconds else "Latency": time_text(chosen.seconds),
        "Job time": text.job_text(chosen),
        "Job cost": text.job_cost_text(chosen),
        f"{unit.title()} per second": text.rate_text(chosen),
        f"Cost per million {unit}": text.unit_cost_text(chosen),
    }
    if chosen.fits is False:
        values = {name: values[name], "Memory": "Does not fit"}
    return (Figure(name, value, is_repeated=True) for name, value in values.items() if value != "-")


def _training_cells(choices: Sequence[Choice]) -> tuple[Cells[Choice], Cells[Choice]]:
    """The main columns and the details of a training run of a stated size, whose whole layout was searched."""
    main: Cells[Choice] = {
        "Device": lambda each: each.device,
        ">Count": lambda each: f"{each.layout.devices:,}",
        "Layout": lambda each: each.layout_text or "-",
        ">Batch": lambda each: f"{each.batch} x {each.accumulate}",
        ">Job time": text.job_text,
    }
    main |= filled({">Job cost": text.job_cost_text}, choices)
    details: Cells[Choice] = {
        ">Step": lambda each: time_text(each.seconds),
        ">80% interval": _interval_text,
        f">{text.rate_unit(choices[0]).title()}/s": text.rate_text,
        ">MFU": lambda each: share_text(each.mfu),
        ">Memory": lambda each: bytes_text(each.peak_memory_bytes),
    }
    return main, details


def _interval_text(choice: Choice) -> str:
    return interval_text(choice.low_seconds, choice.high_seconds)


def _batch_cells(choices: Sequence[Choice]) -> tuple[Cells[Choice], Cells[Choice]]:
    """The main columns and the details."""
    unit = text.rate_unit(choices[0])
    main: Cells[Choice] = {
        "Device": lambda each: each.device,
        "Layout": lambda each: each.layout_text or "-",
        ">Batch": lambda each: str(each.batch or "-"),
        ">Step" if choices[0].phase_seconds else ">Latency": lambda each: time_text(each.seconds),
    }
    per_unit: Cells[Choice] = {f">{unit.title()}/s": text.rate_text}
    if any(map(text.unit_cost, choices)):
        per_unit[f">Cost/M {unit}"] = text.unit_cost_text
    else:
        per_unit[f">Hours/M {unit}"] = lambda each: format_amount(each.device_hours_per_million)
    per_job: Cells[Choice] = filled({">Job time": text.job_text, ">Job cost": text.job_cost_text}, choices)
    details: Cells[Choice] = {
        **(per_unit if per_job else {}),
        ">80% interval": _interval_text,
        ">Memory": lambda each: bytes_text(each.peak_memory_bytes),
        ">Max batch": lambda each: f"{each.largest_batch:,}" if each.largest_batch else "-",
        ">Max context": lambda each: count_text(each.largest_context or None),
        ">First token": lambda each: time_text(each.prefill_seconds),
        ">Per token": lambda each: time_text(each.decode_step_seconds),
    }
    return main | (per_job or per_unit), filled(details, choices)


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
    hourly: Cells[ServingChoice] = filled({">Cost/hour": lambda each: money_text(each, each.cost_per_hour)}, choices)
    details: Cells[ServingChoice] = {
        ">Cost/M tokens": lambda each: money_text(each, each.cost_per_million_tokens),
        ">Highest rate": lambda each: count_text(each.max_requests_per_second),
    }
    return PlanWording(
        subtitle=describe_load(chosen),
        verdict=_rate_verdict(plan.model, chosen),
        figures=serving_figures(
            chosen,
            Figure("Best" if plan.best else "Closest", f"{chosen.devices:,} x {chosen.device}", is_repeated=True),
        ),
        choices_title="The fewest of each device",
        main=layout | hourly | filled({**tail_cells(choices)}, choices),
        details=filled(details, choices),
        pareto=layout | hourly | {">Mean latency": lambda each: time_text(each.e2el_seconds)},
        command=list(deployment_sections(chosen)) if plan.best else [],
        sections=[*hourly_sections(chosen), load_charts(choices, [chosen])],
        notes_on=serving_notes,
    )


def _rate_verdict(model: str, best: ServingChoice) -> str:
    if best.hourly_fleets:
        return hourly_verdict(model, best)
    cost = f", for {money_text(best, best.cost_per_hour)} an hour" if best.cost_per_hour else ""
    latency = latency_text(best)
    return f"The best plan for {model} is {best.description}{cost}{f': {latency}' if latency else ''}."
