"""Plausible values for what depends on weights that are not there."""

from collections.abc import Sequence
from enum import IntEnum
from math import prod

import torch

from runcast.sources.tracing.recorder.describing import Operand
from runcast.sources.tracing.recorder.dispatch_mode import Invocation

# Operators that choose among scores. Their last output holds the indices.
CHOOSERS = ("topk", "sort", "argmax", "argmin", "max", "min", "multinomial")
THRESHOLDS = ("gt", "ge", "lt", "le")
# Operators whose result is as large as a mask says.
SELECTORS = ("index", "masked_select", "nonzero")


class Guess(IntEnum):
    """What known values rest on. A result takes the highest of its inputs'."""

    NONE = 0
    PLAIN = 1
    THRESHOLD = 2  # unknown numbers were held against a limit, and any share of them may really pass


def constant(tensor: torch.Tensor, operator: str) -> torch.Tensor:
    """Finite and positive, so that checks for NaN pass. Nothing rare has happened, and all is as expected."""
    value = 0.5 if tensor.is_floating_point() else operator != "any"
    return torch.full((), value, dtype=tensor.dtype).expand(tensor.shape)


def choices(invocation: Invocation, outputs: Sequence[Operand], tokens: Sequence[int]) -> list[torch.Tensor]:
    """Rows take the candidates in turn, which balances a router. If `tokens` are given, every row takes those."""
    scores, shape = invocation.tensors[0], outputs[-1].shape
    dim = invocation.schema.bind(invocation.args, invocation.kwargs).get("dim", -1)
    candidates = scores.numel() if dim is None or not scores.ndim else scores.shape[dim]
    keeps_axis = dim is not None and len(shape) == scores.ndim > 0
    each = shape[dim] if keeps_axis else 1
    rows = prod(shape) // max(each, 1)
    allowed = [token for token in tokens if token < candidates]
    if allowed and each < candidates:
        indices = torch.tensor(allowed)[torch.arange(each) % len(allowed)].expand(rows, each)
    else:
        indices = torch.arange(rows * each).view(rows, each) % max(candidates, 1)
    falling = torch.linspace(0.5, 0.25, each).expand(rows, each)

    def laid_out(values: torch.Tensor, output: Operand) -> torch.Tensor:
        if keeps_axis:
            others = [size for axis, size in enumerate(shape) if axis != dim % len(shape)]
            values = values.reshape(*others, each).movedim(-1, dim)
        return values.reshape(shape).to(output.dtype)

    return [*(laid_out(falling, output) for output in outputs[:-1]), laid_out(indices, outputs[-1])]
