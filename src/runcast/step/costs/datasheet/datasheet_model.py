"""Price many kernels on a device at once."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runcast.base.errors import RuncastError
from runcast.hardware.cluster import Cluster
from runcast.runtimes.kernels import (
    Attention,
    Collective,
    Convolution,
    ExpertExchange,
    Experts,
    Indexer,
    Kernel,
    Matmul,
    MemoryBoundKernel,
    Recurrent,
    Scan,
    StoredMatmul,
    Transfer,
)
from runcast.runtimes.target import Target
from runcast.step.costs.cost_model import LINK, Costs, HostCosts
from runcast.step.costs.datasheet import (
    attention_cost,
    collectives,
    convolution,
    evidence,
    expert_exchange,
    experts_cost,
    indexer_cost,
    matmul,
    memory_bound,
    scan_cost,
)
from runcast.step.costs.datasheet.gpu import Array, Gpu, GroupCost
from runcast.step.costs.datasheet.parameters import Parameters, all_traits, names_an_engine
from runcast.step.costs.datasheet.topics import BETWEEN_DEVICES, topic_of
from runcast.trace.trace import Segment

_NARROW_TYPES = ("fp8", "int8", "fp4")
_DATED = (
    "Channels-last gradients of convolutions with few groups are priced as cuDNN 8 ran them, without matrix cores. "
    "A newer cuDNN may be several times faster."
)

# Kernel type -> (kernel -> (what its group shares, its own numbers), the price of a group).
_FAMILIES: dict[
    type, tuple[Callable[[Any], tuple[tuple[object, ...], tuple[float, ...]]], Callable[..., GroupCost]]
] = {
    Matmul: (matmul.describe_matmul, matmul.price_matmul),
    Experts: (experts_cost.describe_experts, experts_cost.price_experts),
    Indexer: (indexer_cost.describe_indexer, indexer_cost.price_indexer),
    Scan: (scan_cost.describe_scan, scan_cost.price_scan),
    ExpertExchange: (expert_exchange.describe_exchange, expert_exchange.price_exchange),
    Recurrent: (matmul.describe_recurrent, matmul.price_recurrent),
    Convolution: (convolution.describe_convolution, convolution.price_convolution),
    Attention: (attention_cost.describe_attention, attention_cost.price_attention),
    MemoryBoundKernel: (memory_bound.describe_memory_bound, memory_bound.price_memory_bound),
    Collective: (collectives.describe_collective, collectives.price_collective),
}


@dataclass(frozen=True, slots=True)
class Group:
    """Kernels that one formula prices together."""

    family: type
    shared: tuple[object, ...]
    positions: NDArray[np.int64]
    columns: Array

    def price(self, gpu: Gpu) -> GroupCost:
        price = _FAMILIES[self.family][1](gpu, self.columns, *self.shared)
        return GroupCost(price.seconds + gpu.gap_seconds(), price.compute_bound, price.host_seconds)


class KernelTable:
    """Kernels as columns. Build it once and price it on many devices."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.kernels = tuple(kernels)
        members: dict[tuple[type, tuple[object, ...]], list[tuple[float, ...]]] = {}
        for position, kernel in enumerate(self.kernels):
            shared, numbers = _FAMILIES[type(kernel)][0](kernel)
            members.setdefault((type(kernel), shared), []).append((position, *numbers))
        tables = {key: np.array(rows, float).T.copy() for key, rows in members.items()}
        self.groups = [Group(*key, table[0].astype(np.int64), table[1:]) for key, table in tables.items()]
        arithmetic = [
            each for each in self.kernels if not isinstance(each, MemoryBoundKernel | StoredMatmul | Transfer)
        ]
        self.dtypes = sorted({kernel.dtype for kernel in arithmetic})
        self.topics = sorted({topic for kernel in self.kernels if (topic := topic_of(kernel))})
        linked = [each for each in self.kernels if isinstance(each, Transfer) and topic_of(each) in BETWEEN_DEVICES]
        self.span = max((each.devices * each.stride for each in linked), default=1)
        self.dated = any(isinstance(each, Convolution) and convolution.has_dated_price(each) for each in self.kernels)


_table_of = lru_cache(maxsize=8)(KernelTable)


class DatasheetModel:
    """Formulas over a device's datasheet, with fitted efficiencies."""

    def __init__(
        self, cluster: Cluster, parameters: Parameters, clock_mhz: float | None = None, traits: tuple[str, ...] = ()
    ) -> None:
        self.device = device = cluster.device
        if clock_mhz is not None and not 0.05 <= clock_mhz / device.clock_mhz <= 2:
            raise RuncastError(
                f"a clock of {clock_mhz:g} MHz is out of range for {device.name}. Its own is {device.clock_mhz:g} MHz."
            )
        self.parameters = parameters
        fitted = parameters.resolve(all_traits(device, traits))
        self.gpu = Gpu(cluster, fitted, clock_mhz, serving=names_an_engine(traits))

    def at_matrix_share(self, share: float) -> "DatasheetModel":
        model = copy(self)
        model.gpu = replace(self.gpu, matrix_share=share)
        return model

    def targeting(self, target: Target) -> Target:
        lacks = frozenset(each for each in _NARROW_TYPES if not self.device.supports(each))
        return replace(target, lacks=lacks, node_devices=self.gpu.cluster.node_devices)

    def price(self, kernels: Sequence[Kernel]) -> Costs:
        table, device = _table_of(tuple(kernels)), self.device
        for dtype in table.dtypes:
            if not device.supports(dtype):
                offered = ", ".join(name for name in device.flops_per_second if name != "fp32_matrix")
                way_out = " Try --dtype fp16." if dtype == "bf16" and device.supports("fp16") else ""
                raise RuncastError(f"{device.name} has no {dtype} arithmetic. It has {offered}.{way_out}")
        size = len(table.kernels)
        seconds, bound, host_seconds = np.zeros(size), np.zeros(size, np.int64), np.zeros(size)
        for group in table.groups:
            price = group.price(self.gpu)
            seconds[group.positions] = price.seconds
            host_seconds[group.positions] = price.host_seconds
            bound[group.positions] = LINK if issubclass(group.family, Transfer) else np.where(price.compute_bound, 0, 1)
        notes = evidence.unbacked(device, table.topics, self.parameters)
        if table.dated:
            notes += (_DATED,)
        return Costs(seconds, bound, host_seconds, notes + self._network_notes(table))

    def _network_notes(self, table: KernelTable) -> tuple[str, ...]:
        cluster = self.gpu.cluster
        if len(cluster.tiers) == 1 or cluster.tier_of(table.span).fabric != "network":
            return ()
        rate = cluster.tiers[-1].bytes_per_second * cluster.node_devices / 1e9
        held = "one device" if cluster.node_devices == 1 else f"{cluster.node_devices} devices"
        note = f"Nodes hold {held} each, and share a network of {rate:g} GB/s a node, each way."
        if (domain := cluster.tiers[0].devices) > cluster.node_devices:
            note += f" NVLink joins {domain:g} devices."
        return (note,)

    def host_costs(self) -> HostCosts:
        return self.gpu.host_costs()

    def between_seconds(self, segment: Segment) -> float:
        return 0.0

    def basis(self) -> str:
        return evidence.basis(self.device, self.parameters)

    def interval(self, situation: str) -> tuple[float, float]:
        return evidence.interval(self.device, situation, self.parameters)
