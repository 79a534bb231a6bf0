"""What a serving engine adds to the cost model: what no kernel table shows of its kernels, and its host's time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runcast.runtimes.kernels import Attention, Collective, ExpertExchange, Experts, Kernel, Matmul, MemoryBoundKernel
from runcast.runtimes.schedule import Indices
from runcast.runtimes.serving_facts import ServingFacts
from runcast.step.costs.cost_model import Array, Costs

KERNEL_FACTORS = (
    *("small.start", "small.rows", "linear.memory", "linear.compute", "experts.memory", "experts.compute"),
    *("link.start", "link.rows", "attention.decode", "attention.prefill", "other"),
)
# The power of a soft maximum: the host runs ahead in some parts of a layer, and the device waits for it in others.
LAUNCH_OVERLAP = 3


def factor_of_each(kernels: Sequence[Kernel], costs: Costs) -> Indices:
    """Which of `KERNEL_FACTORS` applies to each kernel."""

    def name(kernel: Kernel, seconds: float, bound: int) -> str:
        if isinstance(kernel, MemoryBoundKernel):
            return "small.start" if kernel.read_bytes < 4e6 else "small.rows"
        if isinstance(kernel, Matmul):
            return "linear.memory" if bound else "linear.compute"
        if isinstance(kernel, Experts):
            return "experts.memory" if bound else "experts.compute"
        if isinstance(kernel, Collective | ExpertExchange):
            return "link.start" if seconds < 40e-6 else "link.rows"
        if isinstance(kernel, Attention):
            return "attention.decode" if all(each[1] == 1 for each in kernel.requests) else "attention.prefill"
        return "other"

    return np.array([KERNEL_FACTORS.index(each) for each in map(name, kernels, costs.seconds, costs.bound)])


def factor_values(fitted: Mapping[str, float]) -> Array:
    return np.array([fitted.get("new." + name, 1.0) for name in KERNEL_FACTORS])


@dataclass(frozen=True, slots=True)
class EngineHost:
    facts: ServingFacts
    launch_seconds: float  # to launch a step's kernels one by one
    step_seconds: float  # to schedule a step, while the device idles
    request_seconds: float  # the same for each request in it
    stream_seconds: float  # to send one request its token, while the device works

    @classmethod
    def of(cls, facts: ServingFacts, fitted: Mapping[str, float], eager_launch_seconds: float) -> "EngineHost":
        return cls(
            facts,
            launch_seconds=eager_launch_seconds * fitted["launch_cost"],
            step_seconds=fitted["step_us"] * 1e-6,
            request_seconds=fitted["sequence_us"] * 1e-6,
            stream_seconds=fitted["stream_us"] * 1e-6,
        )

    def whole_step(
        self, device_seconds: float, tokens: float, requests: float, context: float, has_prompts: bool
    ) -> float:
        """The time of a step whose kernels take `device_seconds`."""
        if not self.facts.replays(tokens, context, has_prompts):
            powers = device_seconds**LAUNCH_OVERLAP + self.launch_seconds**LAUNCH_OVERLAP
            device_seconds = powers ** (1 / LAUNCH_OVERLAP)
        scheduling = self.step_seconds + self.request_seconds * requests
        return max(device_seconds + scheduling, self.stream_seconds * requests)
