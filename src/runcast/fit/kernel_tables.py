"""The fit on timings of today's kernels, on top of the parameters that operators and whole models gave.

It sets what only these tables show: the kernels of serving engines, and the architectures that no other table has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from runcast.fit.datasheet import fit
from runcast.fit.observations import Linear, Observations
from runcast.fit.priors import Prior, prior_parameters, priors
from runcast.hardware.cluster import Cluster
from runcast.runtimes.kernels import Kernel
from runcast.step.costs.cost_model import Array
from runcast.step.costs.datasheet.datasheet_model import KernelTable
from runcast.step.costs.datasheet.gpu import MICRO, Gpu
from runcast.step.costs.datasheet.parameters import ENGINE_TRAITS, TRAINING_TRAITS, Parameters

# Neither the operator tables nor the whole models ran on these.
_NEW_ARCHITECTURES = ("cdna3", "cdna4")
_OF_TABLES = ("method", "collector", "tuning")
_ROUNDS = 14


class Timing(NamedTuple):
    """One row of a table."""

    kernels: tuple[Kernel, ...]  # that ran one after another
    seconds: float
    replays: float = 0.0  # its share of the start of a CUDA graph
    profiled: bool = False  # a profiler added up the kernels, without the gaps between them
    untimed_launches: int = 0  # small kernels of a fused operator that the row leaves out


@dataclass(frozen=True, slots=True)
class _SummedKernels:
    launches: sparse.csr_array  # [row, kernel]
    replays: Array
    unseen_gaps: Array
    untimed_launches: Array

    def linearise(self, seconds: Array, host_seconds: Array, gpu: Gpu) -> Linear:
        return Linear(self.launches, self.launches * 0, self._of_method)

    def _of_method(self, gpu: Gpu) -> Array:
        unseen = (self.unseen_gaps * gpu.fitted["table.unseen_gap_share"] + self.untimed_launches) * gpu.gap_seconds()
        return self.replays * gpu.fitted["table.replay_us"] * MICRO - unseen


def observe_timings(
    cluster: Cluster, timings: Sequence[Timing], weights: Array, traits: tuple[str, ...]
) -> Observations:
    numbers: dict[Kernel, int] = {}
    columns = [numbers.setdefault(kernel, len(numbers)) for each in timings for kernel in each.kernels]
    rows = [row for row, each in enumerate(timings) for _ in each.kernels]
    summed = _SummedKernels(
        sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(timings), len(numbers))),
        np.array([each.replays for each in timings]),
        np.array([len(each.kernels) if each.profiled else 0 for each in timings], float),
        np.array([each.untimed_launches for each in timings], float),
    )
    table, seconds = KernelTable([*numbers]), np.array([each.seconds for each in timings])
    return Observations(cluster, table, summed, seconds, weights, tuple(table.topics), traits)


def fit_kernel_tables(observations: Sequence[Observations], base: Parameters) -> Parameters:
    """Fits from the priors, whatever an earlier fit of these tables left in `base`. The rest of `base` stays."""
    return fit_new_architectures(observations, fit_known_architectures(observations, base))


def is_of_new_architecture(seen: Observations) -> bool:
    return seen.device.architecture in _NEW_ARCHITECTURES


def fit_known_architectures(observations: Sequence[Observations], base: Parameters) -> Parameters:
    """The architectures that `base` knows set what all GPUs share."""
    known, priors_only = [seen for seen in observations if not is_of_new_architecture(seen)], _with_kernel_priors(base)
    return fit(known, base=priors_only, freedom=_of_known_architectures, rounds=_ROUNDS) if known else priors_only


def fit_new_architectures(observations: Sequence[Observations], shared: Parameters) -> Parameters:
    """The others get factors of their own."""
    new = [seen for seen in observations if is_of_new_architecture(seen)]
    return fit(new, base=shared, freedom=_of_new_architectures, rounds=_ROUNDS) if new else shared


def _of_known_architectures(prior: Prior, kind: str) -> float:
    if kind in ("vendor", "engines_vendor"):  # they are all one vendor's
        return 0
    return prior.spreads.get(kind, 0) if prior.of_kernel_tables or kind in (*ENGINE_TRAITS, *_OF_TABLES) else 0


def _of_new_architectures(prior: Prior, kind: str) -> float:
    if kind == "architecture" and not prior.of_kernel_tables:  # the vendor's older chips must not move
        return math.hypot(prior.spreads.get("vendor", 0), prior.spreads.get("architecture", 0))
    is_free = kind in ("engines_vendor", "engines_architecture", "tuning")
    is_free |= prior.of_kernel_tables and kind in ("vendor", "architecture")
    return prior.spreads.get(kind, 0) if is_free else 0


def _is_set_here(trait: str, name: str) -> bool:
    kind, _, which = trait.partition("=")
    if kind in TRAINING_TRAITS:
        return False
    is_new = kind == "architecture" and which in _NEW_ARCHITECTURES
    return is_new or kind in (*ENGINE_TRAITS, *_OF_TABLES) or name not in priors() or priors()[name].of_kernel_tables


def _with_kernel_priors(parameters: Parameters) -> Parameters:
    believed = prior_parameters()
    values = {
        name: prior.value if prior.of_kernel_tables else parameters.values[name] for name, prior in priors().items()
    }
    factors: dict[str, dict[str, float]] = {}
    for source, wanted in ((parameters, False), (believed, True)):
        for trait, known in source.factors.items():
            kept = {name: factor for name, factor in known.items() if _is_set_here(trait, name) == wanted}
            factors.setdefault(trait, {}).update(kept)
    return replace(parameters, values=values, factors=factors)
