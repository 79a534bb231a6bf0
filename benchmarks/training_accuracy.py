"""How well runcast predicts published runs of LLM training, with whole models left out of the fit.

    python benchmarks/training_accuracy.py DATA_DIR

Rows are read as benchmarks/predict_table.py reads them. docs/training.md has the method.
"""

import argparse
import gc
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from training_suite.training_fits import intervals_from, left_out_seconds, observe, observe_attention
from training_suite.training_runs import FOLDS, TrainingRun, read_runs

from runcast import RuncastError
from runcast.base import progress
from runcast.base.files.home import home
from runcast.fit.allocator import fit_allocator
from runcast.fit.training import fit_training
from runcast.runtimes.caching_allocator import FITTED
from runcast.runtimes.peak import total_bytes
from runcast.step.costs.datasheet.evidence import PARALLEL_TRAINING
from runcast.step.costs.datasheet.parameters import SHIPPED, default_parameters, write_parameters
from runcast.step.step import training_situation
from runcast.views.terminal.console import note, show, show_json, table

PEERS = ("calculon_ms", "llm_analysis_ms", "simumax_ms")


def mean_error(pairs: list[tuple[float | None, float | None]], average=np.mean) -> float | None:
    errors = [abs(predicted / measured - 1) for predicted, measured in pairs if predicted and measured]
    return float(average(errors)) if errors else None


def regret(runs: list[TrainingRun], seconds: dict[TrainingRun, float]) -> float | None:
    """How much slower than the best is the layout that we rank first, among runs of one job on the same GPUs."""
    groups: dict[object, list[TrainingRun]] = {}
    for run in runs:
        row = run.row
        samples = int(row["micro_batch"]) * int(row["grad_accumulation"]) * int(row["dp"])
        job = ("device", "gpus", "model", "seq", "dtype", "lora_rank", "quantize", "framework", "series")
        groups.setdefault((samples, *map(row.get, job)), []).append(run)
    lost = [
        min(alike, key=seconds.__getitem__).seconds / min(run.seconds for run in alike) - 1
        for alike in groups.values()
        if len(alike) > 1
    ]
    return float(np.mean(lost)) if lost else None


def scores_of(
    runs: list[TrainingRun], seconds: dict[TrainingRun, float], as_strangers: dict[TrainingRun, float], base
) -> dict[str, dict]:
    folds = range(FOLDS)
    allocators = [fit_allocator([run.memory_run for run in runs if run.fold != fold]) for fold in folds]
    intervals = [
        intervals_from({run: s for run, s in seconds.items() if run.fold != fold}, as_strangers, base) for fold in folds
    ]

    def inside(run: TrainingRun) -> bool:
        known = intervals[run.fold]
        interval = known.get(training_situation(run.lowered.target), known[PARALLEL_TRAINING])
        return interval.holds(run.seconds / seconds[run])

    def reserved_gib(run: TrainingRun) -> float:
        held = run.memory_run
        return (
            allocators[run.fold].reserved_bytes(held.memory, held.cache_causes, held.framework, held.capacity_bytes)
            / 2**30
        )

    scores = {}
    for name in dict.fromkeys(run.table for run in runs):
        own = [run for run in runs if run.table == name]
        timed = [run for run in own if run.seconds]
        times = [(seconds[run], run.seconds) for run in timed]
        scores[name] = {
            "timed": len(timed),
            "mean": mean_error(times),
            "median": mean_error(times, np.median),
            "inside": float(np.mean([*map(inside, timed)])),
            "unseen": mean_error([(as_strangers[run], run.seconds) for run in timed]),
            "peer": mean_error([(run.measured(peer), run.seconds * 1e3) for run in timed for peer in PEERS]),
            "regret": regret(timed, seconds),
            "allocated": mean_error(
                [(total_bytes(run.memory) / 2**30, run.measured("peak_allocated_gib")) for run in own]
            ),
            "reserved": mean_error([(reserved_gib(run), run.measured("peak_reserved_gib")) for run in own]),
            "fits right": float(np.mean([run.memory_run.is_judged_rightly(allocators[run.fold]) for run in own])),
        }
    return scores


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="the folder of training tables, or its parent")
    parser.add_argument("--cache", type=Path, help="where profiles are kept; empty it when the tracer changes")
    parser.add_argument("--write", action="store_true", help="also fit on all rows, and replace the shipped numbers")
    parser.add_argument("--worst", type=int, default=0, metavar="N", help="list so many of each table's worst rows")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to use")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    data = arguments.data / "training" if (arguments.data / "training").is_dir() else arguments.data
    cache = arguments.cache or home() / "training-profiles"
    cache.mkdir(parents=True, exist_ok=True)
    runs, failures = read_runs(data, sorted(path.parent.name for path in data.glob("*/e2e.csv")), cache, arguments.jobs)
    for failure in failures:
        note(f"NOT SCORED: {failure}")
    base, seen = default_parameters(), observe(runs)
    kernels = observe_attention(data)
    seconds, as_strangers = (left_out_seconds(seen, kernels, base, by, arguments.jobs) for by in ("fold", "table"))
    scores = scores_of(runs, seconds, as_strangers, base)
    if arguments.json:
        show_json(scores)
    else:
        shown = table("Table", *(f">{name.title()}" for name in next(iter(scores.values()))))
        for name, (count, *shares) in ((name, of.values()) for name, of in scores.items()):
            shown.add_row(name, str(count), *("-" if each is None else f"{each:.1%}" for each in shares))
        show(shown)
    for name in scores:
        ratios = [(seconds[run] / run.seconds, run.row) for run in seconds if run.table == name]
        for ratio, row in sorted(ratios, key=lambda each: -abs(np.log(each[0])))[: arguments.worst]:
            note(f"{name} {ratio:.2f}: {' '.join(filter(None, list(row.values())[:17]))}")
    if arguments.write:
        fitted = fit_training(seen.only(bool) + kernels, base)
        intervals = {name: each for name, each in base.intervals.items() if " training" not in name}
        intervals |= {name: each.rounded() for name, each in intervals_from(seconds, as_strangers, base).items()}
        write_parameters(replace(fitted, intervals=intervals), SHIPPED)
        allocator = fit_allocator([run.memory_run for run in runs])
        FITTED.write_text(json.dumps(allocator._asdict(), indent=1) + "\n", encoding="utf-8")
    return 1 if failures else 0


if __name__ == "__main__":
    progress.shown.set(True)
    gc.set_threshold(200_000)  # traces are millions of small objects, which the collector would walk again and again
    try:
        sys.exit(main())
    except RuncastError as error:
        note(f"error: {error}")
        sys.exit(2)
