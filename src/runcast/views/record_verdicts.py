"""The sentences that the terminal's reports of benchmark records open with."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from runcast.results.benchmark_record import Record
from runcast.views.record_text import workload_text
from runcast.views.report import Report, Table
from runcast.views.wording import counted, listed, time_text

if TYPE_CHECKING:
    from runcast.results.comparison import Comparison

_MOST_NAMED = 6
_OUTCOMES = {
    "slower": "slower",
    "failed": "now failing",
    "faster": "faster",
    "no change": "unchanged",
    "untested": "untested",
    "unmatched": "on one side only",
}


def opened_with(verdict: str, report: Report, notes: Sequence[str] = ()) -> Report:
    """The report under that verdict, with those notes too. Every table but its first becomes a detail."""
    first = next((section for section in report.sections if isinstance(section, Table)), None)
    sections = [
        replace(section, is_detail=True) if isinstance(section, Table) and section is not first else section
        for section in report.sections
    ]
    return replace(report, verdict=verdict, sections=sections, notes=[*notes, *report.notes])


def differences_notes(comparisons: Sequence["Comparison"]) -> list[str]:
    """What else differs between two sides may be the cause of a change."""
    names = list(dict.fromkeys(fact["name"] for each in comparisons for fact in each.to_dict()["differences"]))
    if not names:
        return []
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return [f"The two sides also differ in: {', '.join(names[:_MOST_NAMED])}{more}."]


def bench_verdict(records: Sequence[Record]) -> str:
    timed = [record for record in records if record.median_seconds is not None]
    if not timed:
        return f"{records[0].model} could not be timed on this machine."
    fastest = min(timed, key=lambda record: record.median_seconds or 0)
    takes = f"{fastest.model} takes a median of {time_text(fastest.median_seconds)} on this machine"
    if len(records) == 1:
        return f"{takes}, over {counted(len(fastest.samples_seconds), 'sample')}."
    failed = f"; {len(records) - len(timed)} failed" if len(timed) < len(records) else ""
    return f"{takes} in the quickest of {len(records)} setups ({workload_text(fastest)}){failed}."


def list_verdict(num_shown: int, *, has_more: bool) -> str:
    if has_more:
        return f"These are the newest {counted(num_shown, 'record')} of those that match."
    return "1 record matches." if num_shown == 1 else f"{num_shown} records match, and the newest comes first."


def record_verdict(record: Record) -> str:
    if record.error:
        return f"{record.status.capitalize()}: {record.error}"
    if record.median_seconds is None:
        return f"This record of {record.model} on {record.device} has no time."
    statistic = "a published percentile" if record.is_percentile else "a median"
    return f"{record.model} took {statistic} of {time_text(record.median_seconds)} on {record.device}."


def comparisons_verdict(comparisons: Sequence["Comparison"]) -> str:
    if len(comparisons) == 1:
        return f"{_outcome(comparisons[0], 'the baseline')}."
    counts = Counter(each.verdict for each in comparisons)
    clauses = [
        f"{counts[name]} {'is' if counts[name] == 1 else 'are'} {words}"
        for name, words in _OUTCOMES.items()
        if counts[name]
    ]
    return f"Of {len(comparisons)} workloads, {listed(clauses)}."


def replay_verdict(comparison: "Comparison") -> str:
    return f"On this machine, {_outcome(comparison, 'the original')}."


def _outcome(comparison: "Comparison", other: str) -> str:
    model, change = (comparison.new or comparison.baseline)[0].model, comparison.change
    if comparison.verdict == "failed":
        return f"{model} now fails"
    if change is None:
        return f"{model} cannot be compared with {other}, since one of them has no times"
    takes = f"{model} takes {change.ratio:.2f} times as long as {other}"
    if change.low_ratio is None or change.high_ratio is None:
        return f"{takes}, which is untested"
    interval = f"95% interval {change.low_ratio:.2f}-{change.high_ratio:.2f}"
    return f"{takes} ({interval}), which counts as {_OUTCOMES[comparison.verdict]}"
