"""The experts' products in an engine's step. Some experts are more popular than others, and some get no token."""

from dataclasses import replace
from math import ceil, exp, lgamma, log, sqrt
from typing import NamedTuple

from runcast.runtimes.kernels import Matmul
from runcast.runtimes.layout import Layout
from runcast.trace.work import GroupedProduct

# Between two tokens' choices of an expert. At zero, all experts would be equally popular.
_ROUTING_CORRELATION = 0.05


class ExpertsProduct(NamedTuple):
    kernel: Matmul  # its batch is the experts that get a token, rounded up
    runs: float  # makes up for that rounding


def experts_reached(experts: int, chosen: float, tokens: float) -> float:
    """The share of the experts that some token chooses. Their chances of being chosen have a beta distribution."""
    total = 1 / _ROUTING_CORRELATION - 1
    unchosen = total * max(1 - chosen / experts, 1e-9)
    return 1 - exp(lgamma(unchosen + tokens) - lgamma(unchosen) - lgamma(total + tokens) + lgamma(total))


def routed_product(kernel: Matmul, whole: GroupedProduct, chosen: float, rows: int, layout: Layout) -> ExpertsProduct:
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
    product = replace(
        kernel,
        batch=ceil(reached),
        m=ceil(assigned / reached - 1e-9),
        n=min(whole.n, kernel.n * widening),
        k=min(whole.k, kernel.k * widening),
    )
    return ExpertsProduct(product, reached / ceil(reached))
