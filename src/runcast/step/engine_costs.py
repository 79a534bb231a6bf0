"""What a serving engine adds to the cost model: factors for its own kernels, and its host's time in each step."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from runcast.hardware.device import Device
from runcast.runtimes.schedule import Indices
from runcast.runtimes.served_steps import DENSE_KINDS, KINDS
from runcast.runtimes.serving_facts import ServingFacts
from runcast.runtimes.step_shape import KV_TRANSFER
from runcast.step.costs.cost_model import Array
from runcast.step.timeline import EngineLaunches

# A dense kernel has one factor for the time that it takes on a single row, and one for what further rows add.
KERNEL_FACTORS = (
    *(f"{kind}.{part}" for kind in (*DENSE_KINDS, "hopper_unpacking") for part in ("start", "rows")),
    *("attention.decode", "attention.prefill", "attention.padded", "attention.triton"),
)
# The power of a soft maximum: the host runs ahead in some parts of a layer, and the device waits for it in others.
LAUNCH_OVERLAP = 3

_FLASH_2 = ("ampere", "ampere-rtx", "ada", "blackwell-rtx")
_UNFITTED = len(KERNEL_FACTORS)


def attends_with_flash_2(device: Device) -> bool:
    """FlashAttention 2 takes no sinks, which leaves those to a Triton kernel."""
    return device.architecture in _FLASH_2


def seconds_by_factor(launches: EngineLaunches, seconds: Array, device: Device) -> Array:
    """[launch, factor]: the part of each launch's time that each of `KERNEL_FACTORS` multiplies.

    `seconds` are those of the cost model, by kernel. A last column has what no factor applies to.
    """
    start, rows = _factors_by_kind(device)[launches.kind].T
    one_row, each = seconds[launches.one_row_kernel], np.arange(len(launches.kernel))
    parts = np.zeros((len(each), _UNFITTED + 1))
    parts[each, start] += launches.runs * one_row
    parts[each, rows] += launches.runs * (seconds[launches.kernel] - one_row)
    return parts


def factor_values(fitted: Mapping[str, float]) -> Array:
    """For the columns of `seconds_by_factor`."""
    return np.array([*(fitted[name] for name in KERNEL_FACTORS), 1.0])


def _factors_by_kind(device: Device) -> Indices:
    """[kind, 2]: which factors apply to a single row, and to the further ones."""
    own_names = {"attention.sinks": "attention.triton" if attends_with_flash_2(device) else "attention.prefill"}
    if device.architecture == "hopper":
        # Kernels that widen weights as they go use Ampere's instructions, which reach less of Hopper's peak.
        own_names["unpacking"] = "hopper_unpacking"
    factors = []
    for kind in KINDS:
        name = own_names.get(kind, kind)
        if kind == KV_TRANSFER:
            factors.append((_UNFITTED, _UNFITTED))
        elif kind in DENSE_KINDS:
            factors.append((KERNEL_FACTORS.index(f"{name}.start"), KERNEL_FACTORS.index(f"{name}.rows")))
        else:
            factors.append((KERNEL_FACTORS.index(name), KERNEL_FACTORS.index(name)))
    return np.array(factors)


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
