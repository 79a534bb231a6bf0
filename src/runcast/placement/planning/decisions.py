"""What a placement decided, and why. Plain data."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendSummary:
    """What became of one backend.

    `status` is used, unused, dropped or absent. `reason` is empty for a backend with nothing to explain.
    """

    name: str
    status: str
    description: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerSummary:
    """One segment: a layer or a block of layers. Its times were taken on its own, before neighbours were merged."""

    name: str
    layers: tuple[str, ...]
    operators: tuple[str, ...]
    backend: str
    compute_seconds: float
    transfer_seconds: float
    alternatives_seconds: dict[str, float]
    obstacles: dict[str, str]
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ContenderSummary:
    """One way to run the whole graph. `relative_error` is its worst at any probe, and None if it has none."""

    name: str
    status: str
    relative_error: float | None
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ProbeSummary:
    sizes: dict[str, int]
    is_example: bool
    winner: str
    race_seconds: dict[str, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class RangeSummary:
    """The races for one range of shapes.

    `axes` has the least and the greatest size of each axis that varies, and `shapes` says so in words.
    """

    shapes: str
    axes: dict[str, tuple[int, int]]
    probes: tuple[ProbeSummary, ...]
    contenders: tuple[ContenderSummary, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class PlacementReport:
    """The outcome of a placement.

    `race_seconds` has the end-to-end median of each plan that ran, and `winner` names the one in use.
    """

    model: str
    cpu: str
    vector_instructions: tuple[str, ...]
    threads: int
    winner: str
    seconds: float
    eager_seconds: float
    speedup: float
    race_seconds: dict[str, float]
    relative_error: float
    backends: tuple[BackendSummary, ...]
    layers: tuple[LayerSummary, ...]
    notes: tuple[str, ...]
    planning_seconds: float = 0.0
    reused: bool = False
    ranges: tuple[RangeSummary, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        from runcast.views.reports.placement import placement_report
        from runcast.views.terminal.render import report_text

        return report_text(placement_report(self.to_dict()))
