"""A plan for a rate of requests in the terminal, and the wording that its page shares."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.segment import Segment, Segments
from rich.text import Text

from runcast.base.units import format_money
from runcast.jobs.planning.serving_plan import ServingChoice, ServingPlan
from runcast.views.terminal.console import plain
from runcast.views.terminal.prediction_view import about, bullets, time_text
from runcast.views.terminal.simulation_view import (
    Columns,
    columns_of,
    count_text,
    describe_serving,
    device_table,
    shared_notes,
)

_ROWS_SHOWN = 8


def choice_columns(choices: Sequence[ServingChoice]) -> tuple[Columns, Columns]:
    layout: Columns = {">GPUs": lambda each: f"{each.devices:,}", "Layout": lambda each: each.layout_text or "-"}
    costs = {">Cost/hour": "cost_per_hour", ">Cost/M tokens": "cost_per_million_tokens"}
    latencies = {">First token, p99": "ttft_p99_seconds", ">Per token, p99": "tpot_p99_seconds"}
    return (
        layout | columns_of(choices, {header: (name, format_money) for header, name in costs.items()}),
        columns_of(choices, {header: (name, time_text) for header, name in latencies.items()})
        | {">Highest rate": lambda each: count_text(each.max_requests_per_second)},
    )


def verdict(plan: ServingPlan) -> str:
    if plan.best is None:
        return plan.problem or ""
    return f"Best: {plan.best.description}."


def starting(choice: ServingChoice) -> str:
    release = f"vLLM {choice.engine_version}"
    if choice.worker_commands:
        release += ", one line on each node"
    if choice.dp > 1:
        return f"Start {choice.dp:,} of these behind a load balancer ({release}):"
    return f"Start it with ({release}):"


def command_lines(choice: ServingChoice) -> list[str]:
    return [choice.command, *choice.worker_commands] if choice.command else []


def serving_plan_view(plan: ServingPlan) -> Iterator[RenderableType]:
    first, shown = plan.best or plan.closest, plan.choices[:_ROWS_SHOWN]
    assert first is not None
    yield Text(plain(f"{first.model}: {describe_serving(first, layout=False)}"), style="bold")
    yield from ("", verdict(plan))
    if plan.best and plan.best.command:
        commands = [Segment(plain(line) + "\n") for line in command_lines(plan.best)]
        yield from (starting(plan.best), "", Segments(commands))  # never wrapped
    if shown:
        costs, latencies = choice_columns(shown)
        yield from ("", device_table("The fewest of each device", shown, costs))
        yield from ("", device_table(None, shown, latencies))
    lines = []
    if more := len(plan.choices) - len(shown):
        lines.append(f"{more} more devices meet the limits; --json and --html list them.")
    if len(plan.excluded) > _ROWS_SHOWN:
        lines.append(f"{len(plan.excluded)} devices do not meet the limits; --json and --html say why.")
    else:
        others = {name: reason for name, reason in plan.excluded.items() if not verdict(plan).endswith(reason)}
        lines += [f"Ruled out: {about(name, reason)}" for name, reason in others.items()]
    yield from ("", bullets([*lines, *plan.notes, *shared_notes(shown or [first])]))
