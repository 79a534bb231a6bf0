"""All that one placement works from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from runcast.base.timing.clocks import Clock
from runcast.placement.backends.discovery import Roster
from runcast.placement.capture.call_capture import Arguments, Capture
from runcast.placement.capture.flat_graph import FlatNode
from runcast.placement.runtime.pipeline import CompiledStage

# The stages of each capture, in order. None leaves that part to the model's own code.
StagePlan = tuple[tuple[CompiledStage, ...] | None, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class PlacementProblem:
    model: nn.Module  # a scratch copy
    calls: Sequence[Arguments]
    captures: Sequence[Capture]
    is_repeatable: bool
    roster: Roster
    pins: Mapping[FlatNode, str]
    threads: int
    tolerance: float
    clock: Clock
    check: Callable[[], object]  # for changes of the model: a call pays for it, unless it runs on eager
