"""The experts' products in an engine's step. Some experts are more popular than others, and some get no token."""

from dataclasses import replace
from math import ceil, exp, floor, lgamma, log, log2, sqrt
from typing import NamedTuple

from runcast.runtimes.kernels import Matmul
from runcast.runtimes.layout import Layout
from runcast.trace.work import GroupedProduct

# Between two tokens' choices of an expert. At zero, all experts would be equally popular.
_ROUTING_CORRELATION = 0.05
_SMALLEST_TILE_ROWS = 16
_USUAL_TILE_ROWS = 128


class ExpertsProduct(NamedTuple):
    kernel: Matmul  # its batch is the experts that get a token, rounded up
    runs: float  # its share of the layer's work


def experts_reached(experts: int, chosen: float, tokens: float) -> float:
    """The share of the experts that some token chooses. Their chances of being chosen have a beta distribution."""
    total = 1 / _ROUTING_CORRELATION - 1
    unchosen = total * max(1 - chosen / experts, 1e-9)
    return 1 - exp(lgamma(unchosen + tokens) - lgamma(unchosen) - lgamma(total + tokens) + lgamma(total))


def routed_products(
    kernel: Matmul, whole: GroupedProduct, chosen: float, rows: float, layout: Layout
) -> list[ExpertsProduct]:
    """On the device with the most work. Each of a replica's `rows` tokens goes to `chosen` experts.

    `kernel` is divided by tp already, and `whole` is the same product before any split.
    """
    tokens, own_experts = rows * layout.dp_attention_size, whole.groups / layout.ep
    share = experts_reached(whole.groups, chosen, tokens)
    # The largest of several normal amounts lies about this many standard deviations above their mean.
    lead = sqrt(log(layout.ep))
    reached = own_experts * share + lead * sqrt(own_experts * share * (1 - share))
    reached = min(own_experts, max(1, reached))
    assigned = tokens * chosen / layout.ep
    popularity_variance = _ROUTING_CORRELATION * (whole.groups / chosen - 1)  # its mean is 1
    assigned = max(reached, assigned + lead * sqrt(assigned + assigned**2 * popularity_variance / own_experts))
    widening = min(layout.ep, layout.tp)  # a device has fewer experts, and more of each
    reaching = replace(
        kernel, batch=ceil(reached), n=min(whole.n, kernel.n * widening), k=min(whole.k, kernel.k * widening)
    )
    mixture = _sizes_around(assigned / reached)
    return [ExpertsProduct(replace(reaching, m=size), share * reached / ceil(reached)) for size, share in mixture]


def _sizes_around(mean_rows: float) -> list[tuple[int, float]]:
    """Sizes that fill whole tiles, with the share of each.

    Experts' rows differ. So they do not all need another tile at the same load, and each leaves its last half empty.
    """
    if mean_rows <= _SMALLEST_TILE_ROWS:
        return [(ceil(mean_rows - 1e-9), 1.0)]
    padded_rows = mean_rows + min(mean_rows - _SMALLEST_TILE_ROWS, _USUAL_TILE_ROWS) / 2
    smaller = 2 ** floor(log2(padded_rows))
    larger_share = padded_rows / smaller - 1
    return [(smaller, 1 - larger_share), (2 * smaller, larger_share)]
