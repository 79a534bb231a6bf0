"""Pricing on a calibrated device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached

from runcast.base.errors import RuncastError
from runcast.hardware.cluster import cluster_of
from runcast.hardware.device import Device
from runcast.runtimes.kernels import Collective, Kernel, StoredMatmul, Transfer
from runcast.runtimes.target import Target
from runcast.step.costs.calibrated.between import between_counts
from runcast.step.costs.calibrated.features import Features, features_of
from runcast.step.costs.calibrated.heap import fresh_bytes
from runcast.step.costs.calibrated.regression import FAR, KernelTimes
from runcast.step.costs.calibrated.stored import calibration_of, measured_on
from runcast.step.costs.cost_model import LINK, Costs, HostCosts
from runcast.trace.trace import Segment

# A stated margin, as a logarithm, for what no calibration sees: the heap's history and the machine's later state.
_UNSEEN_MARGIN = 0.10
_UNKNOWN_ERROR = 1.0  # where there were too few measurements to leave any out
_NOTABLE_SHARE = 0.01

_calibration = lru_cache(maxsize=8)(calibration_of)


@cached(LRUCache(maxsize=8), key=lambda device: _calibration(device).kernel_rows, lock=Lock())
def _kernel_times(device: Device) -> KernelTimes:
    """A device is read anew for each prediction, so the fit is kept by its content."""
    return KernelTimes(measured_on(device))


@dataclass(frozen=True)
class CalibratedModel:
    """A regression over the device's own timings."""

    device: Device

    def targeting(self, target: Target) -> Target:
        if self.device.architecture != "cpu":
            return target
        calibration = self.device.calibration or {}
        vectors = calibration.get("host", {}).get("cpu", {}).get("vector_instructions", ())
        return replace(target, cpu=True, threads=calibration.get("threads", 1), avx512="AVX-512" in vectors)

    def price(self, kernels: Sequence[Kernel]) -> Costs:
        device = self.device
        copies = {at: each for at, each in enumerate(kernels) if isinstance(each, Collective)}
        if copies and all(each.kind == "offload" for each in copies.values()):
            return self._with_copies(kernels, copies)
        if any(isinstance(each, Transfer) for each in kernels):
            raise RuncastError(f"{device.name} was calibrated alone, so it has no measured link between devices.")
        calibration, times = _calibration(self.device), _kernel_times(device)
        if calibration.torch_device == "cpu":
            kernels = [_without_tf32(kernel) for kernel in kernels]
        seconds, features = times.seconds(kernels), [features_of(kernel) for kernel in kernels]
        ridge = max(device.flops_per_second.values(), default=math.inf) / (device.memory_bytes_per_second or 1)
        bound = np.array([each.flops < ridge * each.moved_bytes for each in features], np.int64)
        notable = [each for each, time in zip(features, seconds, strict=True) if time >= _NOTABLE_SHARE * seconds.sum()]
        notes = _unbacked(notable, times.features, device.name)
        if not calibration.networks:
            notes.append(
                f"The time between operators was not measured on {device.name}. `runcast calibrate` measures it."
            )
        return Costs(seconds, bound, np.full(len(kernels), calibration.launch_seconds), tuple(notes))

    def _with_copies(self, kernels: Sequence[Kernel], copies: Mapping[int, Collective]) -> Costs:
        """No calibration times the link to the host, so copies get the rate of the device's slot."""
        own = self.price([kernel for at, kernel in enumerate(kernels) if at not in copies])
        rate = cluster_of(self.device).slot_bytes_per_second
        of_copies = Costs(
            seconds=np.array([each.size_bytes / rate for each in copies.values()]),
            bound=np.full(len(copies), LINK),
            host_seconds=np.full(len(copies), _calibration(self.device).launch_seconds),
            notes=(f"Copies to or from the host were not timed. They are priced at {rate / 1e9:g} GB/s.",),
        )
        return own.with_others([*copies], of_copies)

    def host_costs(self) -> HostCosts:
        """All host time is in `between_seconds` on a CPU, and in the time per launch on an accelerator."""
        launch = _calibration(self.device).launch_seconds
        return HostCosts(gradient_sum=launch, compiled_launch=launch)

    def between_seconds(self, segment: Segment) -> float:
        """What one step of the segment takes on a CPU besides its kernels."""
        calibration = _calibration(self.device)
        if calibration.torch_device != "cpu":
            return 0.0
        host = sum(
            calibration.between_seconds.get(name, 0.0) * count for name, count in between_counts(segment).items()
        )
        return host + calibration.fresh_byte_seconds * fresh_bytes(segment)

    def interval(self, situation: str) -> tuple[float, float]:
        """Factors on a predicted time for an 80% interval, from the calibration's own held-out errors."""
        calibration = _calibration(self.device)
        errors = calibration.networks or calibration.operators
        factor = math.exp(math.hypot(math.log1p(errors.p80_error if errors else _UNKNOWN_ERROR), _UNSEEN_MARGIN))
        return 1 / factor, factor

    def basis(self) -> str:
        timed = len(_calibration(self.device).kernel_rows)
        return f"Fitted on {timed:,} kernels timed on this device ({self.device.title})."


def _without_tf32(kernel: Kernel) -> Kernel:
    return (
        kernel
        if isinstance(kernel, Collective | StoredMatmul) or kernel.dtype != "tf32"
        else replace(kernel, dtype="fp32")
    )


def _unbacked(wanted: Sequence[Features], measured: Sequence[Features], name: str) -> list[str]:
    most: dict[tuple[str, ...], float] = {}
    for each in measured:
        most[each.path[:3]] = max(most.get(each.path[:3], 0), each.flops + each.moved_bytes)
    absent, far = set(), set()
    for each in wanted:
        family, dtype, variant = each.path[:3]
        if each.path[:3] not in most:
            absent.add(f"{dtype} {family} ({variant})")
        elif each.flops + each.moved_bytes > FAR * most[each.path[:3]]:
            far.add(family)
    notes = []
    if absent:
        notes.append(
            f"Never timed on {name}, so priced like the nearest kind: {', '.join(sorted(absent))}. "
            "`runcast record --model` times a model's own."
        )
    if far:
        notes.append(f"Extrapolated to over {FAR} times the largest timed on {name}: {', '.join(sorted(far))}.")
    return notes
