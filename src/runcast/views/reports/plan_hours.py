"""What a plan for a timed file says of its hours."""

from collections.abc import Iterator

from runcast.jobs.planning.result import HourlyFleet, ServingChoice
from runcast.views.report import Cells, Table, table_of
from runcast.views.reports.simulation import hours_table
from runcast.views.simulation_text import money_text
from runcast.views.wording import count_text, filled


def hourly_verdict(model: str, choice: ServingChoice) -> str:
    verdict = f"The best plan for the peak of {model}'s load is {choice.description}"
    if choice.cost_with_peak_fleet is None:
        return f"{verdict}."
    return (
        f"{verdict}: it costs {money_text(choice, choice.cost_with_peak_fleet)} if it is kept for all "
        f"{len(choice.hourly_fleets):,} hours, and {money_text(choice, choice.cost_with_hourly_fleets)} if it is "
        "scaled by the hour, not counting the time that replicas take to start."
    )


def hourly_sections(choice: ServingChoice) -> Iterator[Table]:
    if not (fleets := choice.hourly_fleets):
        return
    cells: Cells[HourlyFleet] = {
        "Hour": lambda fleet: fleet.start,
        ">Requests": lambda fleet: f"{fleet.requests:,}",
        ">Peak rate": lambda fleet: count_text(fleet.peak_requests_per_second),
        ">Prefill": lambda fleet: f"{fleet.prefill_replicas or 0:,}" if choice.prefill_replicas else "-",
        ">Decode" if choice.prefill_replicas else ">Replicas": lambda fleet: f"{fleet.dp:,}",
        ">GPUs": lambda fleet: f"{fleet.devices:,}",
        ">Cost": lambda fleet: money_text(choice, fleet.cost),
    }
    yield table_of(fleets, filled(cells, fleets), title="The fewest replicas for each hour", is_detail=True)
    yield hours_table(choice, "By the hour, with the fleet for the peak")
