"""Something that a step loses time to, and how to win it back."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from runcast.sources.profiler.recorded import ProfiledOperator

FindingKind = Literal[
    "loader",
    "uploads",
    "syncs",
    "tiny_kernels",
    "host_work",
    "slow_rank",
    "communication",
    "fp32_products",
    "unfused_attention",
    "unaligned_shapes",
    "slow_kernels",
]

LEAST_SAVING = 0.02  # that is worth a finding, as a share of the step

_MOST_PLACES = 3


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: FindingKind
    title: str  # what the trace shows
    advice: str
    saved_seconds: float  # of each step, at most. Findings overlap, so their savings do not add up
    saved_kernel_seconds: float = 0.0  # of the kernels' own time, which the step may not wait for
    places: tuple[str, ...] = ()  # the operators and source lines that lose most


def place_of(operator: ProfiledOperator, source: str = "") -> str:
    """Names the operator that the user called, which is the outermost of torch's around this one."""
    called = [each for each in operator.lineage() if each.name.startswith("aten::")]
    name = called[-1].name if called else operator.name
    source = source or operator.source
    return f"{name} at {source}" if source else name


def costliest(places: Iterable[tuple[str, float]]) -> tuple[str, ...]:
    """The few places with the most seconds, without those that have next to none."""
    totals: dict[str, float] = defaultdict(float)
    for place, seconds in places:
        totals[place] += seconds
    ranked = sorted(totals, key=totals.__getitem__, reverse=True)[:_MOST_PLACES]
    return tuple(place for place in ranked if totals[place] >= 0.1 * totals[ranked[0]])
