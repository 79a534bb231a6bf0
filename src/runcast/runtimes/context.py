"""What a lowering pass is told."""

from dataclasses import dataclass, field
from typing import Any

from runcast.runtimes.layout import Layout
from runcast.runtimes.target import Target
from runcast.runtimes.training_facts import TrainingFacts
from runcast.trace.trace import Trace


@dataclass(frozen=True, slots=True)
class Context:
    trace: Trace
    target: Target
    generated: int = 0  # tokens past the prompt, at the step that is lowered
    generated_at_end: int = 0  # the same at the segment's last step, whose memory the graph holds
    memo: dict[str, Any] = field(default_factory=dict)  # shared by all the steps of one lowering

    @property
    def layout(self) -> Layout:
        return self.target.layout

    @property
    def training(self) -> TrainingFacts:
        return self.target.runtime.training

    @property
    def fuses_experts(self) -> bool:
        """Whether a training framework routes tokens with kernels of its own, which also send them."""
        framework = self.training
        return self.trace.options.mode == "train" and (framework.fused_experts or framework.dispatcher != "alltoall")
