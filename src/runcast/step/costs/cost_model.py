"""What every way of pricing kernels offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from runcast.hardware.device import Device
from runcast.runtimes.kernels import Kernel
from runcast.runtimes.target import Target
from runcast.trace.trace import Segment

Array: TypeAlias = NDArray[np.float64]

BOUNDS = ("compute", "memory", "link")
LINK = BOUNDS.index("link")


@dataclass(frozen=True, slots=True)
class Costs:
    """One entry per kernel, in the order given."""

    seconds: Array  # on the device, with the gap before the next kernel
    bound: NDArray[np.int64]  # index into BOUNDS
    host_seconds: Array  # for eager PyTorch to dispatch and launch it
    notes: tuple[str, ...] = ()  # what no measurement backs

    def with_others(self, positions: Sequence[int], others: "Costs") -> "Costs":
        """With kernels that were priced apart. `positions` are theirs among all the kernels, in order."""
        places = np.array(positions) - np.arange(len(positions))
        return Costs(
            seconds=np.insert(self.seconds, places, others.seconds),
            bound=np.insert(self.bound, places, others.bound),
            host_seconds=np.insert(self.host_seconds, places, others.host_seconds),
            notes=(*self.notes, *others.notes),
        )


class HostCosts(NamedTuple):
    """Seconds of host time besides `Costs.host_seconds`."""

    view: float = 0.0  # an eager operator that launches nothing
    autograd: float = 0.0  # added to each operator that records a gradient
    gradient_sum: float = 0.0  # replaces Costs.host_seconds where the autograd engine adds two gradients
    compiled_launch: float = 0.0  # replaces Costs.host_seconds under torch.compile
    python_function: float = 0.0  # a hook, or an autograd function that is written in Python
    step: float = 0.0  # once per call: the first launch and the final wait
    generate_step: float = 0.0  # once per token in transformers' generate()
    serving_step: float = 0.0  # once per serving step; the device idles meanwhile
    training_pass: float = 0.0  # what a framework adds to each forward and backward pass
    training_step: float = 0.0  # and to each optimizer step
    # What the kernels beside a hidden collective lose: a share of its time, for the multiprocessors that it holds,
    overlap_share: float = 0.0
    overlap_byte: float = 0.0  # and seconds for each byte that it sends, for the memory's bandwidth


class CostModel(Protocol):
    @property
    def device(self) -> Device: ...

    def targeting(self, target: Target) -> Target:
        """With what lowering must know of the device."""

    def price(self, kernels: Sequence[Kernel]) -> Costs:
        """Raises RuncastError if the device cannot run one of them."""

    def host_costs(self) -> HostCosts: ...

    def between_seconds(self, segment: Segment) -> float:
        """What one eager step takes besides its launches."""

    def basis(self) -> str:
        """What the prices rest on, in one sentence."""

    def interval(self, situation: str) -> tuple[float, float]:
        """Factors on a predicted time that hold about 80% of the measurements of its kind left out of the fit."""
