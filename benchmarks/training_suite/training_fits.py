"""The training runs as observations, and each run's prediction by a fit that left its whole origin out."""

import csv
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy_suite.fits import in_parallel

from runcast.fit.intervals import LeftOutError
from runcast.fit.observations import Observations, evaluate
from runcast.fit.operator_tables import SingleKernels
from runcast.fit.runs import Run, observe_runs
from runcast.fit.situations import training_intervals
from runcast.fit.training import fit_training
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import cluster_of
from runcast.runtimes.kernels import Attention
from runcast.step.costs.datasheet.datasheet_model import DatasheetModel, KernelTable
from runcast.step.costs.datasheet.parameters import Parameters, training_traits
from runcast.step.matrix_share import matrix_share_of
from runcast.step.step import training_situation

from .training_runs import TrainingRun, sampled, size_of

# An origin counts as so many measurements, which its models share equally: the layouts of one model err together.
_WORTH_OF_AN_ORIGIN = 16
_FITTED_RUNS = 60  # of each origin, at most

ByOrigin = dict[str, list[Observations]]


class Predicted(NamedTuple):
    seconds: float
    situation: str


def _traits(run: TrainingRun) -> tuple[str, ...]:
    return run.lowered.target.runtime.traits + training_traits(run.cluster.device)


def _matrix_share(run: TrainingRun, parameters: Parameters) -> float:
    costs = DatasheetModel(run.cluster, parameters, traits=_traits(run)).price(run.lowered.kernels)
    return matrix_share_of(run.lowered, costs.seconds)


def _observed(runs: Sequence[TrainingRun], weights: Sequence[float], matrix_share: float) -> Observations:
    timings = [Run(run.lowered, run.seconds, weight) for run, weight in zip(runs, weights, strict=True)]
    return replace(observe_runs(runs[0].cluster, timings, traits=_traits(runs[0])), matrix_share=matrix_share)


def observe(timed: Sequence[TrainingRun], data: Path, base: Parameters) -> ByOrigin:
    by_origin: ByOrigin = {}
    for origin in dict.fromkeys(run.table for run in timed):
        runs = sampled([run for run in timed if run.table == origin], _FITTED_RUNS)
        layouts = Counter(size_of(run.row) for run in runs)
        groups: dict[tuple, list[TrainingRun]] = {}
        for run in runs:  # to the nearest tenth, so that runs can be priced together
            groups.setdefault(
                (round(_matrix_share(run, base), 1), run.cluster.device.name, run.cluster.tiers, _traits(run)), []
            ).append(run)
        by_origin[origin] = _observe_attention(data / origin / "attention.csv")
        for (matrix_share, *_), alike in groups.items():
            weights = [_WORTH_OF_AN_ORIGIN / len(layouts) / layouts[size_of(run.row)] for run in alike]
            by_origin[origin].append(_observed(alike, weights, matrix_share))
    return by_origin


def _observe_attention(path: Path) -> list[Observations]:
    """Transformer Engine's kernels, where the origin timed them too."""
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["dtype"] == "bf16"]
    seconds = {}
    for row, backward in product(rows, (False, True)):
        batch, seq, heads, kv_heads = (int(row[name]) for name in ("batch", "seq", "heads", "kv_heads"))
        width = (int(row["qk_head_dim"]) + int(row["v_head_dim"])) // 2
        causal = row["causal"] == "1"
        kernel = Attention(((batch, seq, seq),), heads, kv_heads, width, "bf16", causal, 0, backward, library="cudnn")
        # Some shapes appear again at five times the time, which no whole run bears out.
        taken = float(row["backward_ms" if backward else "forward_ms"]) / 1e3
        seconds[kernel] = min(taken, seconds.get(kernel, taken))
    device, table, times = find_device(rows[0]["device"]), KernelTable(seconds), np.array([*seconds.values()])
    weights = np.full(len(times), _WORTH_OF_AN_ORIGIN / 4 / len(times))
    traits = training_traits(device)
    return [Observations(cluster_of(device), table, SingleKernels(0), times, weights, tuple(table.topics), traits)]


def fit_without(seen: ByOrigin, base: Parameters, left_out: str | None) -> Parameters:
    return fit_training([each for origin, own in seen.items() if origin != left_out for each in own], base)


def fits_without_each(seen: ByOrigin, base: Parameters, jobs: int) -> dict[str, Parameters]:
    fits = in_parallel(lambda origin: fit_without(seen, base, origin), list(seen), jobs, "leaving out each origin")
    return dict(zip(seen, fits, strict=True))


def predict(run: TrainingRun, parameters: Parameters) -> Predicted:
    found = evaluate(_observed([run], [1], _matrix_share(run, parameters)), parameters)
    target = replace(run.lowered.target, node_devices=run.cluster.node_devices)
    return Predicted(float(found.seconds[0]), training_situation(target, found.host_seconds[0] / found.seconds[0]))


def with_intervals(parameters: Parameters, left_out: Mapping[TrainingRun, Predicted]) -> Parameters:
    errors = [
        LeftOutError(run.seconds / each.seconds, run.table, run.table, each.situation) for run, each in left_out.items()
    ]
    intervals = {name: each for name, each in parameters.intervals.items() if " training" not in name}
    if errors:
        intervals |= {name: each.rounded() for name, each in training_intervals(errors, intervals).items()}
    return replace(parameters, intervals=intervals)
