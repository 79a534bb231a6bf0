"""The fit of what a serving engine holds besides its weights and its cache, on the sizes that it logs as it starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runcast.fit.least_squares import Belief, solve_numbers
from runcast.jobs.serving.replica import Replica
from runcast.runtimes.serving_fit import ServingFit
from runcast.step.costs.cost_model import Array
from runcast.step.kv_cache import StepLimits, cache_shape
from runcast.step.serving import serving_of

_GRAPHS = {
    "graphs_gib": Belief(0.5, least=0.01, most=4, spread=1),
    "graphs_layer_gib": Belief(0.01, least=0.0005, most=0.2, spread=1),
}
_BESIDE_GRAPHS = {
    "logit_bytes": Belief(12, least=4, most=40, spread=1),
    "runtime_gib": Belief(0.5, least=0.1, most=2, spread=1),
    "peers_gib": Belief(1, least=0.1, most=4, spread=1),
}
_GRAPHS_NOISE_GIB = 0.1
_CACHE_NOISE = 0.002  # share of its tokens


class LoggedMemory(NamedTuple):
    replica: Replica
    kv_cache_tokens: float
    cuda_graphs_gib: float | None


def fit_engine_memory(logs: Sequence[LoggedMemory], fit: ServingFit) -> ServingFit:
    """`fit`, with the numbers that size the cache fitted from their priors. All engines share them."""
    fit = _with_shared(fit, _fit_graphs([log for log in logs if log.cuda_graphs_gib]))
    logged = np.array([log.kv_cache_tokens for log in logs])

    def errors(values: dict[str, float]) -> Array:
        trial = _with_shared(fit, values)
        tokens = np.array([_cache_tokens(log.replica, trial) for log in logs])
        return np.asarray((tokens / logged - 1) / _CACHE_NOISE)

    return _with_shared(fit, _rounded(solve_numbers(_BESIDE_GRAPHS, errors, np.ones(len(logs)))))


def _fit_graphs(logs: Sequence[LoggedMemory]) -> dict[str, float]:
    """The CUDA graphs' memory is a line in the layers of one device."""
    jobs = [log.replica.job for log in logs]
    layers = np.array([serving_of(job).model.layers / job.layout.pp for job in jobs])
    logged = np.array([log.cuda_graphs_gib for log in logs])

    def errors(values: dict[str, float]) -> Array:
        return np.asarray((values["graphs_gib"] + values["graphs_layer_gib"] * layers - logged) / _GRAPHS_NOISE_GIB)

    return _rounded(solve_numbers(_GRAPHS, errors, np.ones(len(logs))))


def _cache_tokens(replica: Replica, fit: ServingFit) -> int:
    job = replace(replica.job, serving_fit=fit)
    limits = StepLimits(replica.policy.max_tokens, replica.policy.max_requests, replica.max_model_len)
    return cache_shape(job, serving_of(replica.job), limits).logged_tokens


def _with_shared(fit: ServingFit, values: Mapping[str, float]) -> ServingFit:
    return replace(fit, values={**fit.values, **values})


def _rounded(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.3g}") for name, value in values.items()}
