"""Holding a backend's outputs against eager's."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class WrongOutputError(Exception):
    """The outputs are not the expected ones, and the message says how they differ."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference over the largest magnitude. Integers, infinities and NaNs must match exactly."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(actual, expected) else math.inf
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.cpu().to(wide), expected.cpu().to(wide)
    finite = expected.isfinite()
    if not finite.all():
        if not ((actual == expected) | (actual.isnan() & expected.isnan()))[~finite].all():
            return math.inf
        actual, expected = actual[finite], expected[finite]
    if torch.equal(actual, expected):
        return 0.0
    error = float((actual - expected).abs().max() / expected.abs().max())
    return error if math.isfinite(error) else math.inf


def check_outputs(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
    """The worst relative error, if it is within the tolerance."""
    found, wanted = (
        [(t.dtype, list(t.shape), t.device) if isinstance(t, Tensor) else type(t) for t in tensors]
        for tensors in (actual, expected)
    )
    if found != wanted:
        raise WrongOutputError(f"returned {found} where eager returns {wanted}")
    error = max(map(relative_error, actual, expected), default=0.0)
    if error > tolerance:
        raise WrongOutputError(f"returned wrong values (relative error {error:.2g}, above {tolerance:.2g})")
    return error


def seeded(call: Callable[[], Result]) -> Result:
    """Makes a model that draws random numbers repeatable, and leaves the user's generator where it was."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(0)
        if devices:
            torch.cuda.manual_seed_all(0)
        return call()


def perturbed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Other valid inputs, since one example, all zeros perhaps, can hide a fault. Signs and ranges are kept."""
    generator = torch.Generator().manual_seed(0)

    def perturb(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return _rearranged(tensor)
        share = (0.5 + 0.5 * torch.rand(tensor.shape, generator=generator)).to(tensor)
        return tensor * share if tensor.any() else share

    return [perturb(tensor) for tensor in tensors]


def _rearranged(tensor: Tensor) -> Tensor:
    if tensor.dim() == 0 or tensor.shape[-1] < 2:
        return tensor.clone()
    changed = tensor.flip(-1)
    # A mask that hides nothing is the usual example, and the one that tests least.
    if bool((tensor == 1).all()):
        changed[..., -1] = 0
    elif tensor.dtype == torch.bool and not tensor.any():
        changed[..., -1] = True
    return changed
