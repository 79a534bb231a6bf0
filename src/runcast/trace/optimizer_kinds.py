"""The optimizers that runcast knows, and what each keeps for a parameter."""

from math import ceil, prod
from typing import NamedTuple

# bitsandbytes keeps an fp32 scale for every 256 values, and leaves small tensors in fp32.
_EIGHT_BIT_BYTES, _LEAST_QUANTIZED = 1 + 4 / 256, 4096


class OptimizerKind(NamedTuple):
    rule: str  # adamw, adam, sgd or adafactor
    states: int  # tensors of each parameter's shape
    fused: bool = False  # one kernel, which needs no scratch memory
    eight_bit: bool = False
    paged: bool = False  # its state is in unified memory, which moves to the host when the device is full

    def state_bytes(self, shape: tuple[int, ...], item_bytes: int) -> list[int]:
        elements = prod(shape)
        if self.rule == "adafactor":  # a mean over the rows and one over the columns
            factored = len(shape) > 1 and elements
            return [item_bytes * (elements // shape[-1] + elements // shape[-2] if factored else elements)]
        if self.eight_bit and elements >= _LEAST_QUANTIZED:
            return [ceil(elements * _EIGHT_BIT_BYTES)] * self.states
        return [elements * (4 if self.eight_bit or self.paged else item_bytes)] * self.states


OPTIMIZER_KINDS = {
    "adamw": OptimizerKind("adamw", 2),
    "adam": OptimizerKind("adam", 2),
    "sgd": OptimizerKind("sgd", 0),
    "sgd-momentum": OptimizerKind("sgd", 1),
    "adafactor": OptimizerKind("adafactor", 0),
    "adamw-fused": OptimizerKind("adamw", 2, fused=True),
    "adamw-8bit": OptimizerKind("adamw", 2, fused=True, eight_bit=True),
    "paged-adamw": OptimizerKind("adamw", 2, fused=True, paged=True),
    "paged-adamw-8bit": OptimizerKind("adamw", 2, fused=True, eight_bit=True, paged=True),
}

BY_HAND = "hand"  # stands in `Trace.other_optimizers` for an update that no optimizer made


def update_note(name: str) -> str:
    """The note for an optimizer of none of these kinds, or for `BY_HAND`."""
    return f"The update by {name} is priced operator by operator."
