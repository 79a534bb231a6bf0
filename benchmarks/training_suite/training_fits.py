"""The second fit, of what only whole training runs show, and its predictions of the runs that it left out."""

import csv
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from operator import attrgetter
from pathlib import Path

import numpy as np
from accuracy_suite.fits import WholeModels, in_parallel

from runcast.fit.observations import Observations, evaluate
from runcast.fit.operator_tables import SingleKernels
from runcast.fit.priors import prior_parameters
from runcast.fit.runs import Run, observe_runs
from runcast.fit.solver import fit, training_only
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import cluster_of
from runcast.runtimes.kernels import Attention
from runcast.runtimes.recipe import Recipe
from runcast.step.costs.datasheet.datasheet_model import KernelTable
from runcast.step.costs.datasheet.evidence import NEW_GPU, PARALLEL_TRAINING
from runcast.step.costs.datasheet.parameters import TRAINING_TRAITS, Parameters, training_traits
from runcast.step.step import training_situation

from .training_runs import TrainingRun, size_of

# The layouts of one model err together, so all of them count as about this many measurements.
_WORTH_OF_A_MODEL = 12
_QUANTILES = (0.08, 0.92)
_SLOW_HOST = 4
_LEAST_ROWS, _LEAST_MODELS, _LEAST_MARGIN = 20, 2, 1.04


def without_training(parameters: Parameters) -> Parameters:
    def of_training(trait: str) -> bool:
        return trait.partition("=")[0] in TRAINING_TRAITS

    kept = {trait: of for trait, of in parameters.factors.items() if not of_training(trait)}
    believed = {trait: of for trait, of in prior_parameters().factors.items() if of_training(trait)}
    return replace(parameters, factors=kept | believed)


def observe(runs: Sequence[TrainingRun]) -> WholeModels:
    timed = [run for run in runs if run.seconds]
    counts = Counter((run.table, size_of(run.row)) for run in timed)
    groups: dict[object, list[TrainingRun]] = {}
    for run in timed:
        groups.setdefault((run.cluster.device.name, run.cluster.tiers, run.lowered.target.runtime.traits), []).append(
            run
        )

    def timing(run: TrainingRun) -> Run:
        return Run(run.lowered, run.seconds, min(1, _WORTH_OF_A_MODEL / counts[run.table, size_of(run.row)]))

    def observed(alike: list[TrainingRun]) -> Observations:
        traits = alike[0].lowered.target.runtime.traits + training_traits(alike[0].cluster.device)
        return observe_runs(alike[0].cluster, [*map(timing, alike)], traits=traits)

    return WholeModels([(observed(alike), alike) for alike in groups.values()])


def observe_attention(data: Path) -> list[Observations]:
    """Transformer Engine's kernels, as Megatron runs them."""
    found = []
    for path in sorted(data.glob("*/attention.csv")):
        with path.open(newline="", encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row["dtype"] == "bf16"]
        seconds = {}
        for row, backward in product(rows, (False, True)):
            batch, seq, heads, kv_heads = (int(row[name]) for name in ("batch", "seq", "heads", "kv_heads"))
            width = (int(row["qk_head_dim"]) + int(row["v_head_dim"])) // 2
            kernel = Attention(((batch, seq, seq),), heads, kv_heads, width, "bf16", row["causal"] == "1", 0, backward)
            # Some shapes appear again at five times the time, which no whole run bears out.
            taken = float(row["backward_ms" if backward else "forward_ms"]) / 1e3
            seconds[kernel] = min(taken, seconds.get(kernel, taken))
        device, table, times = find_device(rows[0]["device"]), KernelTable(seconds), np.array([*seconds.values()])
        traits = Recipe(framework="megatron").traits + training_traits(device)
        weights = np.full(len(times), _WORTH_OF_A_MODEL / len(times))
        found.append(
            Observations(cluster_of(device), table, SingleKernels(0), times, weights, tuple(table.topics), traits)
        )
    return found


def fit_runs(
    seen: WholeModels, kernels: list[Observations], base: Parameters, keep: Callable[[TrainingRun], bool] = bool
) -> Parameters:
    parts = seen.only(keep)
    # A host that keeps ahead of the device leaves no trace in the times, so the search starts from a slow one.
    traits = {trait for part in parts if part.weights.any() for trait in part.traits if trait.startswith("layers=")}
    slow = {trait: {"host.slowness": _SLOW_HOST} for trait in traits}
    start = replace(base, factors=base.factors | slow)
    return fit(parts + kernels, base=base, freedom=training_only, start=start, rounds=15)


def predicted_seconds(
    seen: WholeModels, parameters: Parameters, wanted: Callable[[TrainingRun], bool] = bool
) -> dict[TrainingRun, float]:
    return {
        run: float(seconds)
        for part, runs in seen.parts
        if any(map(wanted, runs))
        for run, seconds in zip(runs, evaluate(part, parameters).seconds, strict=True)
        if wanted(run)
    }


def left_out_seconds(
    seen: WholeModels, kernels: list[Observations], base: Parameters, by: str, jobs: int
) -> dict[TrainingRun, float]:
    """Each run, from a fit without the runs that have the same `by`: its fold or its table."""
    group = attrgetter(by)
    groups = sorted({group(run) for _, runs in seen.parts for run in runs})
    fits = in_parallel(
        lambda out: fit_runs(seen, kernels, base, lambda run: group(run) != out), groups, jobs, f"leaving out each {by}"
    )
    found: dict[TrainingRun, float] = {}
    for out, parameters in zip(groups, fits, strict=True):
        found |= predicted_seconds(seen, parameters, lambda run, out=out: group(run) == out)
    return found


def training_intervals(
    seconds: dict[TrainingRun, float], as_strangers: dict[TrainingRun, float], base: Parameters
) -> dict[str, list[float]]:
    """A framework with enough runs has its own. Any other gets that of frameworks which the fit had not seen."""

    def bounds(runs: list[TrainingRun], seconds: dict[TrainingRun, float]) -> list[float]:
        sizes = Counter(run.table for run in runs)
        ratios, weights = [run.seconds / seconds[run] for run in runs], [1 / sizes[run.table] for run in runs]
        low, high = np.quantile(ratios, _QUANTILES, weights=weights, method="inverted_cdf")
        return [min(low, 1 / _LEAST_MARGIN), max(high, _LEAST_MARGIN)]

    found = {PARALLEL_TRAINING: bounds(list(seconds), as_strangers)}
    for situation in sorted({training_situation(run.lowered.target) for run in seconds}):
        own = [run for run in seconds if training_situation(run.lowered.target) == situation]
        if len(own) >= _LEAST_ROWS and len({size_of(run.row) for run in own}) >= _LEAST_MODELS:
            found[situation] = bounds(own, seconds)
    # On a GPU that ran no whole model, the error of its kernels comes on top.
    kernels = np.log(base.intervals.get("eager" + NEW_GPU, (1, 1)))
    found |= {name + NEW_GPU: np.exp(np.hypot(np.log(of), kernels) * (-1, 1)) for name, of in found.items()}
    return {name: [round(float(each), 3) for each in of] for name, of in found.items()}
