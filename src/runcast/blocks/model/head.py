"""One CPU's head: from the states of a block and its instructions to cycles.

A block is as slow as its tightest bottleneck. The candidates are the pressure on a few learned resources (execution
ports, in effect), the critical chains at learned latencies, and the analytical bounds. A small network then corrects
their maximum, since bottlenecks interact.
"""

import numpy as np

from runcast.blocks.model.arrays import Array, Arrays, Shapes, Weights, linear, linear_shapes
from runcast.blocks.model.block_features import BOUNDS, CHAINS, BlockFeatures

_RESOURCES = 10
_HIDDEN = 64
_SHARPNESS = 12
# Where the resources start out: well under the other bounds, in log cycles per instruction.
_LOG_PRESSURE = -2.2
_LOG_RANGE = 8


def shapes(prefix: str, width: int) -> Shapes:
    return (
        linear_shapes(f"{prefix}.cost.out", width, _RESOURCES + CHAINS)
        | linear_shapes(f"{prefix}.gain.out", width, BOUNDS - CHAINS)
        | linear_shapes(f"{prefix}.mix", width + _RESOURCES + BOUNDS, _HIDDEN)
        | linear_shapes(f"{prefix}.correction.out", _HIDDEN, 1)
    )


def log_cycles(xp: Arrays, weights: Weights, prefix: str, nodes: Array, whole: Array, batch: BlockFeatures) -> Array:
    """Predicts the logarithm of each block's cycles on one CPU, as [blocks, 1]."""

    def bounded(values: Array) -> Array:
        return xp.tanh(values / _LOG_RANGE) * _LOG_RANGE

    pressure = np.full((len(batch.form), _RESOURCES), np.exp(_LOG_PRESSURE), dtype=np.float32)
    assumed = np.concatenate([pressure, batch.chain_share * (batch.chain_cycles + 0.05)], axis=1)
    costs = xp.exp(bounded(linear(weights, f"{prefix}.cost.out", nodes))) * xp.array(assumed)
    gains = bounded(linear(weights, f"{prefix}.gain.out", whole))
    bounds = xp.array(np.log(batch.bounds[:, :-CHAINS] + 0.02)) + gains
    candidates = xp.join([xp.log(xp.sum_runs(costs, batch.counts) + 0.02), bounds], 1)

    largest = xp.largest(candidates)
    closeness = xp.exp(candidates - largest)
    tightest = largest + xp.log((closeness**_SHARPNESS).sum(1)[:, None]) / _SHARPNESS
    hidden = xp.relu(linear(weights, f"{prefix}.mix", xp.join([whole, 2 * closeness - 1], 1)))
    return tightest + bounded(linear(weights, f"{prefix}.correction.out", hidden))
