"""How well a profiler trace's kernel time is carried between an H100 and an MI300X.

    python benchmarks/carrying_accuracy.py DATA_DIR
    python benchmarks/carrying_accuracy.py DATA_DIR --write

Each pair of traces is scored, in both directions, by a fit without that pair. docs/explain.md has the method.
"""

import argparse
import csv
import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from kernel_suite.sweeps import existing

from runcast import RuncastError
from runcast.base.files.writing import write_text
from runcast.fit.intervals import LeftOutError, interval
from runcast.fit.profiled import TracedOperators, fit_profiled
from runcast.sources.profiler.priced.carrying import Carrier
from runcast.sources.profiler.reading import read_trace
from runcast.step.costs.datasheet.profiled import SHIPPED_PROFILED, ProfiledFit
from runcast.views.terminal.console import note, show, show_json, table

# The other GPUs' traces are of old software, or of a few kernels on a cold device.
DEVICES = ("h100-sxm", "mi300x")
# The cost model as `predict` uses it, with each operator keeping its whole distance from it.
NOTHING_FITTED = ProfiledFit({}, {}, {}, {}, {"library": 1.0, "own": 1.0}, (1.0, 1.0))


class Traces(NamedTuple):
    alone: list[Carrier]
    pairs: dict[str, list[Carrier]]


class Score(NamedTuple):
    pair: str
    source: str
    target: str
    measured_seconds: float
    left_out_seconds: float
    neutral_seconds: float  # the same, without the starting values that were chosen with the pairs in view
    fitted_seconds: float  # with the pair in the fit, which is no accuracy figure
    unfitted_seconds: float
    datasheet_seconds: float  # by the geometric mean of the ratios of bandwidth and of peak

    def error(self, column: str) -> float:
        return float(getattr(self, f"{column}_seconds") / self.measured_seconds - 1)


COLUMNS = {
    "left_out": "Left out",
    "neutral": "Neutral start",
    "fitted": "In the fit",
    "unfitted": "No fit",
    "datasheet": "Peak ratio",
}


def read_traces(data: Path) -> Traces:
    traces = Traces([], defaultdict(list))
    with existing(data / "traces/index.csv").open(encoding="utf-8", newline="") as index:
        for row in csv.DictReader(index):
            if row["device"] in DEVICES and row["has_shapes"] == "1" and row["rank"] in ("", "0"):
                carrier = Carrier(read_trace(data / "traces" / row["file"]))
                (traces.pairs[row["pair"]] if row["pair"] else traces.alone).append(carrier)
    return traces


def fitted_on(alone: Sequence[Carrier], pairs: Mapping[str, Sequence[Carrier]], neutral: bool = False) -> ProfiledFit:
    def traced(carrier: Carrier) -> TracedOperators:
        return TracedOperators(carrier.known_device(), carrier.operators)

    with_shapes = [each for each in alone if any(operator.kernels for operator in each.operators)]
    paired = [(traced(one), traced(other)) for one, other in pairs.values()]
    return fit_profiled([*map(traced, with_shapes)], paired, neutral_start=neutral)


def score(traces: Traces, fitted: ProfiledFit) -> Iterator[Score]:
    for name, pair in traces.pairs.items():
        others = {other: each for other, each in traces.pairs.items() if other != name}
        fits = (fitted_on(traces.alone, others), fitted_on(traces.alone, others, neutral=True), fitted, NOTHING_FITTED)
        for source, target in (pair, pair[::-1]):
            here, there = source.known_device(), target.known_device()
            carried = [Carrier(source.trace, fit=fit).carry(there) for fit in fits]
            bandwidth = here.memory_bytes_per_second / there.memory_bytes_per_second
            peak = here.flops_per_second["bf16"] / there.flops_per_second["bf16"]
            yield Score(
                name,
                here.name,
                there.name,
                target.trace.kernel_seconds,
                *(each.kernel_seconds for each in carried),
                datasheet_seconds=source.trace.kernel_seconds * (bandwidth * peak) ** 0.5,
            )


def mean_error(scores: Sequence[Score], column: str) -> float:
    return sum(abs(each.error(column)) for each in scores) / len(scores)


def write_fit(fitted: ProfiledFit, scores: Sequence[Score]) -> None:
    errors = [LeftOutError(each.measured_seconds / each.left_out_seconds, each.source, each.pair) for each in scores]
    fitted = replace(fitted, interval=interval(errors, symmetric=True).rounded())
    rounded = json.loads(json.dumps(asdict(fitted)), parse_float=lambda text: round(float(text), 3))
    write_text(SHIPPED_PROFILED, json.dumps(rounded, indent=1) + "\n")


def show_scores(scores: Sequence[Score]) -> None:
    headers = (f">{header}" for header in COLUMNS.values())
    figures = table("Workload", "To", *headers, title="Error of the carried kernel time")
    for each in scores:
        errors = (f"{each.error(column):+.1%}" for column in COLUMNS)
        figures.add_row(each.pair, each.target, *errors)
    figures.add_row("Mean", "", *(f"{mean_error(scores, column):.1%}" for column in COLUMNS))
    show(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="the folder that holds traces/")
    parser.add_argument("--write", action="store_true", help="also write the shipped numbers, fitted on all traces")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    traces = read_traces(arguments.data)
    fitted = fitted_on(traces.alone, traces.pairs)
    scores = list(score(traces, fitted))
    if arguments.write:
        write_fit(fitted, scores)
    if arguments.json:
        show_json([each._asdict() for each in scores])
    else:
        show_scores(scores)


if __name__ == "__main__":
    try:
        main()
    except RuncastError as error:
        note(f"error: {error}")
        sys.exit(2)
