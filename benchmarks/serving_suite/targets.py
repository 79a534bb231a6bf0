"""Left-out errors against their targets and against a peer."""

from collections.abc import Sequence

import numpy as np

from serving_suite.left_out import INTERVAL_COLUMNS, Fits, Outcome
from serving_suite.runs import MeasuredRun

# Column -> its title, the statistic of its absolute percentage errors, and the most that this may be.
COLUMNS = {
    "tpot_ms": ("Time per output token", np.mean, 12),
    "ttft_ms": ("Time to first token, median", np.median, 25),
    "output_tokens_per_s": ("Throughput", np.mean, 12),
    "kv_cache_tokens": ("Cache size", np.mean, 3),
}
_PEER = "aisimulate"
_MOST_BIAS = 10
_MOST_ERROR_OF_POOLS = 15  # of the time per token
_LARGE_TABLE = 100


def _errors(outcomes: Sequence[Outcome], column: str) -> np.ndarray:
    """In percent. A run that was refused counts as a prediction of zero."""
    ratios = [(cells[column] or 0) / value for run, cells in outcomes if (value := run.measured(column))]
    return 100 * np.abs(np.array(ratios) - 1)


def _step_ratios(outcomes: Sequence[Outcome]) -> dict[MeasuredRun, tuple[str, float]]:
    """Measured over predicted time per token or, where a table lacks that, throughput."""
    found = {}
    for each in outcomes:
        for name in ("throughput", "tpot"):
            if measured := each.run.measured(column := INTERVAL_COLUMNS[name]):
                found[each.run] = name, measured / (each.predicted[column] or np.nan)
    return found


def coverage(outcomes: Sequence[Outcome], fits: Fits) -> float:
    """The percentage inside intervals that come from the other origins' errors."""
    inside = []
    for run, (name, ratio) in _step_ratios(outcomes).items():
        low, high = fits.without[run.origin].intervals[run.interval_kind][name] if ratio > 0 else (1, 1)
        inside.append(low <= ratio <= high)
    return 100 * float(np.mean(inside))


def bias(outcomes: Sequence[Outcome]) -> float:
    """By what percentage predicted steps are slower than measured ones, in the geometric mean."""
    logs = [np.log(ratio) * (-1 if name == "tpot" else 1) for name, ratio in _step_ratios(outcomes).values()]
    return 100 * float(np.expm1(np.nanmean(logs)))


def report(outcomes: Sequence[Outcome], fits: Fits) -> bool:
    """Prints Markdown tables, and returns whether every target is met."""
    met = []

    def cell(text: str, good: bool) -> str:
        met.append(good)
        return text if good else f"**{text}**"

    _print_header("Table", "Rows", *(title for title, _, _ in COLUMNS.values()), "In the 80% interval")
    for table in dict.fromkeys(each.run.table for each in outcomes):
        own, cells = [each for each in outcomes if each.run.table == table], []
        for column, (_, statistic, most) in COLUMNS.items():
            errors = _errors(own, column)
            cells.append(cell(f"{statistic(errors):.1f}%", statistic(errors) <= most) if len(errors) else "")
        share = coverage(own, fits) if _step_ratios(own) else None
        cells.append("" if share is None else cell(f"{share:.0f}%", share >= 60 or len(own) < _LARGE_TABLE))
        print(f"| {table} | {len(own)} |", " | ".join(cells), "|")
    share = coverage(outcomes, fits)
    print(f"\nInside the interval, of all rows: {cell(f'{share:.0f}%', 70 <= share <= 90)}.")
    for vendor in sorted({each.run.job.device.vendor for each in outcomes}):
        own = [each for each in outcomes if each.run.job.device.vendor == vendor and _step_ratios([each])]
        by_origin = ", ".join(
            f"{origin} {bias([each for each in own if each.run.origin == origin]):+.0f}%"
            for origin in dict.fromkeys(each.run.origin for each in own)
        )
        slower = cell(f"{bias(own):+.0f}%", abs(bias(own)) <= _MOST_BIAS)
        print(f"Bias of predicted steps on {vendor}: {slower} ({by_origin}).")
    refused = sum(not any(cells.values()) for _, cells in outcomes)
    print(f"Misses of a target are in bold. {refused} rows were refused, and count as 100% wrong.")
    return all(met)


def report_pools(outcomes: Sequence[Outcome], fits: Fits) -> bool:
    """Of runs with separate pools. Prints a Markdown table, and returns whether their target is met."""
    groups: dict[str, list[Outcome]] = {"All": list(outcomes)}
    for each in sorted(outcomes, key=lambda each: (each.run.row["model"], each.run.row["engine"])):
        groups.setdefault(f"{each.run.row['model']}, {each.run.row['engine']}", []).append(each)
    _print_header(
        "Separate pools", "Rows", "Time per output token", "Time to first token, median", "In the 80% interval"
    )
    for name, own in groups.items():
        tpot, ttft = np.mean(_errors(own, "tpot_ms")), np.median(_errors(own, "ttft_ms"))
        print(f"| {name} | {len(own)} | {tpot:.1f}% | {ttft:.1f}% | {coverage(own, fits):.0f}% |")
    return bool(np.mean(_errors(outcomes, "tpot_ms")) <= _MOST_ERROR_OF_POOLS)


def report_peer(outcomes: Sequence[Outcome]) -> None:
    _print_header("Table", "Figure", "Rows that AISimulate answers", "AISimulate", "runcast")
    for table in dict.fromkeys(each.run.table for each in outcomes):
        for column, (title, statistic, _) in COLUMNS.items():
            own = [each for each in outcomes if each.run.table == table and each.run.measured(f"{_PEER}_{column}")]
            if len(ours := _errors(own, column)):
                peers = _errors([Outcome(run, {column: run.measured(f"{_PEER}_{column}")}) for run, _ in own], column)
                print(f"| {table} | {title} | {len(ours)} | {statistic(peers):.1f}% | {statistic(ours):.1f}% |")


def _print_header(*titles: str) -> None:
    print("|", " | ".join(titles), "|")
    print("|---" * len(titles) + "|")
