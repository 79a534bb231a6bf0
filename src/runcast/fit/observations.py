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
from runcast.step.costs.datasheet.gpu import Array, Gpu
from runcast.step.costs.datasheet.parameters import Parameters, traits_of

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

    @property
    def device(self) -> Device:
        return self.cluster.device

    @property
    def all_traits(self) -> tuple[str, ...]:
        return traits_of(self.device) + self.traits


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


def evaluate(
    seen: Observations, parameters: Parameters, *, slopes: bool = False, along: Linear | None = None
) -> Evaluation:
    """`along` keeps an earlier evaluation's critical path, which is much quicker than finding it again."""
    fitted = _Reads(parameters.resolve(seen.all_traits))
    gpu = Gpu(seen.cluster, fitted, seen.clock_mhz)
    size = len(seen.table.kernels)
    seconds, host = np.zeros(size), np.zeros(size)
    changes: dict[str, Array] = defaultdict(lambda: np.zeros(size))
    for group in seen.table.groups:
        fitted.read.clear()
        price = group.price(gpu)
        seconds[group.positions], host[group.positions] = price.seconds, price.host_seconds
        for name in sorted(fitted.read) if slopes else ():
            moved = fitted.nudged(name, partial(group.price, gpu))
            change = moved.host_seconds - price.host_seconds if name.startswith("host.") else moved[0] - price[0]
            changes[name][group.positions] = change
    linear = along or seen.rows.linearise(seconds, host, gpu)
    fitted.read.clear()
    other = linear.others(gpu)
    waited = linear.host @ host + other
    predicted = linear.device @ seconds + waited
    moves = {name: (linear.host if name.startswith("host.") else linear.device) @ by for name, by in changes.items()}
    for name in sorted(fitted.read) if slopes else ():
        moves[name] = moves.get(name, 0) + fitted.nudged(name, lambda: linear.others(gpu)) - other
    return Evaluation(predicted, waited, {name: move / predicted / _STEP for name, move in moves.items()}, linear)
