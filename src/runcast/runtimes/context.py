"""What a lowering pass is, and what it is told."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

from runcast.runtimes.eager import Target
from runcast.runtimes.graph import Graph
from runcast.runtimes.recipe import Framework
from runcast.runtimes.setup import Setup
from runcast.trace.trace import Trace


class When(IntEnum):
    """The order of the passes. Those of one turn run in the order of their files' names."""

    OPERATORS = auto()  # other operators for the same result
    REPEAT = auto()  # adding operators
    TOKENS = auto()  # dividing the tokens among devices
    WEIGHTS = auto()  # how weights are stored
    ENGINE = auto()  # other kernels for the same operators
    LAYERS = auto()  # dividing each layer among devices
    DIVIDED = auto()  # whatever builds on the divided layers
    MERGE = auto()
    FUSE = auto()
    SCRATCH = auto()
    ACTIVATIONS = auto()  # what is kept for the backward pass
    STAGES = auto()  # dividing the layers among devices; later passes run on each stage
    STATE = auto()  # what training keeps for each parameter
    REPLICAS = auto()
    STEP = auto()  # whatever needs the finished step


@dataclass(frozen=True, slots=True)
class Context:
    trace: Trace
    setup: Setup
    target: Target
    framework: Framework  # with the user's choices applied
    generated: int = 0  # tokens past the prompt, at the step that is lowered
    generated_at_end: int = 0  # the same at the stage's last step, whose memory the graph holds
    memo: dict[str, Any] = field(default_factory=dict)  # shared by all the steps of one lowering


# It edits the graph in place, or does nothing if the setup does not call for it. From `When.STAGES` on, it may
# return graphs to replace it.
LoweringPass = Callable[[Graph, Context], Sequence[Graph] | None]

PASSES: list[tuple[When, LoweringPass]] = []


def lowering_pass(when: When) -> Callable[[LoweringPass], LoweringPass]:
    """Every file in `passes/` and `parallel/` is imported, so this is all that a new pass needs."""

    def register(function: LoweringPass) -> LoweringPass:
        PASSES.append((when, function))
        PASSES.sort(key=lambda each: (each[0], each[1].__module__))
        return function

    return register
