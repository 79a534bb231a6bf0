"""What `explain` answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from runcast.jobs.explaining.finding import Finding
from runcast.jobs.explaining.operator_times import OperatorTime

if TYPE_CHECKING:
    from runcast.jobs.prediction.trace_prediction import TracePrediction


@dataclass(frozen=True, kw_only=True)
class RankStep:
    """The mean step of one rank in a folder."""

    rank: int
    trace: str
    step_seconds: float
    kernel_seconds: float
    collective_seconds: float
    breakdown_seconds: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Where the mean step of a profiled run went. Of a folder, it is about the rank that the others wait for."""

    trace: str  # the file
    device: str | None  # in the catalogue, or "cpu"; None if the trace's GPU cannot be told
    gpu: str | None  # as its driver names it
    steps: int
    steps_found_by: str | None  # None if the whole trace stands as one step
    step_seconds: float
    kernel_seconds: float  # the sum over kernels, without collectives and copies
    collective_seconds: float  # hidden or not, and with the wait for other ranks
    breakdown_seconds: Mapping[str, float]  # compute, communication, loading and host; sums to step_seconds
    peak_memory_bytes: int | None  # that torch had allocated on the GPU; None if the trace does not have it
    reserved_memory_bytes: int | None
    rank: int | None
    world_size: int | None
    awaited_rank: int | None
    ranks: tuple[RankStep, ...]
    operators: tuple[OperatorTime, ...]  # the slowest first; their seconds sum to kernel_seconds
    findings: tuple[Finding, ...]  # the largest saving first
    predictions: tuple[TracePrediction, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """JSON data, under the same names."""
        return {field.name: _plain(getattr(self, field.name)) for field in fields(self)}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if isinstance(value, RankStep | OperatorTime | Finding):
        return {name: _plain(each) for name, each in asdict(value).items()}
    return value.to_dict() if hasattr(value, "to_dict") else value
