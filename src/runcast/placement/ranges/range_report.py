"""Adding the races of whole graphs to a placement's report."""

from dataclasses import replace

from runcast.placement.backends.protocol import EAGER
from runcast.placement.planning.decisions import PlacementReport
from runcast.placement.ranges.racing import LAYERS
from runcast.placement.ranges.range_planner import RangeOutcome


def with_ranges(
    report: PlacementReport, outcome: RangeOutcome, precision: str | None, *, is_single: bool
) -> PlacementReport:
    """If there is a single example, the headline is for whatever serves it."""
    notes = [
        f"The model does not run as one graph, so it has no range of shapes and no reduced precision: {reason}."
        for reason in dict.fromkeys(outcome.refusals)
    ]
    notes += [
        f"Other batch sizes and lengths run on eager: {reason}." for reason in dict.fromkeys(outcome.why_not_free)
    ]
    used = [each for summary in outcome.summaries for each in summary.contenders if each.status == "used"]
    if precision and outcome.summaries and not any(precision in each.name for each in used):
        notes.append(f"Nothing runs in {precision}: no such contender was both within the tolerance and the fastest.")
    if any(each.name.endswith("static") for each in used):
        notes.append("Static int8 takes its scales from the examples. On inputs unlike them, its error may be larger.")
    serving = {each.backend for plan in outcome.plans for each in plan.winners.values() if each}
    probes = [probe for summary in outcome.summaries for probe in summary.probes if probe.is_example]
    if is_single and probes:
        winner, seconds = probes[0].winner, probes[0].race_seconds
        if winner == LAYERS:
            winner, seconds = report.winner, {report.winner: seconds[LAYERS], EAGER: seconds[EAGER]}
        elif winner not in (EAGER, report.winner):
            notes.append(f"The example runs whole on {winner}. The table of layers is for the plan that it replaces.")
        report = replace(
            report,
            winner=winner,
            seconds=seconds[winner],
            eager_seconds=seconds[EAGER],
            speedup=seconds[EAGER] / seconds[winner],
            race_seconds=dict(sorted(seconds.items(), key=lambda item: item[1])),
        )
    return replace(
        report,
        relative_error=max([report.relative_error, *(each.relative_error or 0.0 for each in used)]),
        backends=tuple(replace(each, status="used") if each.name in serving else each for each in report.backends),
        ranges=tuple(outcome.summaries),
        notes=(*report.notes, *notes),
    )


def with_steps(report: PlacementReport, steps: PlacementReport) -> PlacementReport:
    """`steps` is the report for a step of `generate()`."""
    used = {each.name for each in steps.backends if each.status == "used"}
    # The step's own plan by layer serves one length at most, and is not shown.
    notes = [note for note in steps.notes if "table of layers" not in note and " is pinned to " not in note]
    return replace(
        report,
        relative_error=max(report.relative_error, steps.relative_error),
        planning_seconds=report.planning_seconds + steps.planning_seconds,
        backends=tuple(replace(each, status="used") if each.name in used else each for each in report.backends),
        ranges=(*report.ranges, *(replace(s, shapes=f"a step of generate() at {s.shapes}") for s in steps.ranges)),
        notes=(*report.notes, *(f"generate(): {note}" for note in notes)),
    )
