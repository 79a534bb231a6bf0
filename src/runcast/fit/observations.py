"""Measured times, what the cost model predicts for them, and how that moves with each parameter."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from runcast.hardware.cluster import Cluster
from runcast.hardware.device import Device
from runcast.step.costs.datasheet.datasheet_model import KernelTable
from runcast.step.costs.datasheet.gpu import USUAL_MATRIX_SHARE, Array, Gpu
from runcast.step.costs.datasheet.parameters import Parameters, all_traits, names_an_engine

T = TypeVar("T")

_STEP = 0.02


class Linear(NamedTuple):
    """Each row's time near the present parameters. The matrices are sparse, rows by kernels."""

    device: Any
    host: Any
    others: Callable[[Gpu], Array]  # the time that belongs to no kernel


class Rows(Protocol):
    def linearise(self, seconds: Array, host_seconds: Array, gpu: Gpu) -> Linear: ...


@dataclass(slots=True)
class Observations:
    """Measured times on one device, set up in one way."""

    cluster: Cluster
    table: KernelTable
    rows: Rows
    seconds: Array
    weights: Array  # how many independent measurements each row is worth; 0 leaves it out
    topics: tuple[str, ...]
    traits: tuple[str, ...] = ()  # of the table's software and method
    clock_mhz: float | None = None
    matrix_share: float = USUAL_MATRIX_SHARE
    looped_copies: int = 0

    @property
    def device(self) -> Device:
        return self.cluster.device

    @property
    def all_traits(self) -> tuple[str, ...]:
        return all_traits(self.device, self.traits)


class _Reads(dict[str, float]):
    """Notes which numbers a formula reads, since only those can change its result."""

    def __init__(self, values: dict[str, float]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> float:
        self.read.add(name)
        return super().__getitem__(name)

    def nudged(self, name: str, formula: Callable[[], T]) -> T:
        value = self[name]
        self[name] = value * np.exp(_STEP)
        result = formula()
        self[name] = value
        return result


class Evaluation(NamedTuple):
    seconds: Array  # of each row
    host_seconds: Array  # the part of that which is not the device's
    slopes: dict[str, Array]  # by parameter: how the logarithm of each row's time moves with its own
    linear: Linear


class _KernelTimes(NamedTuple):
    seconds: Array
    host_seconds: Array
    # By parameter: what nudging it adds to each kernel's time. That is the host's time for a parameter of the host.
    changes: dict[str, Array]


def evaluate(
    seen: Observations, parameters: Parameters, *, slopes: bool = False, along: Linear | None = None
) -> Evaluation:
    """`along` keeps an earlier evaluation's critical path, which is much quicker than finding it again."""
    fitted = _Reads(parameters.resolve(seen.all_traits))
    gpu = Gpu(seen.cluster, fitted, seen.clock_mhz, seen.matrix_share, names_an_engine(seen.traits), seen.looped_copies)
    kernels = _price_kernels(seen.table, gpu, fitted, nudging=slopes)
    linear = along or seen.rows.linearise(kernels.seconds, kernels.host_seconds, gpu)
    fitted.read.clear()
    other_seconds = linear.others(gpu)
    waited = linear.host @ kernels.host_seconds + other_seconds
    predicted = linear.device @ kernels.seconds + waited
    if not slopes:
        return Evaluation(predicted, waited, {}, linear)
    moves = {name: (linear.host if _is_hosts(name) else linear.device) @ by for name, by in kernels.changes.items()}
    for name in sorted(fitted.read):
        moves[name] = moves.get(name, 0) + fitted.nudged(name, lambda: linear.others(gpu)) - other_seconds
    return Evaluation(predicted, waited, {name: move / predicted / _STEP for name, move in moves.items()}, linear)


def _price_kernels(table: KernelTable, gpu: Gpu, fitted: _Reads, *, nudging: bool) -> _KernelTimes:
    size = len(table.kernels)
    times = _KernelTimes(np.zeros(size), np.zeros(size), defaultdict(lambda: np.zeros(size)))
    for group in table.groups:
        fitted.read.clear()
        price = group.price(gpu)
        times.seconds[group.positions], times.host_seconds[group.positions] = price.seconds, price.host_seconds
        if not nudging:
            continue
        for name in sorted(fitted.read):
            moved = fitted.nudged(name, partial(group.price, gpu))
            change = moved.host_seconds - price.host_seconds if _is_hosts(name) else moved.seconds - price.seconds
            times.changes[name][group.positions] = change
    return times


def _is_hosts(name: str) -> bool:
    return name.startswith("host.")
