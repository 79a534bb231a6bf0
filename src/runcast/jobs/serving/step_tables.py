"""A served model's kernels priced on one device, over a grid of step sizes.

The time is kept in parts, because an engine's own kernels differ from PyTorch's by a different factor in each.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, exp, lgamma, log, sqrt
from typing import NamedTuple

import numpy as np

from runcast.hardware.device import Device
from runcast.jobs.serving.served_model import ServedKernel, ServedModel
from runcast.runtimes.graph import scaled_traffic
from runcast.runtimes.kernels import Attention, Collective, Convolution, Kernel, Matmul, MemoryBoundKernel, Recurrent
from runcast.runtimes.passes.engine_attention import attending
from runcast.step.costs.cost_model import Array, CostModel
from runcast.trace.trace import Window
from runcast.trace.work import GroupedProduct

# Each kind of kernel has the time that it takes on a single row, and what further rows add.
KINDS = (
    *("linear", "fp8_linear", "fp4_linear", "experts", "fp8_experts", "fp4_experts"),
    *("unpacking", "hopper_unpacking", "stream", "link"),
)
STEP_PARTS = tuple(f"{kind}.{part}" for kind in KINDS for part in ("start", "rows"))
ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, *(2**n for n in range(10, 18)))
REQUESTS = tuple(2**n for n in range(0, 13, 2))
CONTEXTS = (1, *(4**n for n in range(3, 11)))
QUERIES = (1, 16, 64, *(round(2 ** (n / 2)) for n in range(14, 37)))
_FULL_STEP_TOKENS = 8192
# The GPUs on which engines attend with FlashAttention 2. It takes no sinks, which leaves those to a Triton kernel.
_FLASH_2 = ("ampere", "ampere-rtx", "ada", "blackwell-rtx")
_QUERY_BLOCK = 64
# Between two tokens' choices of an expert. At zero, all experts would be equally popular.
_ROUTING_CORRELATION = 0.05


class Spread(NamedTuple):
    """How one replica lies on its devices, beyond the split of each layer."""

    tp: int = 1
    pp: int = 1
    ep: int = 1

    @property
    def dp_attention_size(self) -> int:
        """How many replicas share their experts, and so step together."""
        return max(1, self.ep // self.tp)


@dataclass(frozen=True, eq=False)
class StepTables:
    """Seconds, of all layers together."""

    by_rows: dict[str, Array]  # [part, ROWS], for each of what rows can be
    decode: Array  # attention: [REQUESTS, CONTEXTS]
    padded_decode: Array | None  # the same where each head of each request takes a whole block of queries
    prefill: Array  # attention of one chunk among many: [QUERIES, CONTEXTS that come before it]
    prefill_alone: Array  # the same for a step's only chunk
    prefill_part: str  # the name of its factor
    handover: Array  # [ROWS]: sending that many tokens' cache to another replica
    launching: float  # what the host would take to launch a step's kernels one by one, from PyTorch
    layers: int
    notes: tuple[str, ...]


def step_tables(model: ServedModel, costs: CostModel, spread: Spread, cache_share: float) -> StepTables:
    """`cache_share` is the size of the cache's type against the model's."""
    kernels: dict[Kernel, int] = {}
    entries: list[tuple[Array, tuple[int, ...], int, float]] = []

    def add(table: Array, place: tuple[int, ...], kernel: Kernel, times: float) -> None:
        entries.append((table, place, kernels.setdefault(kernel, len(kernels)), times))

    by_rows = {per: np.zeros((len(STEP_PARTS), len(ROWS))) for per in ("token", "logits", "state")}
    launches = [*model.launches.items(), *_exchanges(model, spread)]
    for launch, count in launches:
        table, start = by_rows[launch.per], 2 * KINDS.index(_kind(launch, costs.device))
        for column, rows in enumerate(ROWS):
            whole: Kernel
            least: Kernel
            if launch.routed:
                whole, least, times = _routed(launch, rows / model.rows, spread, model.rows)
            else:
                whole, least, times = (
                    _scaled(launch.kernel, rows / model.rows),
                    _scaled(launch.kernel, 1 / model.rows),
                    1,
                )
            add(table, (start, column), least, count * times)
            add(table, (start + 1, column), whole, count * times)
            add(table, (start + 1, column), least, -count * times)

    decode, prefill, alone = (np.zeros((len(rows), len(CONTEXTS))) for rows in (REQUESTS, QUERIES, QUERIES))
    older = costs.device.architecture in _FLASH_2
    padded = np.zeros_like(decode) if older and not model.sinks else None
    for layer, count in model.attention.items():
        for column, context in enumerate(CONTEXTS):
            # Decoding, a chunked layer sees half a chunk on average.
            window = (
                Window(layer.window.tokens // 2)
                if context > layer.window.tokens and layer.window.chunked
                else layer.window
            )
            for row, requests in enumerate(REQUESTS):
                add(decode, (row, column), _stored(layer.decode, ((requests, 1, context),), window, cache_share), count)
                if padded is not None:
                    blocks = (
                        (requests, _QUERY_BLOCK if layer.decode.kv_heads == layer.prefill.kv_heads else 1, context),
                    )
                    add(padded, (row, column), _stored(layer.decode, blocks, window, cache_share), count)
            for row, queries in enumerate(QUERIES):
                for table, many in ((prefill, ceil(_FULL_STEP_TOKENS / queries)), (alone, 1)):
                    chunks = ((many, queries, queries + context - 1),)
                    add(table, (row, column), _stored(layer.prefill, chunks, layer.window, cache_share), count / many)

    token_bytes = sum(block.token_bytes for block in model.blocks) * cache_share
    sizes = (round((rows * token_bytes + model.state_bytes) / spread.pp) for rows in ROWS)
    handover = costs.price([Collective("send", size, 2, stride=spread.tp * spread.pp) for size in sizes]).seconds

    priced = costs.price(tuple(kernels))
    seconds = priced.seconds.tolist()
    for table, place, number, times in entries:
        table[place] += seconds[number] * times
    launched = [*((each.kernel, n) for each, n in launches), *((each.decode, n) for each, n in model.attention.items())]
    launching = float(costs.price([kernel for kernel, _ in launched]).host_seconds @ [n for _, n in launched])
    part = "attention.triton" if older and model.sinks else "attention.prefill"
    return StepTables(
        by_rows, decode, padded, prefill, alone, part, handover, launching, len(model.blocks), priced.notes
    )


def experts_reached(experts: int, chosen: float, tokens: float) -> float:
    """The share of the experts that some token chooses. Their chances of being chosen have a beta distribution."""
    total = 1 / _ROUTING_CORRELATION - 1
    unchosen = total * max(1 - chosen / experts, 1e-9)
    return 1 - exp(lgamma(unchosen + tokens) - lgamma(unchosen) - lgamma(total + tokens) + lgamma(total))


def _routed(launch: ServedKernel, scale: float, spread: Spread, rows: int) -> tuple[Matmul, Matmul, float]:
    """On the device with the most work: the product, the same with a row for each expert, and how often they count."""
    kernel, part = launch.kernel, launch.routed
    assert isinstance(kernel, Matmul)
    assert isinstance(part, GroupedProduct)
    tokens, own = scale * rows * spread.dp_attention_size, part.groups / spread.ep
    share = experts_reached(part.groups, part.m / rows, tokens)
    # The largest of several normal amounts lies about this many standard deviations above their mean.
    lead = sqrt(log(spread.ep))
    reached = min(own, max(1, own * share + lead * sqrt(own * share * (1 - share))))
    assigned = tokens * part.m / rows / spread.ep
    skew = _ROUTING_CORRELATION * (part.groups * rows / part.m - 1)  # the variance of popularity, whose mean is 1
    assigned = max(reached, assigned + lead * sqrt(assigned + assigned**2 * skew / own))
    wider = min(spread.ep, spread.tp)  # a device has fewer experts, and more of each
    n, k = min(part.n, kernel.n * wider), min(part.k, kernel.k * wider)
    whole = replace(kernel, batch=ceil(reached), m=ceil(assigned / reached - 1e-9), n=n, k=k)
    return whole, replace(whole, m=1), reached / ceil(reached)


def _exchanges(model: ServedModel, spread: Spread) -> Iterator[tuple[ServedKernel, int]]:
    """Between the stages of a pipeline, and round the experts that replicas share."""
    size = round(model.hidden_bytes * model.rows)
    if spread.pp > 1:
        yield ServedKernel(Collective("send", size, 2, stride=spread.tp), "token"), spread.pp - 1
    if spread.dp_attention_size > 1:
        exchange = Collective(
            "all_gather", size * spread.dp_attention_size, spread.dp_attention_size, stride=spread.tp * spread.pp
        )
        yield ServedKernel(exchange, "token"), 2 * sum(block.experts_bytes > 0 for block in model.blocks)


def _kind(launch: ServedKernel, device: Device) -> str:
    kernel = launch.kernel
    if not isinstance(kernel, Matmul):
        return "link" if isinstance(kernel, Collective) else "stream"
    narrow = kernel.dtype in ("fp8", "fp4")
    if kernel.weight_dtype and not narrow:
        # Kernels that widen weights as they go use Ampere's instructions, which reach less of Hopper's peak.
        return "hopper_unpacking" if device.architecture == "hopper" else "unpacking"
    if launch.routed and kernel.weight_dtype == "mxfp4":
        return "fp4_experts"
    return f"{kernel.dtype}_" * narrow + ("experts" if launch.routed else "linear")


def _scaled(kernel: Kernel, scale: float) -> Kernel:
    if isinstance(kernel, MemoryBoundKernel):
        return scaled_traffic((kernel,), scale)[0]
    if isinstance(kernel, Collective):
        return replace(kernel, size_bytes=ceil(kernel.size_bytes * scale))
    # A product of two activations has a batch entry for each request, where a linear layer has a row.
    if (
        isinstance(kernel, Matmul)
        and kernel.m * scale >= 1 - 1e-9
        and (kernel.batch == 1 or kernel.m > 1 or scale >= 1)
    ):
        return replace(kernel, m=round(kernel.m * scale))
    assert isinstance(kernel, Matmul | Convolution | Recurrent)
    return replace(kernel, batch=ceil(kernel.batch * scale))


def _stored(kernel: Attention, requests: tuple[tuple[int, int, int], ...], window: Window, share: float) -> Attention:
    return attending(replace(kernel, key_bytes=kernel.key_bytes * share), requests, window)
