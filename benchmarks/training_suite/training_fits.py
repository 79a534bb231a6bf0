"""The training runs as observations, and each run's prediction by a fit that left it out."""

import csv
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from operator import attrgetter
from pathlib import Path

import numpy as np
from accuracy_suite.fits import WholeModels, in_parallel

from runcast.fit.intervals import Interval, LeftOutError
from runcast.fit.observations import Observations, evaluate
from runcast.fit.operator_tables import SingleKernels
from runcast.fit.runs import Run, observe_runs
from runcast.fit.situations import training_intervals
from runcast.fit.training import fit_training
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import cluster_of
from runcast.runtimes.catalogue import FRAMEWORKS
from runcast.runtimes.kernels import Attention
from runcast.step.costs.datasheet.datasheet_model import DatasheetModel, KernelTable
from runcast.step.costs.datasheet.parameters import Parameters, default_parameters, training_traits
from runcast.step.matrix_share import matrix_share_of
from runcast.step.step import training_situation

from .training_runs import TrainingRun, size_of

# The layouts of one model err together, so all of them count as about this many measurements.
_WORTH_OF_A_MODEL = 12


def _matrix_share(run: TrainingRun) -> float:
    """To the nearest twentieth, so that runs can be priced together."""
    traits = run.lowered.target.runtime.traits + training_traits(run.cluster.device)
    costs = DatasheetModel(run.cluster, default_parameters(), traits=traits).price(run.lowered.kernels)
    return round(20 * matrix_share_of(run.lowered, costs.seconds)) / 20


def observe(runs: Sequence[TrainingRun]) -> WholeModels:
    timed = [run for run in runs if run.seconds]
    counts = Counter((run.table, size_of(run.row)) for run in timed)
    groups: dict[object, list[TrainingRun]] = {}
    for run in timed:
        setup = run.cluster.device.name, run.cluster.tiers, run.lowered.target.runtime.traits, _matrix_share(run)
        groups.setdefault(setup, []).append(run)

    def timing(run: TrainingRun) -> Run:
        return Run(run.lowered, run.seconds, min(1, _WORTH_OF_A_MODEL / counts[run.table, size_of(run.row)]))

    def observed(alike: list[TrainingRun]) -> Observations:
        traits = alike[0].lowered.target.runtime.traits + training_traits(alike[0].cluster.device)
        seen = observe_runs(alike[0].cluster, [*map(timing, alike)], traits=traits)
        return replace(seen, matrix_share=_matrix_share(alike[0]))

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
        traits = FRAMEWORKS["megatron"].traits + training_traits(device)
        weights = np.full(len(times), _WORTH_OF_A_MODEL / len(times))
        found.append(
            Observations(cluster_of(device), table, SingleKernels(0), times, weights, tuple(table.topics), traits)
        )
    return found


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

    def without(left_out: object) -> Parameters:
        return fit_training(seen.only(lambda run: group(run) != left_out) + kernels, base)

    fits = in_parallel(without, groups, jobs, f"leaving out each {by}")
    found: dict[TrainingRun, float] = {}
    for out, parameters in zip(groups, fits, strict=True):
        found |= predicted_seconds(seen, parameters, lambda run, out=out: group(run) == out)
    return found


def intervals_from(
    seconds: dict[TrainingRun, float], as_strangers: dict[TrainingRun, float], base: Parameters
) -> dict[str, Interval]:
    """For the runs of `seconds`, which were predicted without their model. `as_strangers` are without their table."""
    new_models, new_frameworks = [], []
    for run in seconds:
        source, situation = (run.table, run.cluster.device.name), training_situation(run.lowered.target)
        new_models.append(LeftOutError(run.seconds / seconds[run], source, (run.table, size_of(run.row)), situation))
        new_frameworks.append(LeftOutError(run.seconds / as_strangers[run], source, run.table, situation))
    return training_intervals(new_models, new_frameworks, base.intervals)
