"""Fit a calibrated device on the recordings of its operators and of whole networks."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath
from runcast.fit.drift import HOST, class_of, fit_drift, slowdown, updated_reading, without_drift
from runcast.fit.intervals import LeftOutError, interval
from runcast.hardware.catalogue import load_device, user_device_path
from runcast.hardware.datasheet import device_name
from runcast.hardware.device import Device
from runcast.hardware.host import describe_host
from runcast.measure.recordings import IN_MODEL, Measurement, read_recordings
from runcast.runtimes.kernels import Kernel
from runcast.step.costs.calibrated.features import features_of
from runcast.step.costs.calibrated.regression import Floats, KernelTimes, fit_costs
from runcast.step.costs.calibrated.stored import (
    Calibration,
    HeldOut,
    SpeedDrift,
    calibration_of,
    kernel_table,
    measured_on,
    portable_name,
)

LOCAL = "local"

Flags = NDArray[np.bool_]

_FOLDS = 5
_LEAST_NETWORKS = 4
_HOST_BOUND = 1.5  # a network on an accelerator that takes this many times its kernels' sum is waiting for the host


def fit_devices(paths: Iterable[StrPath], name: str | None = None) -> list[Device]:
    """One device for each machine and thread count in the files. One of that name that is saved gets extended."""
    paths = list(paths)
    machines: defaultdict[tuple[str, str, int], list[Measurement]] = defaultdict(list)
    for each in read_recordings(paths):
        if each.samples_seconds and each.kernels:
            machines[each.machine].append(each)
    if not machines:
        raise RuncastError(f"there is no successful measurement in {', '.join(map(str, paths))}. Record some first.")
    local = saved_device(LOCAL)
    local_machine = calibration_of(local).machine if local and local.calibration else None
    if local is None:
        here = [machine for machine in machines if machine[0] == describe_host().hardware_id]
        local_machine = max(here, key=lambda machine: len(machines[machine]), default=None)
    devices = []
    for machine, measurements in machines.items():
        if name is not None and len(machines) == 1:
            chosen = device_name(name)
        elif name is None and machine == local_machine:
            chosen = LOCAL
        else:
            chosen = portable_name(_title(measurements[0], name), machine[0])
        saved = saved_device(chosen)
        if saved is not None and (saved.calibration is None or calibration_of(saved).machine != machine):
            raise RuncastError(f'your device "{chosen}" is another machine or thread count. Choose another --name.')
        devices.append(fit_device(measurements, chosen, saved))
    return devices


def saved_device(name: str) -> Device | None:
    return load_device(path) if (path := user_device_path(name)).exists() else None


def _title(measurement: Measurement, device: str | None = None) -> str:
    title = device or measurement.device
    if measurement.torch_device != "cpu":
        return title
    return f"{title}, 1 thread" if measurement.threads == 1 else f"{title}, {measurement.threads} threads"


def fit_device(measurements: Sequence[Measurement], name: str, earlier: Device | None = None) -> Device:
    """The measurements are all of one machine. They replace an `earlier` device's where both timed a kernel."""
    usable = [_less_watching(each) for each in measurements if each.samples_seconds and each.kernels]
    operators, networks = [each for each in usable if not each.between], [each for each in usable if each.between]
    if not operators:
        raise RuncastError("no operator was measured, so there is nothing to fit.")
    first = operators[0]
    fields, known = _after_drift(earlier, operators) if earlier else ({}, {})
    measured = {**known, **_per_kernel(operators, known)}
    # The larger body of measurements knows the machine's traits better.
    if len(operators) >= len(known):
        fields["pacing"] = fit_drift(operators, measured)
        fields["fresh_byte_seconds"] = statistics.fmean(each.fresh_byte_seconds for each in usable)
    if drift := fields["pacing"]:
        operators, networks = (
            [without_drift(each, measured, drift) for each in rows] for rows in (operators, networks)
        )
        measured = {**known, **_per_kernel(operators, known)}
    fields |= {"host": first.host, "torch_device": first.torch_device, "threads": first.threads}
    fields |= {"operators": _operator_errors(measured), **kernel_table(measured)}
    if len(networks) >= _LEAST_NETWORKS:
        fields |= _fit_networks(networks, measured, on_cpu=first.torch_device == "cpu")
    if first.torch_device != "cpu" and not fields.get("launch_seconds"):
        fields["launch_seconds"] = min(measured.values())
    flops_per_second, bytes_per_second = _rates(measured)
    return Device(
        name=name,
        title=_title(first),
        architecture="cpu" if first.torch_device == "cpu" else "unknown",
        memory_bytes=first.memory_bytes,
        memory_bytes_per_second=bytes_per_second,
        flops_per_second=flops_per_second,
        source="Measured with runcast. Rates are those reached, not a datasheet's.",
        calibration=Calibration(**fields).model_dump(mode="json"),
    )


def _less_watching(row: Measurement) -> Measurement:
    """Inside a model, an operator is called from the code that times it, which has also cooled the caches.

    That adds about as long as the interpreted reference takes. A short operator loses less, so as to stay positive.
    """
    if not (row.parameters.get(IN_MODEL) and row.pace_seconds):
        return row
    added = row.pace_seconds[1]
    return replace(row, samples_seconds=tuple(seconds**2 / (seconds + added) for seconds in row.samples_seconds))


def _after_drift(earlier: Device, rows: Sequence[Measurement]) -> tuple[dict[str, Any], dict[Kernel, float]]:
    """An earlier calibration's fields and kernel times, at the speed of the machine that the new rows point to."""
    calibration, known = calibration_of(earlier), measured_on(earlier)
    if (drift := calibration.pacing) is None:
        return dict(calibration), known
    reading = updated_reading(drift, rows)
    host = slowdown(drift, reading, HOST)
    return {
        **dict(calibration),
        "pacing": SpeedDrift(mean_seconds=reading, sensitivities=drift.sensitivities),
        "between_seconds": {name: host * seconds for name, seconds in calibration.between_seconds.items()},
    }, {kernel: seconds * slowdown(drift, reading, class_of(kernel, seconds)) for kernel, seconds in known.items()}


def _per_kernel(operators: Sequence[Measurement], known: Mapping[Kernel, float]) -> dict[Kernel, float]:
    """A row of several kernels is shared among them in the proportions that the other rows predict."""
    alone: defaultdict[Kernel, list[float]] = defaultdict(list)
    several = []
    for each in operators:
        if len(each.kernels) == 1:
            alone[each.kernels[0][0]].append(each.seconds / each.kernels[0][1])
        else:
            several.append(each)
    direct = {kernel: statistics.median(seconds) for kernel, seconds in alone.items()}
    kernels = list(dict.fromkeys(kernel for each in several for kernel, _ in each.kernels))
    if not kernels:
        return direct
    # The first shares come from arithmetic and bytes alone, which needs no kernel to have been timed by itself.
    work = {kernel: np.array((1, (f := features_of(kernel)).flops, f.moved_bytes), float) for kernel in kernels}
    totals = np.array([sum(work[kernel] * count for kernel, count in each.kernels) for each in several])
    costs = fit_costs(totals, np.array([each.seconds for each in several]))
    expected = {kernel: max(costs @ work[kernel], 1e-9) for kernel in kernels}
    shared = _share_out(several, expected, direct)
    for _ in range(2):
        # The correction from nearby shapes would only give each kernel its last share back.
        modelled = KernelTimes({**shared, **known, **direct}).modelled_seconds(kernels, corrected=False)
        shared = _share_out(several, dict(zip(kernels, modelled, strict=True)), direct)
    return {**shared, **direct}


def _share_out(
    rows: Sequence[Measurement], expected: Mapping[Kernel, float], direct: Mapping[Kernel, float]
) -> dict[Kernel, float]:
    """Kernels that were also timed alone keep that time, and the others share what is left of the row."""
    shares: defaultdict[Kernel, list[float]] = defaultdict(list)
    for each in rows:
        fixed = sum(direct[kernel] * count for kernel, count in each.kernels if kernel in direct)
        free = sum(expected[kernel] * count for kernel, count in each.kernels if kernel not in direct)
        for kernel, _ in each.kernels:
            if kernel not in direct:
                # A small remainder is mostly the noise of the larger part, so proportion decides there.
                scale = (each.seconds - fixed) / free if free > fixed else each.seconds / (fixed + free)
                shares[kernel].append(float(expected[kernel] * max(scale, each.seconds / (fixed + free) / 2)))
    return {kernel: statistics.median(seconds) for kernel, seconds in shares.items()}


def _held_out(predicted: Floats, real: Floats) -> HeldOut:
    errors = np.abs(predicted / real - 1)
    # Each timing is an independent test, and a device file has room for one factor, which is used both ways.
    left_out = [LeftOutError(ratio, source=row, group=row) for row, ratio in enumerate((real / predicted).tolist())]
    p80_error = interval(left_out, symmetric=True).high - 1
    return HeldOut(count=len(errors), mean_error=errors.mean(), median_error=np.median(errors), p80_error=p80_error)


def _operator_errors(measured: Mapping[Kernel, float]) -> HeldOut | None:
    """Cross-validation: each kernel is predicted by a fit on the other folds."""
    kernels, real = list(measured), np.array(list(measured.values()))
    if len(kernels) < 2 * _FOLDS:
        return None
    folds = np.random.default_rng(0).permutation(len(kernels)) % _FOLDS
    predicted = np.zeros(len(kernels))
    for fold in range(_FOLDS):
        times = KernelTimes({kernels[row]: real[row] for row in np.flatnonzero(folds != fold)})
        predicted[folds == fold] = times.seconds([kernels[row] for row in np.flatnonzero(folds == fold)])
    return _held_out(predicted, real)


def _total(times: KernelTimes, network: Measurement) -> float:
    kernels, counts = zip(*network.kernels, strict=True)
    return float(times.seconds(kernels) @ counts)


class _Networks:
    """Whole networks, which show what a step takes beyond its kernels. Each method fits on the `rows` given."""

    def __init__(self, networks: Sequence[Measurement], measured: Mapping[Kernel, float]) -> None:
        self.networks, self.measured = networks, measured
        self.names = sorted({name for each in networks for name in each.between})
        self.counts = np.array([[each.between.get(name, 0.0) for name in self.names] for each in networks])
        self.launches = np.array([sum(count for _, count in each.kernels) for each in networks])
        self.seconds = np.array([each.seconds for each in networks])
        times = KernelTimes(measured)
        self.kernel_seconds = np.array([_total(times, each) for each in networks])

    def between_seconds(self, rows: Flags) -> Floats:
        """On a CPU: the cost of each of `names`."""
        return fit_costs(self.counts[rows], self.seconds[rows], known=self.kernel_seconds[rows])

    def launch_seconds(self, rows: Flags) -> float:
        """On an accelerator: the host's time for each kernel."""
        per_launch = self.seconds / self.launches
        waiting = rows & (self.seconds > _HOST_BOUND * self.kernel_seconds)
        return float(np.median(per_launch[waiting]) if waiting.any() else per_launch[rows].min())

    def predict_others(self, rows: Flags, *, on_cpu: bool) -> Floats:
        """The times of the other networks, with none of their kernels in the fit either."""
        others = [network for network, is_fitted in zip(self.networks, rows, strict=True) if not is_fitted]
        unseen = {kernel for network in others for kernel, _ in network.kernels}
        seen = {kernel: seconds for kernel, seconds in self.measured.items() if kernel not in unseen}
        times = KernelTimes(seen or self.measured)
        kernel_seconds = np.array([_total(times, network) for network in others])
        if on_cpu:
            return np.asarray(kernel_seconds + self.counts[~rows] @ self.between_seconds(rows))
        return np.asarray(np.maximum(kernel_seconds, self.launches[~rows] * self.launch_seconds(rows)))


def _fit_networks(
    measurements: Sequence[Measurement], measured: Mapping[Kernel, float], *, on_cpu: bool
) -> dict[str, object]:
    """The fields of a calibration that come from whole networks, with their errors when left out."""
    networks, count = _Networks(measurements, measured), len(measurements)
    predicted, folds = np.zeros(count), np.arange(count) % _FOLDS
    for fold in set(folds):
        predicted[folds == fold] = networks.predict_others(folds != fold, on_cpu=on_cpu)
    fields: dict[str, object] = {"networks": _held_out(predicted, networks.seconds)}
    every = np.ones(count, bool)
    if on_cpu:
        fields["between_seconds"] = dict(zip(networks.names, networks.between_seconds(every), strict=True))
    else:
        fields["launch_seconds"] = networks.launch_seconds(every)
    return fields


def _rates(measured: Mapping[Kernel, float]) -> tuple[dict[str, float], float]:
    """The arithmetic that the better kernels reach, and the bandwidth of the largest transfers."""
    features = {kernel: features_of(kernel) for kernel in measured}
    rates: defaultdict[str, list[float]] = defaultdict(list)
    for kernel, each in features.items():
        if each.path[0] in ("matmul", "convolution", "attention", "recurrent"):
            rates[each.path[1]].append(each.flops / measured[kernel])
    largest = sorted(measured, key=lambda kernel: -features[kernel].moved_bytes)[: len(measured) // 20 + 1]
    bandwidth = np.quantile([features[kernel].moved_bytes / measured[kernel] for kernel in largest], 0.9)
    return {dtype: float(np.quantile(reached, 0.98)) for dtype, reached in rates.items()}, float(bandwidth)
