"""What a plan for a timed file says of its hours."""

from collections.abc import Iterator

from runcast.base.units import format_money
from runcast.jobs.planning.result import HourlyFleet, ServingChoice
from runcast.views.report import Cells, Table, table_of
from runcast.views.reports.simulation import hours_table
from runcast.views.wording import count_text, filled


def hourly_verdict(choice: ServingChoice) -> str:
    verdict = f"Best for the peak: {choice.description}."
    if choice.cost_with_peak_fleet is None:
        return verdict
    return (
        f"{verdict} Kept for all {len(choice.hourly_fleets):,} hours it costs "
        f"{format_money(choice.cost_with_peak_fleet)}, and scaled by the hour "
        f"{format_money(choice.cost_with_hourly_fleets)}, without the time that replicas take to start."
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
        ">Cost": lambda fleet: format_money(fleet.cost),
    }
    yield table_of(fleets, filled(cells, fleets), title="The fewest replicas for each hour")
    yield hours_table(choice, "By the hour, with the fleet for the peak")
