"""The experts in an engine's step. Some are more popular than others, and some get no token."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil, exp, lgamma, log, sqrt
from typing import NamedTuple

from runcast.runtimes.kernels import DTYPE_BYTES, Collective, ExpertExchange, Experts, Kernel, Matmul, MemoryBoundKernel
from runcast.runtimes.layout import Layout
from runcast.runtimes.served_model import ServedKernel, ServedModel

# Of an expert's chance of being chosen, against the square of its mean. At zero, all would be equally popular.
_POPULARITY_VARIANCE = 1.0
_LEAST_CONCENTRATION = 19  # of that distribution: where experts are few, training keeps them even
LOW_LATENCY_TOKENS = 256  # the most that an engine's exchange for decoding takes from one device


class ExpertLayer(NamedTuple):
    experts: int
    chosen: float  # by each token
    width: int  # of a whole expert
    kernel: Experts  # for one token, with each expert divided by tp
    shared_weights: float  # on one device, of the experts that every token goes through


class Mixture(NamedTuple):
    """A model's launches, with the modules that run each."""

    layers: Mapping[ExpertLayer, Sequence[str]]
    other_launches: Mapping[ServedKernel, Sequence[str]]


@lru_cache(maxsize=32)
def mixture_of(model: ServedModel) -> Mixture:
    """An engine's fused kernels choose the experts too, so of a router only its product is left.

    A shared expert in the same format joins the routed ones, in their kernel or on a stream beside it.
    """
    products: dict[str, list[ServedKernel]] = defaultdict(list)
    routers: set[str] = set()
    for launch, modules in model.launches.items():
        if launch.routed:
            for module in modules:
                products[module].append(launch)
        elif isinstance(launch.kernel, MemoryBoundKernel) and launch.kernel.name == "topk" and launch.part == "tokens":
            routers.update(modules)
    if not products:
        return Mixture({}, model.launches)
    shared_weights = _shared_weights(model, products)
    layers: dict[ExpertLayer, list[str]] = defaultdict(list)
    for module, own in products.items():
        layers[_expert_layer(own, model.rows, shared_weights.get(_parent(module), 0))].append(module)

    def is_fused(module: str) -> bool:
        return module in routers or module in products or _parent(module) in products

    others: dict[ServedKernel, list[str]] = {}
    for launch, modules in model.launches.items():
        if not isinstance(launch.kernel, Collective):
            modules = [module for module in modules if _sharing_layer(module) not in shared_weights]
        if isinstance(launch.kernel, MemoryBoundKernel):
            modules = [module for module in modules if not is_fused(module)]
        elif isinstance(launch.kernel, Matmul) and launch.kernel.dtype == "fp32" and routers.issuperset(modules):
            launch = launch._replace(kernel=replace(launch.kernel, dtype="fp16"))  # only its sums are in fp32
        if modules and not launch.routed:
            others.setdefault(launch, []).extend(modules)
    return Mixture(dict(layers), others)


def _parent(module: str) -> str:
    return module.rpartition(".")[0]


def _sharing_layer(module: str) -> str | None:
    """The module that holds both this one, if it is a part of a shared expert, and the routed experts."""
    match = re.fullmatch(r"(.*)\.shared_experts?(\..*)?", module)
    return match[1] if match else None


def _shared_weights(model: ServedModel, products: Mapping[str, Sequence[ServedKernel]]) -> dict[str, float]:
    """By the module that holds both kinds of expert, where their weights have one format."""
    routed = {_parent(module): own[-1].kernel for module, own in products.items()}
    weights: dict[str, float] = defaultdict(float)
    for (kernel, _, _), modules in model.launches.items():
        for layer in filter(None, map(_sharing_layer, modules)):
            alike = routed.get(layer)
            if not (isinstance(kernel, Matmul) and isinstance(alike, Matmul)):
                continue
            if (kernel.dtype, kernel.weight_dtype) == (alike.dtype, alike.weight_dtype):
                weights[layer] += kernel.n * kernel.k
    return dict(weights)


def _expert_layer(products: Sequence[ServedKernel], rows: int, shared_weights: float) -> ExpertLayer:
    """From its products in their order, of which the last leads back to the hidden size."""
    *inward, (down, _, whole) = products
    assert isinstance(down, Matmul)
    assert whole is not None
    inner_size = sum(each.routed.n for each in inward if each.routed)
    kernel = Experts(
        tokens=1,
        rows=1,
        reached=1,
        hidden=down.n,
        width=down.k,
        dtype=down.dtype,
        chosen=round(whole.m / rows),
        gated=inner_size > whole.k,
        weight_dtype=down.weight_dtype,
        weight_size=down.weight_size,
        scaling=down.scaling,
    )
    return ExpertLayer(whole.groups, whole.m / rows, whole.k, kernel, shared_weights)


def experts_reached(experts: int, chosen: float, tokens: float) -> float:
    """The share of the experts that some token chooses. Their chances of being chosen have a beta distribution."""
    total = max((experts / chosen - 1) / _POPULARITY_VARIANCE - 1, _LEAST_CONCENTRATION)
    unchosen = total * max(1 - chosen / experts, 1e-9)
    return 1 - exp(lgamma(unchosen + tokens) - lgamma(unchosen) - lgamma(total + tokens) + lgamma(total))


def routed_kernels(layer: ExpertLayer, rows: int, layout: Layout) -> Iterator[Kernel]:
    """On the device with the most work, where each replica has `rows` tokens."""
    yield _busiest_experts(layer, rows * layout.dp_attention_size, layout)
    if layout.dp_attention_size > 1:
        yield from _exchanges(layer, rows, layout)


def _busiest_experts(layer: ExpertLayer, tokens: int, layout: Layout) -> Experts:
    own_experts = ceil(layer.experts / layout.ep)  # redundant copies fill the last devices, and share the tokens
    share = experts_reached(own_experts * layout.ep, layer.chosen, tokens)
    # The largest of several normal amounts lies about this many standard deviations above their mean.
    lead = sqrt(log(layout.ep))
    reached = own_experts * share + lead * sqrt(own_experts * share * (1 - share))
    reached = min(own_experts, max(1, reached))
    assigned = tokens * layer.chosen / layout.ep
    popularity_variance = min(_POPULARITY_VARIANCE, (layer.experts / layer.chosen - 1) / (1 + _LEAST_CONCENTRATION))
    assigned = max(reached, assigned + lead * sqrt(assigned + assigned**2 * popularity_variance / own_experts))
    widening = min(layout.ep, layout.tp)  # a device has fewer experts, and more of each
    width = min(layer.width, layer.kernel.width * widening)
    shared = layer.shared_weights / (layer.kernel.hidden * width * (3 if layer.kernel.gated else 2))  # in routed ones
    rows = assigned + shared * tokens / layout.dp_attention_size
    if _dispatches(layer, layout):  # only the tokens that chose one of its experts reach it
        tokens = ceil(tokens * (1 - (1 - 1 / layout.dp_attention_size) ** layer.chosen))
    return replace(layer.kernel, tokens=tokens, rows=rows, reached=reached + shared, width=width)


def dispatches_tokens(model: ServedModel, layout: Layout) -> bool:
    """Whether tokens go straight to the devices of their experts."""
    return any(_dispatches(layer, layout) for layer in mixture_of(model).layers)


def _dispatches(layer: ExpertLayer, layout: Layout) -> bool:
    """Where a token's experts lie on most of the devices anyway, engines send every token to all of them."""
    return layout.dp_attention_size > layer.chosen


def _exchanges(layer: ExpertLayer, rows: int, layout: Layout) -> Iterator[Kernel]:
    replicas, stride, kernel = layout.dp_attention_size, layout.tp * layout.pp, layer.kernel
    if not _dispatches(layer, layout):
        values = rows * replicas * kernel.hidden  # which are narrowed before they are sent
        yield Collective("all_gather", round(values * DTYPE_BYTES[kernel.dtype]), replicas, stride=stride)
        yield Collective("reduce_scatter", round(values * DTYPE_BYTES["bf16"]), replicas, stride=stride)
        return
    dispatch = ExpertExchange(
        "dispatch",
        tokens=rows,
        chosen=round(layer.chosen),
        hidden=kernel.hidden,
        dtype=kernel.dtype,
        devices=replicas,
        stride=stride,
        low_latency=rows <= LOW_LATENCY_TOKENS,
    )
    yield dispatch
    yield replace(dispatch, direction="combine", dtype="bf16")
