"""How well runcast predicts published runs of LLM training, with each table's whole origin left out of the fit.

    python benchmarks/training_accuracy.py DATA_DIR

Rows are read as benchmarks/predict_table.py reads them. docs/training.md has the method.
"""

import argparse
import gc
import json
import os
import sys
from pathlib import Path

import numpy as np
from training_suite.training_fits import Predicted, fit_without, fits_without_each, observe, predict, with_intervals
from training_suite.training_runs import Refusal, TrainingRun, is_timed, read_runs

from runcast import RuncastError
from runcast.base import progress
from runcast.base.files.home import home
from runcast.fit.allocator import fit_allocator
from runcast.runtimes.caching_allocator import FITTED
from runcast.runtimes.peak import total_bytes
from runcast.step.costs.datasheet import evidence
from runcast.step.costs.datasheet.parameters import SHIPPED, Parameters, default_parameters, write_parameters
from runcast.views.terminal.console import note, show, show_json, table

PEERS = ("calculon_ms", "llm_analysis_ms", "simumax_ms")


def mean_error(pairs: list[tuple[float | None, float | None]]) -> float | None:
    errors = [abs(predicted / measured - 1) for predicted, measured in pairs if predicted and measured]
    return float(np.mean(errors)) if errors else None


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


def time_scores(left_out: dict[TrainingRun, Predicted], refusals: list[Refusal], fit: Parameters) -> dict:
    """Of one origin. A refusal is 100% off, and outside its interval."""
    ratios = np.array([each.seconds / run.seconds for run, each in left_out.items()])
    errors = [*np.abs(ratios - 1), *(1.0 for each in refusals if is_timed(each.row))]
    inside = 0
    for run, each in left_out.items():
        low, high = evidence.interval(run.cluster.device, each.situation, fit)
        inside += low <= run.seconds / each.seconds <= high
    return {
        "timed": len(errors),
        "mean": float(np.mean(errors)),
        "median": float(np.median(errors)),
        "bias": float(np.exp(np.mean(np.log(ratios))) - 1),
        "inside": inside / len(errors),
        "peer": mean_error([(run.measured(peer), run.seconds * 1e3) for run in left_out for peer in PEERS]),
        "regret": regret(list(left_out), {run: each.seconds for run, each in left_out.items()}),
    }


def memory_scores(runs: list[TrainingRun], origin: str) -> dict:
    own = [run for run in runs if run.table == origin]
    allocator = fit_allocator([run.memory_run for run in runs if run.table != origin])

    def reserved_gib(run: TrainingRun) -> float:
        held = run.memory_run
        return allocator.reserved_bytes(held.memory, held.cache_causes, held.capacity_bytes) / 2**30

    return {
        "allocated": mean_error([(total_bytes(run.memory) / 2**30, run.measured("peak_allocated_gib")) for run in own]),
        "reserved": mean_error([(reserved_gib(run), run.measured("peak_reserved_gib")) for run in own]),
        "fits right": float(np.mean([run.memory_run.is_judged_rightly(allocator) for run in own])),
    }


def show_scores(scores: dict[str, dict]) -> None:
    shown = table("Origin", *(f">{name.title()}" for name in next(iter(scores.values()))))
    for name, (count, *shares) in ((name, of.values()) for name, of in scores.items()):
        shown.add_row(name, str(count), *("-" if each is None else f"{each:.1%}" for each in shares))
    show(shown)
    counts, means, inside = (np.array([each[name] for each in scores.values()]) for name in ("timed", "mean", "inside"))
    print(f"Over the origins: {means.mean():.1%} off. Inside the interval: {inside.mean():.0%} by origin, ", end="")
    print(f"{inside @ counts / counts.sum():.0%} by row.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="the folder of training tables, or its parent")
    parser.add_argument("--cache", type=Path, help="where profiles are kept; empty it when the tracer changes")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--write", action="store_true", help="also fit on all origins, and replace the shipped numbers")
    what.add_argument("--sample", type=int, metavar="N", help="take only so many timed rows of each table")
    parser.add_argument("--fits", type=Path, metavar="FOLDER", help="save without-ORIGIN.json for RUNCAST_PARAMETERS")
    parser.add_argument("--worst", type=int, default=0, metavar="N", help="list so many of each table's worst rows")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to use")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    data = arguments.data / "training" if (arguments.data / "training").is_dir() else arguments.data
    cache = arguments.cache or home() / "training-profiles"
    cache.mkdir(parents=True, exist_ok=True)
    runs, refusals = read_runs(data, cache, arguments.jobs, arguments.sample)
    for each in refusals:
        note(f"REFUSED: {each.table}, {each.row['model']}: {each.reason}")
    base, timed = default_parameters(), [run for run in runs if run.seconds]
    seen = observe(timed, data, base)
    if len(seen) < 2:
        raise RuncastError(f"an origin is scored by a fit on the others, and {data} holds fewer than two.")
    fits = fits_without_each(seen, base, arguments.jobs)
    left_out = {run: predict(run, fits[run.table]) for run in timed}

    scores = {}
    for origin in seen:
        own = {run: each for run, each in left_out.items() if run.table == origin}
        fit = with_intervals(fits[origin], {run: each for run, each in left_out.items() if run not in own})
        refused = [each for each in refusals if each.table == origin]
        scores[origin] = time_scores(own, refused, fit) | memory_scores(runs, origin)
        if arguments.fits:
            arguments.fits.mkdir(parents=True, exist_ok=True)
            write_parameters(fit, arguments.fits / f"without-{origin}.json")
        ratios = [(each.seconds / run.seconds, run.row) for run, each in own.items()]
        for ratio, row in sorted(ratios, key=lambda each: -abs(np.log(each[0])))[: arguments.worst]:
            note(f"{origin} {ratio:.2f}: {' '.join(filter(None, list(row.values())[:17]))}")
    (show_json if arguments.json else show_scores)(scores)

    if arguments.write:
        write_parameters(with_intervals(fit_without(seen, base, None), left_out), SHIPPED)
        allocator = fit_allocator([run.memory_run for run in runs])
        FITTED.write_text(json.dumps(allocator._asdict(), indent=1) + "\n", encoding="utf-8")
    return 1 if refusals else 0


if __name__ == "__main__":
    progress.shown.set(True)
    gc.set_threshold(200_000)  # traces are millions of small objects, which the collector would walk again and again
    try:
        sys.exit(main())
    except RuncastError as error:
        note(f"error: {error}")
        sys.exit(2)
