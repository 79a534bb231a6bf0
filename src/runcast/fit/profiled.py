"""Fits how kernels in profiler traces differ from the cost model, and how much of that differs alike on two GPUs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runcast.fit.least_squares import Belief, solve_numbers
from runcast.hardware.device import Device
from runcast.sources.profiler.priced.expected import profiled_model, queued_per_run, seconds_of
from runcast.sources.profiler.priced.moving import authorship, may_be_lost, run_seconds, working_seconds
from runcast.sources.profiler.priced.operators import MeasuredOperator
from runcast.step.costs.cost_model import Array
from runcast.step.costs.datasheet.profiled import ProfiledFit

_NOISE = 0.15  # libraries choose a kernel for each shape, so one operator says less than a sweep's row does
_TRACE_WEIGHT = 12  # what a trace is worth in independent measurements
_NO_INTERVAL = (1.0, 1.0)

_TRAITS = {
    "nvidia": ("vendor=nvidia",),
    "amd": ("vendor=amd",),
    # No whole model was timed on these, so their numbers come from tuned kernels.
    "recent amd": ("architecture=cdna3", "architecture=cdna4"),
}


def _factor(value: float, spread: float) -> Belief:
    return Belief(value, value / 4, value * 4, spread)


def _start(microseconds: float) -> Belief:
    return Belief(microseconds, 0.1, 40, 1.0)


# "Whose: which number". A name with a capital is that of a class of kernels, and stands for its start.
_BELIEFS = {
    # The shortest kernel takes under 2 us, as in an engine's graphs.
    "nvidia: launch.gap_us": _factor(0.55, 0.2),
    "amd: launch.gap_us": _factor(0.55, 0.2),
    "amd: queued_us": _start(2),
    "nvidia: patch_cost": Belief(2, 1, 16, 1.0),
    "amd: patch_cost": Belief(2, 1, 16, 1.0),
    "nvidia: Matmul": _start(2),
    "amd: Matmul": _start(2),
    "nvidia: Convolution": Belief(2, 0.1, 10, 0.3),
    "amd: Convolution": _start(8),  # MIOpen clears, casts and transposes in kernels of their own
    "nvidia: Attention": _start(1),
    "amd: Attention": _start(8),
    "recent amd: memory.efficiency": Belief(1.0, 0.6, 1.1, 0.1),
    # Each of their dies has an L2 cache of its own, which is written back after every kernel.
    "recent amd: cache.bytes_per_cycle": _factor(0.8, 0.4),
    "recent amd: matmul.ramp_us": _factor(1.5, 0.5),
    # A norm with a block for each of a few rows or channels is bound by what one compute unit can load.
    "recent amd: stream.block_bytes_per_cycle": _factor(1.0, 0.7),
    "recent amd: strided.cycles": _factor(1.0, 0.3),
    "recent amd: transcendental.cycles": _factor(1.0, 0.4),
    # hipBLASLt's heuristic does not find the kernel that a tuner does.
    "recent amd: matrix.efficiency": Belief(0.85, 0.4, 1.0, 0.2),
    "recent amd: matrix.feed_bytes_per_cycle": Belief(0.85, 0.3, 1.0, 0.3),
    # With unaligned rows cuBLAS falls back to Turing's kernels. hipBLASLt keeps its usual ones.
    "recent amd: matrix.unaligned_ends_cost": Belief(0.27, 0.26, 1.0, 0.3),
    "recent amd: matrix.unaligned_bytes_per_cycle": _factor(1.0, 0.4),
    # AMD's factors are from a kernel that read a long row three times. Today's holds it, as it does a short one.
    "recent amd: long_softmax.cycles": _factor(0.45, 0.4),
    "recent amd: long_softmax.row_cycles": _factor(0.64, 0.4),
}
_KEPT = Belief(0.5, 0.05, 1.0, 0.7)


class TracedOperators(NamedTuple):
    device: Device
    operators: Sequence[MeasuredOperator]


def fit_profiled(
    alone: Sequence[TracedOperators],
    pairs: Sequence[tuple[TracedOperators, TracedOperators]],
    *,
    neutral_start: bool = False,
) -> ProfiledFit:
    """A pair is one workload on two vendors' GPUs. The result has no interval yet.

    The beliefs about recent AMD GPUs were written with the public pairs in view. `neutral_start` does without them.
    """
    beliefs = dict(_BELIEFS)
    if neutral_start:
        beliefs |= {key: _factor(1.0, 0.7) for key in beliefs if key.startswith("recent amd")}
    traces = [_with_shapes(each) for each in (*alone, *(each for pair in pairs for each in pair))]
    measured = [_log_seconds(each) for each in traces]

    def errors_of(values: dict[str, float]) -> Array:
        fit = _fit_of(values)
        errors = [_log_expected(trace, fit) - seconds for trace, seconds in zip(traces, measured, strict=True)]
        return np.concatenate(errors) / _NOISE

    weights = np.concatenate([_weights([each.seconds for each in trace.operators]) for trace in traces])
    fit = _fit_of(solve_numbers(beliefs, errors_of, weights))
    return replace(fit, kept_shares={kind: _kept_share(pairs, kind, fit) for kind in ("library", "own")})


def _with_shapes(trace: TracedOperators) -> TracedOperators:
    return trace._replace(operators=[each for each in trace.operators if each.kernels])


def _log_seconds(trace: TracedOperators) -> Array:
    return np.log([run_seconds(each).mean() for each in trace.operators])


def _log_expected(trace: TracedOperators, fit: ProfiledFit) -> Array:
    return np.log(_working_seconds(trace, fit) + queued_per_run(trace.operators) * fit.queued_seconds(trace.device))


def _working_seconds(trace: TracedOperators, fit: ProfiledFit) -> Array:
    return seconds_of([each.kernels for each in trace.operators], profiled_model(trace.device, fit=fit))


def _weights(seconds: Sequence[float]) -> Array:
    """An operator that takes long counts for more, though not for all its share, since it is still one shape."""
    roots = np.sqrt(seconds)
    return np.minimum(1.0, _TRACE_WEIGHT * roots / roots.sum())


def _fit_of(values: Mapping[str, float]) -> ProfiledFit:
    factors: dict[str, dict[str, float]] = defaultdict(dict)
    starts_us: dict[str, dict[str, float]] = defaultdict(dict)
    by_vendor: dict[str, dict[str, float]] = {"patch_cost": {}, "queued_us": {}}
    for key, value in values.items():
        whose, name = key.split(": ")
        if name in by_vendor:
            by_vendor[name][whose] = value
        elif name[0].isupper():
            starts_us[whose][name] = value
        else:
            for trait in _TRAITS[whose]:
                factors[trait][name] = value
    return ProfiledFit(
        dict(factors), dict(starts_us), by_vendor["patch_cost"], by_vendor["queued_us"], {}, _NO_INTERVAL
    )


def _kept_share(pairs: Sequence[tuple[TracedOperators, TracedOperators]], kind: str, fit: ProfiledFit) -> float:
    """The slope of an operator's distance from the model on one GPU against that on the other, in both directions."""
    rows, weights = [], []
    for pair in pairs:
        first, second = (_distances(_with_shapes(trace), fit) for trace in pair)
        shared = [key for key in first if key in second]
        of_pair = _weights([first[key][0].seconds + second[key][0].seconds for key in shared])
        for key, weight in zip(shared, of_pair, strict=True):
            if authorship(first[key][0]) == kind:
                rows += [(first[key][1], second[key][1]), (second[key][1], first[key][1])]
                weights += [weight / 2] * 2
    if not rows:
        return _KEPT.value
    here, there = np.transpose(rows)
    peculiar = np.array([may_be_lost(distance, kind) for distance in here])

    def errors_of(values: dict[str, float]) -> Array:
        return np.asarray((here - (1 - values[kind]) * peculiar - there) / _NOISE)

    return solve_numbers({kind: _KEPT}, errors_of, np.array(weights))[kind]


def _distances(trace: TracedOperators, fit: ProfiledFit) -> dict[object, tuple[MeasuredOperator, float]]:
    measured = [working_seconds(each, trace.device, fit).mean() for each in trace.operators]
    distances = np.log(measured / _working_seconds(trace, fit))
    return {each.kernels: (each, apart) for each, apart in zip(trace.operators, distances.tolist(), strict=True)}
