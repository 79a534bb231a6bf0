"""The cost model of kernels as torch.profiler times them.

A trace has each kernel's own duration, without the gap before the next. It has the kernels that PyTorch chooses, on
cold weights, where many tables have tuned ones in a loop. `runcast.fit.profiled` fits the difference.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from runcast.base.factors import with_factors
from runcast.hardware.cluster import Cluster
from runcast.hardware.device import Device
from runcast.runtimes.kernels import Convolution, Kernel
from runcast.step.costs.cost_model import Costs
from runcast.step.costs.datasheet.datasheet_model import DatasheetModel
from runcast.step.costs.datasheet.gpu import MICRO
from runcast.step.costs.datasheet.parameters import default_parameters, traits_of

SHIPPED_PROFILED = Path(__file__).with_name("profiled.json")

_IMAGE_CHANNELS, _WIDEST_STEM = 4, 11


@dataclass(frozen=True, eq=False)
class ProfiledFit:
    factors: Mapping[str, Mapping[str, float]]  # trait -> name -> factor, on top of those of `Parameters`
    starts_us: Mapping[str, Mapping[str, float]]  # vendor -> class of kernel -> what its library adds to each
    patch_costs: Mapping[str, float]  # by vendor: a factor on a convolution that cuts an image into patches
    # By vendor. ROCm starts the clock of a kernel that waits in the queue as soon as the one before it ends.
    queued_us: Mapping[str, float]
    # Of an operator's logarithmic distance from the model, the share that it has on the other vendor's GPUs too.
    kept_shares: Mapping[str, float]
    interval: Sequence[float]  # on a kernel time that is carried to the other vendor

    def queued_seconds(self, device: Device) -> float:
        return 0.0 if device.calibration is not None else self.queued_us.get(device.vendor, 0.0) * MICRO


class ProfiledModel(DatasheetModel):
    def __init__(self, cluster: Cluster, fit: ProfiledFit, clock_mhz: float | None = None) -> None:
        super().__init__(cluster, default_parameters(), clock_mhz)
        self.gpu = replace(self.gpu, fitted=with_factors(self.gpu.fitted, fit.factors, traits_of(self.device)))
        self._starts_us = fit.starts_us.get(self.device.vendor, {})
        self._patch_cost = fit.patch_costs.get(self.device.vendor, 1.0)

    def price(self, kernels: Sequence[Kernel]) -> Costs:
        costs = super().price([self._as_run(kernel) for kernel in kernels])
        starts_us = np.array([self._starts_us.get(type(kernel).__name__, 0.0) for kernel in kernels])
        factors = np.array([self._patch_cost if _cuts_patches(kernel) else 1.0 for kernel in kernels])
        return replace(costs, seconds=costs.seconds * factors + starts_us * MICRO)

    def _as_run(self, kernel: Kernel) -> Kernel:
        """cuDNN takes up PyTorch's permission to use TF32, and MIOpen does not."""
        if isinstance(kernel, Convolution) and kernel.dtype == "tf32" and self.device.vendor == "amd":
            return replace(kernel, dtype="fp32")
        return kernel


def _cuts_patches(kernel: Kernel) -> bool:
    """Libraries' kernels for a few channels take small windows only. Their general ones idle on the padding."""
    if not isinstance(kernel, Convolution) or kernel.dtype not in ("fp16", "bf16"):
        return False
    return kernel.in_channels <= _IMAGE_CHANNELS and min(kernel.window[-2:]) > _WIDEST_STEM


@cache
def shipped_profiled_fit() -> ProfiledFit:
    return ProfiledFit(**json.loads(SHIPPED_PROFILED.read_text(encoding="utf-8")))
