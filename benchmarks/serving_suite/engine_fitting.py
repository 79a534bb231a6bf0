"""Fit what engines' hosts and kernels cost.

Which requests share which step hardly depends on how long steps take. So each run is simulated once and reduced to a
few typical steps, each with its share of each measured figure. The fit then reprices only those steps.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import log2

import numpy as np
from scipy.optimize import least_squares

from runcast.runtimes.serving_fit import ServingFit
from runcast.step.costs.cost_model import Array
from runcast.step.engine_costs import KERNEL_FACTORS, LAUNCH_OVERLAP, seconds_by_factor
from runcast.step.pricing import price
from runcast.step.serving import model_on
from serving_suite.runs import MeasuredRun

KERNELS = KERNEL_FACTORS
# Name -> the value expected before any fit, and the bounds of its physical range.
HOST = {
    "step_us": (300, 20, 20000),
    "sequence_us": (5, 0.1, 1000),
    "stream_us": (15, 1, 1000),
    "launch_cost": (1, 0.1, 10),
    "request_ms": (10, 1, 100),
    "prompt_token_us": (2, 0.5, 20),
}
MEMORY = {"logit_bytes": (12, 4, 40), "runtime_gib": (0.5, 0.1, 2), "peers_gib": (1, 0.1, 4)}
PRIORS = dict.fromkeys(KERNELS, (1, 0.4, 3)) | {"attention.decode": (1, 0.7, 12), "attention.triton": (2, 1, 6)} | HOST
# Spreads are standard deviations of logarithms: of a shared value round its prior, and of an engine's own round that.
SHARED = dict.fromkeys(KERNELS, 0.35) | dict.fromkeys(HOST, 1.0)
# A product of one row only streams its weights, at a bandwidth that is well known.
SHARED |= {name: 0.1 for name in KERNELS if name.endswith(".start") and not name.startswith(("stream", "link"))}
OWN = dict.fromkeys(KERNELS, 0.07) | dict.fromkeys(HOST, 1.0)
OWN["attention.decode"] = 0.4  # an engine without a paged cache copies it in every step
# Column -> the error that is taken as noise.
FIGURES = {"tpot_ms": 0.06, "ttft_ms": 0.2, "output_tokens_per_s": 0.06}
_OTHER_SCHEDULE = 0.5


@dataclass(frozen=True, eq=False)
class Sketch:
    run: MeasuredRun
    engine: str
    parts: Array  # [step, KERNELS] in seconds
    requests: Array  # in each step
    launches: Array  # microseconds of launching kernels one by one, in a step that no graph replays
    seconds: Array
    shares: Array  # [FIGURES, step]
    front_end: Array  # [FIGURES, 2]: the shares of request_ms and prompt_token_us, for each unit of them
    predicted: Array  # FIGURES


def sketch(run: MeasuredRun, fit: ServingFit) -> Sketch | None:
    if (simulation := run.simulate(fit)) is None or simulation._run is None:
        return None
    replica, _, served = simulation._run
    assert served is not None
    job, log, fitted = replica.job, served.schedulers[0].log, replica.job.engine.fitted
    arrival, first, finish, prompt, output = np.array(
        [(each.arrival, each.first_token, each.finish, each.prompt, each.output) for each in served.requests]
    ).T
    start, end, count = np.array([each[:3] for each in log]).T
    ready = arrival + fitted["request_ms"] * 1e-3 + fitted["prompt_token_us"] * 1e-6 * prompt
    per_token = (output > 1) / np.maximum(output - 1, 1)
    shares = np.array(
        [
            _overlap(first, finish, per_token, start, end) / ((finish - first) * per_token).sum(),
            _overlap(ready, first, np.ones_like(first), start, end) / (first - arrival).sum(),
            (end - start) / (simulation.duration_seconds or 1),
        ]
    )
    groups: dict[tuple[int, int], list[int]] = {}
    for number, each in enumerate(log):
        sizes = (each.decoding, sum(tokens for tokens, _ in each.chunks))
        groups.setdefault((round(log2(1 + sizes[0])), round(log2(1 + sizes[1]))), []).append(number)
    seconds, typical = (end - start) / count, []
    for members in groups.values():
        mean = np.average(seconds[members], weights=(end - start)[members])
        typical.append(members[np.abs(seconds[members] - mean).argmin()])
    shapes = [replica.table.shape_of(log[each].decoding, log[each].context, log[each].chunks) for each in typical]
    priced = price(job, shapes)
    steps = [schedule.engine_step for schedule in priced.lowered.schedules]
    by_launch = seconds_by_factor(priced.timeline.engine_launches, priced.costs.seconds, job.device)
    is_replayed = np.array([job.engine.facts.replays(each.tokens, each.context, each.has_prompts) for each in steps])
    grouped = np.array([shares[:, members].sum(axis=1) for members in groups.values()]).T
    front = np.array([1e-3, 1e-6 * prompt.mean()])
    front /= front @ (fitted["request_ms"], fitted["prompt_token_us"])
    return Sketch(
        run,
        job.engine.facts.label,
        parts=np.add.reduceat(by_launch, priced.timeline.starts[:-1])[:, : len(KERNELS)],
        requests=np.array([each.requests for each in steps]),
        launches=np.where(is_replayed, 0, 1e6 * priced.engine_host.launch_seconds / fitted["launch_cost"]),
        seconds=priced.path.seconds + priced.between,
        shares=grouped,
        front_end=np.outer(1 - grouped.sum(axis=1), front),
        predicted=np.array(
            [
                1e3 * (simulation.tpot_seconds or 0),
                1e3 * (simulation.ttft_seconds or 0),
                simulation.output_tokens_per_second,
            ]
        ),
    )


def _overlap(begins: Array, ends: Array, weights: Array, start: Array, end: Array) -> Array:
    """For each step, the weighted time that it shares with the requests' stretches."""
    times = np.concatenate((begins, ends))
    order = times.argsort()
    level = np.concatenate((weights, -weights))[order].cumsum()
    total = np.concatenate(([0], (level[:-1] * np.diff(times[order])).cumsum()))
    return np.interp(end, times[order], total) - np.interp(start, times[order], total)


class Problem:
    """Its unknowns are logarithms: of the shared values against their priors, and of each engine's against those."""

    def __init__(self, sketches: Sequence[Sketch]) -> None:
        self.owners = ["", *sorted({each.engine for each in sketches})]
        self.owned = np.array([[owner in ("", each.engine) for owner in self.owners] for each in sketches], float)
        self.run_of = np.repeat(np.arange(len(sketches)), [len(each.seconds) for each in sketches])
        self.parts, self.requests, self.launches = (
            np.concatenate([getattr(each, name) for each in sketches]) for name in ("parts", "requests", "launches")
        )
        self.weights = np.concatenate([each.shares / each.seconds for each in sketches], axis=1)
        self.front_end = np.array([each.front_end for each in sketches])
        self.predicted = np.array([each.predicted for each in sketches])
        self.measured = np.array([[each.run.measured(name) or np.nan for name in FIGURES] for each in sketches])
        # Rows that differ only in load are nearly one test, and a large table is nearly one source.
        series = Counter(self._series(each.run) for each in sketches)
        self.trust = np.array([series[self._series(each.run)] ** -0.5 for each in sketches])
        self.prior, self.low, self.high = np.log(np.array(list(PRIORS.values()), float)).T
        spreads = [OWN if owner else SHARED for owner in self.owners]
        self.spreads = np.array([[each[name] for name in PRIORS] for each in spreads])

    @staticmethod
    def _series(run: MeasuredRun) -> tuple[str, ...]:
        return *run.layout, *(run.row[name] for name in ("device", "engine", "engine_version", "quantize"))

    def values(self, logarithms: Array) -> Array:
        return np.exp(np.clip(self.prior + logarithms, self.low, self.high))

    def ratios(self, x: Array) -> tuple[Array, Array]:
        """The logarithm of predicted over measured as [run, figure], and its slope in each logarithm of a value."""
        values = self.values(self.owned @ x)
        of_step, kernels = values[self.run_of], len(KERNELS)
        terms = np.zeros_like(of_step)
        terms[:, :kernels] = self.parts * of_step[:, :kernels]
        counts = np.stack([np.ones_like(self.requests), self.requests, self.requests, self.launches], axis=1)
        terms[:, kernels : kernels + 4] = 1e-6 * counts * of_step[:, kernels : kernels + 4]
        stream, launch = kernels + 2, kernels + 3
        device, host = terms[:, :kernels].sum(axis=1), terms[:, launch].copy()
        both = (device**LAUNCH_OVERLAP + host**LAUNCH_OVERLAP) ** (1 / LAUNCH_OVERLAP)
        terms[:, :kernels] *= ((device / both) ** (LAUNCH_OVERLAP - 1))[:, None]
        terms[:, launch] *= (host / both) ** (LAUNCH_OVERLAP - 1)
        by_stream = 2 * terms[:, stream] > terms.sum(axis=1)
        terms *= by_stream[:, None] == (np.arange(terms.shape[1]) == stream)
        starts = np.flatnonzero(np.diff(self.run_of, prepend=-1))
        sums = np.stack([np.add.reduceat(terms * weights[:, None], starts) for weights in self.weights], axis=1)
        sums[:, :, -2:] = self.front_end * values[:, None, -2:]
        total, sign = sums.sum(axis=2), np.array([1, 1, -1])
        return np.log(self.predicted / self.measured) + sign * np.log(total), sums * (sign / total)[:, :, None]

    def solve(self, used: Array) -> Array:
        """[owner, name]"""
        known = np.isfinite(self.measured) & used[:, None]
        runs, noise = np.nonzero(known)[0], np.array(list(FIGURES.values()))[np.nonzero(known)[1]]
        kinds, kind_of = np.unique(self.owned[runs], axis=0, return_inverse=True)
        x = np.zeros_like(self.spreads)
        for _ in range(25):  # Gauss-Newton, reweighted so that an error counts by its size and not by its square
            errors, slopes = self.ratios(x)
            # A run whose first tokens are far off was scheduled in some other way, and says little about steps.
            trust = self.trust / (1 + (np.nan_to_num(errors[:, list(FIGURES).index("ttft_ms")]) / _OTHER_SCHEDULE) ** 2)
            errors, slopes = errors[known], slopes[known]
            weights = trust[runs] / noise**2 / np.sqrt(1 + (errors / noise) ** 2) / (1 + (errors / noise / 8) ** 2)
            weighted = slopes * weights[:, None]
            blocks = [weighted[kind_of == number].T @ slopes[kind_of == number] for number in range(len(kinds))]
            normal = np.einsum("ka,kb,kij->aibj", kinds, kinds, blocks, optimize=True).reshape(x.size, x.size)
            gradient = self.owned[runs].T @ (weighted * errors[:, None]) + x / self.spreads**2
            step = np.linalg.solve(normal + np.diag(self.spreads.ravel() ** -2.0), gradient.ravel())
            x -= np.clip(0.8 * step, -0.4, 0.4).reshape(x.shape)
        return x

    def fitted(self, x: Array) -> dict[str, dict[str, float]]:
        rows = self.values(np.vstack((x[0], x[0] + x[1:])))
        return {
            owner: {name: float(f"{value:.3g}") for name, value in zip(PRIORS, row, strict=True)}
            for owner, row in zip(self.owners, rows, strict=True)
        }


def fit_memory(runs: Sequence[MeasuredRun], fit: ServingFit) -> dict[str, float]:
    """From the caches' reported sizes."""

    def errors(values: Array) -> list[float]:
        trial = ServingFit({**fit.values, "": fit.values[""] | dict(zip(MEMORY, values, strict=True))}, fit.intervals)
        tokens = [
            (run.predicted(trial)["kv_cache_tokens"] or 0) / (run.measured("kv_cache_tokens") or 1) for run in runs
        ]
        return [ratio - 1 for ratio in tokens]

    prior, low, high = np.array(list(MEMORY.values()), float).T
    best = least_squares(
        errors, prior, bounds=(low, high), loss="soft_l1", f_scale=0.002, diff_step=0.05, x_scale=prior, max_nfev=8
    ).x
    fitted = dict(zip(MEMORY, best, strict=True)) | _fit_graphs(runs)
    return {name: float(f"{value:.3g}") for name, value in fitted.items()}


def _fit_graphs(runs: Sequence[MeasuredRun]) -> dict[str, float]:
    """The CUDA graphs' reported memory, as a line in the layers of one device."""
    reported = [run for run in runs if run.measured("cuda_graphs_gib")]
    layers = [model_on(run.job, run.job.layout.tp).layers / run.job.layout.pp for run in reported]
    if len(set(layers)) < 2:
        return {}
    slope, start = np.polyfit(layers, [run.measured("cuda_graphs_gib") for run in reported], 1)
    return {"graphs_gib": max(start, 0), "graphs_layer_gib": max(slope, 0)}
