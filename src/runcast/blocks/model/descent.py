"""Fitting a network's weights with torch."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from runcast.base.progress import progress
from runcast.blocks.model.arrays import Array
from runcast.blocks.model.block_features import BlockFeatures
from runcast.blocks.model.listing import Floats, Ints
from runcast.blocks.model.network import Network

BATCH_BLOCKS = 256
_RATE = 4e-3
_DECAY = 0.1
_TOKEN_DROPOUT = 0.03


class TorchArrays:
    array, join = staticmethod(torch.from_numpy), staticmethod(torch.cat)
    exp, log, tanh = staticmethod(torch.exp), staticmethod(torch.log), staticmethod(torch.tanh)

    def relu(self, scratch: Array) -> Array:
        return scratch.relu_()

    def rows(self, table: Array, index: NDArray[Any]) -> Array:
        return table.index_select(0, torch.from_numpy(np.ascontiguousarray(index)))

    def sum_runs(self, values: Array, counts: NDArray[Any]) -> Array:
        run = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
        return values.new_zeros(len(counts), values.shape[1]).index_add_(0, run, values)

    def largest(self, values: Array) -> Array:
        return values.amax(1, keepdim=True)


def initial_weights(network: Network, random: np.random.Generator) -> dict[str, Floats]:
    """Layers that add to a result start small, so that the untrained network gives the analytical bound."""

    def deviation(name: str, inputs: int) -> float:
        if name.endswith(".bias"):
            return 0
        return 0.15 if name == "tokens" else (0.1 if name.endswith(".out") else 1) / math.sqrt(inputs)

    return {
        name: random.normal(0, deviation(name, shape[0]), shape).astype(np.float32)
        for name, shape in network.shapes().items()
    }


def _orthogonalised(update: torch.Tensor) -> torch.Tensor:
    """Muon's Newton-Schulz iteration. torch.optim.Muon does it in bfloat16, which most CPUs only emulate."""
    tall = update.shape[0] > update.shape[1]
    matrix = (update.T if tall else update) / (update.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix.T if tall else matrix


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Gradients of the bottlenecks that lose are tiny, and arithmetic on denormals is slow."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _loss(predicted: torch.Tensor, measured: torch.Tensor) -> torch.Tensor:
    """Mean relative error. Both are log cycles; NaN is not measured."""
    error = (predicted - measured.nan_to_num())[~measured.isnan()]
    # Far out the relative error gives way to the logarithmic one, whose gradient neither explodes nor vanishes.
    near = error.clamp(-0.7, 0.7)
    return (near.expm1().abs() + (error - near).abs() / 2).mean()


def descend(
    network: Network,
    start: Mapping[str, Floats],
    tokens: Ints,
    features: BlockFeatures,
    cycles: Floats,
    *,
    epochs: int,
    rate_scale: float,
    random: np.random.Generator,
) -> dict[str, Floats]:
    """Fits the weights by gradient descent.

    `cycles` has a column for each of the network's CPUs, and NaN where a block was not measured.
    """
    weights = {name: torch.tensor(values, requires_grad=True) for name, values in start.items()}
    momenta = {
        name: torch.zeros_like(values)
        for name, values in weights.items()
        if values.ndim == 2 and name != "tokens" and not name.startswith("head")
    }
    others = [values for name, values in weights.items() if name not in momenta]
    adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=_DECAY / 4, fused=True)
    batches = math.ceil(len(cycles) / BATCH_BLOCKS)
    steps = epochs * batches
    order = (blocks for _ in range(epochs) for blocks in np.array_split(random.permutation(len(cycles)), batches))

    with progress("training", steps) as advance, _flushing_denormals():
        for step, blocks in enumerate(order):
            batch = features.take(blocks)
            present, form = np.unique(batch.form, return_inverse=True)
            # Hiding a few tokens teaches it to cope with instructions that it has not seen.
            shown = np.where(random.random(tokens[present].shape) > _TOKEN_DROPOUT, tokens[present], 0)
            predicted = network.log_cycles(TorchArrays(), weights, shown, batch._replace(form=form), network.cpus)
            _loss(predicted, torch.from_numpy(np.log(cycles[blocks]))).backward()

            rate = _RATE * rate_scale * min((step + 1) / min(50, steps / 10 + 1), 1 - step / steps)
            adam.param_groups[0]["lr"] = rate / 2
            with torch.no_grad():
                torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
                adam.step()
                for name, momentum in momenta.items():
                    weight, gradient = weights[name], weights[name].grad
                    assert gradient is not None
                    update = _orthogonalised(gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95))
                    weight.mul_(1 - rate * _DECAY).sub_(update, alpha=rate * 0.2 * math.sqrt(max(weight.shape)))
            for weight in weights.values():
                weight.grad = None
            advance(1)
    return {name: values.detach().numpy() for name, values in weights.items()}
