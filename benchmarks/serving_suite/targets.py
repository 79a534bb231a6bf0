"""Left-out errors against their targets, and the intervals that they give."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from runcast.fit.intervals import LeftOutError, interval
from serving_suite.left_out import Outcome

COLUMNS = {
    "tpot_ms": "Time per output token",
    "ttft_ms": "Time to first token",
    "output_tokens_per_s": "Throughput",
    "kv_cache_tokens": "Cache size",
}
# For each of the columns: a statistic of the absolute percentage errors, and the most that it may be.
TARGETS = {
    "aiconfigurator": (("mean", 10), ("median", 20), None, None),
    "inferencex": (("mean", 12), ("median", 25), None, None),
    "llm-pilot": (("mean", 12), ("median", 25), ("mean", 12), None),
    "gpustack": (("mean", 15), ("median", 15), ("mean", 12), None),
    "dstack": (None, None, ("mean", 15), None),
    "llmservingsim": (("mean", 8), ("mean", 20), ("mean", 8), None),
    "llm-d-planner": (None, None, None, ("mean", 3)),
}
_INTERVALS = {"ttft": "ttft_ms", "tpot": "tpot_ms", "throughput": "output_tokens_per_s"}
_LARGE_TABLE = 100


def ratios(outcomes: Sequence[Outcome], column: str) -> np.ndarray:
    """Predicted over measured. A run that was refused counts as a prediction of zero."""
    return np.array([(cells[column] or 0) / value for run, cells in outcomes if (value := run.measured(column))])


def _errors(outcomes: Sequence[Outcome], column: str) -> list[LeftOutError]:
    """By engine. A run that its settings cannot explain says nothing of its engine, and counts only among all."""
    errors = []
    for run, cells in outcomes:
        if run.measured(column) and cells[column]:
            ratio, engine = run.measured(column) / cells[column], "" if run.unexplained else run.engine
            errors.append(LeftOutError(ratio, (run.table, run.row["device"]), run.layout, engine))
    return errors


def intervals_of(outcomes: Sequence[Outcome]) -> dict[str, dict[str, list[float]]]:
    errors = {name: _errors(outcomes, column) for name, column in _INTERVALS.items()}
    return {
        engine: {name: interval(known, engine).rounded() for name, known in errors.items()}
        for engine in sorted({each.run.engine for each in outcomes})
    }


def coverage(outcomes: Sequence[Outcome], table: str) -> float:
    """Of times per token. The interval for a layout comes from the other layouts' errors."""
    errors, groups = _errors(outcomes, "tpot_ms"), defaultdict(list)
    for each in outcomes:
        if each.run.table == table:
            groups[each.run.layout, each.run.engine].append(each)
    inside = []
    for (layout, engine), own in groups.items():
        low, high = interval([each for each in errors if each.group != layout], engine)
        inside += [low * ratio <= 1 <= high * ratio for ratio in ratios(own, "tpot_ms")]
    return 100 * float(np.mean(inside))


def report(outcomes: Sequence[Outcome]) -> bool:
    """Prints a Markdown table, and returns whether every target is met."""
    print("| Table | Rows |", " | ".join(COLUMNS.values()), "| In the 80% interval |")
    print("|---" * (len(COLUMNS) + 3) + "|")
    met = []

    def cell(text: str, good: bool) -> str:
        met.append(good)
        return text if good else f"**{text}**"

    for table, targets in TARGETS.items():
        own, cells = [each for each in outcomes if each.run.table == table], []
        for column, target in zip(COLUMNS, targets, strict=True):
            error = target and getattr(np, target[0])(100 * np.abs(ratios(own, column) - 1))
            cells.append(cell(f"{target[0]} {error:.1f}% ({target[1]})", error <= target[1]) if target else "")
        share = coverage(outcomes, table) if len(own) >= _LARGE_TABLE else None
        cells.append("" if share is None else cell(f"{share:.0f}% (70 to 90)", 70 <= share <= 90))
        print(f"| {table} | {len(own)} |", " | ".join(cells), "|")
    refused = sum(not any(cells.values()) for _, cells in outcomes)
    print(f"\nTargets are in brackets, and misses in bold. {refused} rows were refused, and count as 100% wrong.")
    return all(met)
