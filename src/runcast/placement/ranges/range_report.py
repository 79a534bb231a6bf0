"""Adding the races of whole graphs to a placement's report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from runcast.placement.backends.protocol import EAGER
from runcast.placement.planning.decisions import ContenderSummary, PlacementReport, ProbeSummary
from runcast.placement.ranges.racing import LAYERS
from runcast.placement.ranges.range_planner import RangeOutcome


def with_ranges(
    report: PlacementReport, outcome: RangeOutcome, precision: str | None, *, is_single: bool
) -> PlacementReport:
    """Adds the ranges to a report. If there is a single example, the headline becomes that of whatever serves it."""
    used = [each for summary in outcome.summaries for each in summary.contenders if each.status == "used"]
    report = replace(report, notes=(*report.notes, *_notes(outcome, used, precision)))
    probes = [probe for summary in outcome.summaries for probe in summary.probes if probe.is_example]
    if is_single and probes:
        report = _with_headline(report, probes[0])
    serving = {each.backend for plan in outcome.plans for each in plan.winners.values() if each}
    return replace(
        report,
        relative_error=max([report.relative_error, *(each.relative_error or 0.0 for each in used)]),
        backends=tuple(replace(each, status="used") if each.name in serving else each for each in report.backends),
        ranges=tuple(outcome.summaries),
    )


def _notes(outcome: RangeOutcome, used: Sequence[ContenderSummary], precision: str | None) -> Iterator[str]:
    for reason in dict.fromkeys(outcome.refusals):
        yield f"The model does not run as one graph, so it has no range of shapes and no reduced precision: {reason}."
    for reason in dict.fromkeys(outcome.why_not_free):
        yield f"Other batch sizes and lengths run on eager: {reason}."
    if precision and outcome.summaries and not any(precision in each.name for each in used):
        yield f"Nothing runs in {precision}: no such contender was both within the tolerance and the fastest."
    if any(each.name.endswith("static") for each in used):
        yield "Static int8 takes its scales from the examples. On inputs unlike them, its error may be larger."


def _with_headline(report: PlacementReport, example: ProbeSummary) -> PlacementReport:
    winner, seconds, notes = example.winner, example.race_seconds, report.notes
    if winner == LAYERS:
        winner, seconds = report.winner, {report.winner: seconds[LAYERS], EAGER: seconds[EAGER]}
    elif winner not in (EAGER, report.winner):
        notes = (*notes, f"The example runs whole on {winner}. The table of layers is for the plan that it replaces.")
    return replace(
        report,
        winner=winner,
        seconds=seconds[winner],
        eager_seconds=seconds[EAGER],
        speedup=seconds[EAGER] / seconds[winner],
        race_seconds=dict(sorted(seconds.items(), key=lambda item: item[1])),
        notes=notes,
    )


def with_steps(report: PlacementReport, steps: PlacementReport) -> PlacementReport:
    """Adds `steps`, the report for a step of `generate()`, to the report for the prompt."""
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
