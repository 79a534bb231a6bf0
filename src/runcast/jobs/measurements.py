"""Reads what a user measured: times by device, or a trace of torch.profiler's.

This opens files, so it is no option of a job that the server could be handed. Only `predict` and `run` call it.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath
from runcast.base.units import parse_seconds
from runcast.hardware.by_device import by_device
from runcast.hardware.catalogue import find_device
from runcast.step.job import Job

if TYPE_CHECKING:
    from runcast.sources.profiler.priced.carrying import Carrier

GivenMeasurements: TypeAlias = StrPath | Iterable[StrPath] | Mapping[str, StrPath | float] | None

NO_ADVICE = "a measured time says nothing of a changed workload. For advice, leave --measured out."

_EXAMPLE = "rtx-3090=212ms"
_TRACE_SUFFIXES = (".json", ".gz")


@dataclass(frozen=True)
class Measurements:
    seconds: Mapping[str, Any] = field(default_factory=dict)  # by device
    trace: "Carrier | None" = None

    def __bool__(self) -> bool:
        return bool(self.seconds or self.trace)

    def applied_to(self, job: Job) -> Job:
        if self and (job.terms.measured_seconds or job.measured_trace):
            raise RuncastError("the job has a measurement already. Give only one.")
        if self.seconds:
            return job.changed(measured_seconds=self.seconds)
        return replace(job, measured_trace=self.trace) if self.trace else job


def read_measurements(given: GivenMeasurements) -> Measurements:
    """Each entry is TRACE, DEVICE=TRACE or DEVICE=TIME. A mapping has the devices as its keys."""
    times: list[str] = []
    traces: list[tuple[str, str]] = []
    for entry in entries_of(given):
        device, equals, rest = entry.partition("=")
        if _is_path(entry) and not (equals and _is_path(rest) and not os.path.exists(Path(entry).expanduser())):
            traces.append(("", entry))
        elif equals and _is_path(rest):
            traces.append((device, rest))
        elif equals:
            times.append(entry)
        else:
            raise RuncastError(f'--measured "{entry}" is no file. Name a trace, or write a time like {_EXAMPLE}.')
    if traces and len(traces) + len(times) > 1:
        raise RuncastError("--measured takes one trace, or times of devices. For a job's ranks, name their folder.")
    if traces:
        return Measurements(trace=_carrier(*traces[0]))
    return Measurements(by_device("--measured", times, parse_seconds, _EXAMPLE))


def entries_of(given: Any) -> list[str]:
    if given is None:
        return []
    if isinstance(given, Mapping):
        return [f"{device}={value}" for device, value in given.items()]
    entries = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, str | os.PathLike) for each in entries):
        raise RuncastError('measured must be the path of a trace, or map devices to times: {"rtx-3090": 0.212}.')
    return [os.fspath(each) for each in entries]


def _is_path(text: str) -> bool:
    return bool(text) and (text.lower().endswith(_TRACE_SUFFIXES) or os.path.exists(os.path.expanduser(text)))


def _carrier(device_name: str, path: str) -> "Carrier":
    from runcast.sources.profiler.priced.carrying import Carrier, UnnamedGpuError
    from runcast.sources.profiler.reading import read_trace

    device = find_device(device_name) if device_name else None
    carrier = Carrier(read_trace(path), device)
    try:
        if carrier.trace.platform != "cpu":
            carrier.known_device()
    except UnnamedGpuError as error:
        raise RuncastError(f"{error} Name it, as in --measured h100-sxm={path}.") from error
    return carrier
