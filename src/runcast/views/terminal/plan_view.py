"""A plan in the terminal, and the wording that its page shares."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from runcast.base.units import format_bytes, format_count, format_money
from runcast.jobs.planning.framework_settings import trainer_of
from runcast.jobs.planning.ranking import Choice, Plan, describe_choice, layout_text
from runcast.trace.describing import describe_options
from runcast.trace.trace import Trace
from runcast.views.terminal.console import plain, table
from runcast.views.terminal.prediction_view import (
    about,
    bullets,
    footnotes,
    job_text,
    mfu_text,
    rate_text,
    rate_unit,
    time_text,
    unit_cost,
)

_ROWS_SHOWN = 8

Columns = dict[str, Callable[[Choice], str]]


def describe_search(trace: Trace, plan: Plan) -> str:
    words = [word for word in describe_options(trace).split(", ") if not word.startswith("batch")]
    shown = plan.best or plan.closest
    return ", ".join([*words, f"{shown.engine} engine"] if shown else words)


def cost_columns(choices: Sequence[Choice]) -> Columns:
    unit = rate_unit(choices[0])
    if choices[0].settings and choices[0].job_hours:
        return {
            ">Count": lambda each: f"{each.layout.devices:,}",
            "Layout": lambda each: layout_text(each) or "-",
            ">Batch": lambda each: f"{each.batch} x {each.accumulate}",
            ">Job time": job_text,
            **({">Job cost": lambda each: format_money(each.job_cost)} if choices[0].job_cost else {}),
        }
    columns: Columns = {
        "Layout": lambda each: layout_text(each) or "-",
        ">Batch": lambda each: str(each.batch or "-"),
        ">Step" if choices[0].phase_seconds else ">Latency": lambda each: time_text(each.seconds),
        f">{unit.title()}/s": rate_text,
    }
    if any(map(unit_cost, choices)):
        return columns | {f">Cost/M {unit}": lambda each: format_money(unit_cost(each))}
    return columns | {f">Hours/M {unit}": lambda each: format_money(each.device_hours_per_million)}


def detail_columns(choices: Sequence[Choice]) -> Columns:
    if choices[0].settings and choices[0].job_hours:
        return {
            ">Step": lambda each: time_text(each.seconds),
            f">{rate_unit(choices[0]).title()}/s": rate_text,
            ">MFU": mfu_text,
            ">Memory": lambda each: format_bytes(each.peak_memory_bytes or 0),
        }
    offered: dict[str, tuple[str, Callable[[Choice], str]]] = {
        ">Memory": ("peak_memory_bytes", lambda each: format_bytes(each.peak_memory_bytes or 0)),
        ">Max batch": ("largest_batch", lambda each: f"{each.largest_batch or 0:,}"),
        ">Max context": ("largest_context", lambda each: format_count(each.largest_context or 0)),
        ">First token": ("prefill_seconds", lambda each: time_text(each.prefill_seconds)),
        ">Per token": ("decode_step_seconds", lambda each: time_text(each.decode_step_seconds)),
        ">Job time": ("job_hours", job_text),
        ">Job cost": ("job_cost", lambda each: format_money(each.job_cost)),
    }
    return {header: cell for header, (name, cell) in offered.items() if any(getattr(each, name) for each in choices)}


def verdict(plan: Plan) -> str:
    if plan.best is None:
        return plan.problem or ""
    best = plan.best
    latency = f"{time_text(best.seconds)} (80%: {time_text(best.low_seconds)} to {time_text(best.high_seconds)})"
    if not (best.job_hours and best.seconds):
        return f"Best: {describe_choice(best)}, taking {latency}."
    low, high = ((bound or 0) / best.seconds for bound in (best.low_seconds, best.high_seconds))
    job = f"{job_text(best)} ({time_text(best.job_hours * 3600 * low)} to {time_text(best.job_hours * 3600 * high)})"
    cost = f" and costs {format_money(best.job_cost)}" if best.job_cost else ""
    return f"Best: {describe_choice(best)}. A step takes {latency}. The job takes {job}{cost}."


def settings_title(choice: Choice) -> str:
    return f"Settings for {trainer_of(choice.recipe).title}"


def plan_notes(plan: Plan, choices: Sequence[Choice]) -> list[str]:
    judged = f"Limits: {', '.join(plan._search.limits.words())}. They hold at the slow end of the 80% interval."
    return [judged, *plan.notes, *footnotes(choices)]


def _table(title: str | None, choices: Sequence[Choice], columns: Columns) -> Table:
    result = table("Device", *columns, title=title)
    for choice in choices:
        result.add_row(plain(choice.device), *(cell(choice) for cell in columns.values()))
    return result


def _spread(choices: Sequence[Choice]) -> Sequence[Choice]:
    """At most a screenful, with both ends."""
    if len(choices) <= _ROWS_SHOWN:
        return choices
    return [choices[row * (len(choices) - 1) // (_ROWS_SHOWN - 1)] for row in range(_ROWS_SHOWN)]


def plan_view(plan: Plan) -> Iterator[RenderableType]:
    trace = plan._search.trace
    yield Text(plain(f"{trace.name}: {describe_search(trace, plan)}"), style="bold")
    yield from ("", verdict(plan))
    shown = list(plan.choices[:_ROWS_SHOWN])
    if shown:
        yield from ("", _table("The cheapest on each device", shown, cost_columns(shown)))
        yield from ("", _table(None, shown, detail_columns(shown)))
    if len(plan.pareto) > 1:
        yield from ("", _table("Faster for more money", _spread(plan.pareto)[::-1], cost_columns(plan.pareto)))
    if plan.best and plan.best.settings:
        yield from ("", Text(settings_title(plan.best), style="bold"))
        # A wrapped remark could not be pasted. Outside a group, rich would wrap the text all the same.
        yield Group(Text(plan.best.settings, no_wrap=True, overflow="ignore"))
    lines = []
    if more := len(plan.choices) - len(shown):
        lines.append(f"{more} more devices meet the limits; --json and --html list them.")
    if len(plan.excluded) > _ROWS_SHOWN:
        lines.append(f"{len(plan.excluded)} devices were ruled out; --json and --html say why.")
    else:
        lines += [
            f"Ruled out: {about(name, reason)}"
            for name, reason in plan.excluded.items()
            if not verdict(plan).endswith(reason)
        ]
    yield from ("", bullets(lines + plan_notes(plan, [plan.closest] if plan.closest else shown)))
