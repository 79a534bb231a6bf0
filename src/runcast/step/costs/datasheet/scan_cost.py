"""Linear attention and state-space layers: an update of the state in place, or a scan over chunks of tokens."""

from runcast.runtimes.kernels import DTYPE_BYTES, Scan
from runcast.step.costs.datasheet.gpu import MICRO, Array, Gpu, GroupCost, round_up, soft_max

_CHUNK_TOKENS = 64
_MOST_UPDATES = 8  # so few tokens, as drafts are, go through the state one by one
# The backward kernels make the chunks' states again, and then have two products for each of the forward pass.
_BACKWARD_COST = 3
_CHUNKED_LAUNCHES = 5  # a scan is several kernels, each called from Python


def updates_in_place(kernel: Scan) -> bool:
    return kernel.tokens <= _MOST_UPDATES and not kernel.backward


def describe_scan(kernel: Scan) -> tuple[tuple[object, ...], tuple[float, ...]]:
    state_bytes = kernel.state_elements * DTYPE_BYTES[kernel.state_dtype]
    token_bytes = kernel.token_elements * DTYPE_BYTES[kernel.dtype]
    numbers = (max(kernel.tokens, 1), max(kernel.state_elements, 1), max(state_bytes, 1), token_bytes)
    return (kernel.rule, updates_in_place(kernel), kernel.backward), numbers


def price_scan(gpu: Gpu, columns: Array, rule: str, in_place: bool, backward: bool) -> GroupCost:
    tokens, state_elements, state_bytes, token_bytes = columns
    fitted = gpu.fitted
    if in_place:  # the state after each draft is kept, since any of them may be the last one accepted
        memory = gpu.resident_seconds((1 + tokens) * state_bytes + token_bytes) * fitted["state_update.traffic"]
        compute = gpu.busy_seconds(tokens * state_elements * fitted["state_update.cycles"])
        start = (fitted["state_update.start_us"] + tokens * fitted["state_update.token_us"]) * MICRO
        return GroupCost(soft_max(compute, memory, 4) + start, False, gpu.host_seconds("attention"))

    padded = round_up(tokens, _CHUNK_TOKENS)
    spread = gpu.busy_seconds(padded * state_elements * fitted[f"{rule}_scan.cycles"] * fitted["scan.cost"])
    # Each chunk starts from the state that the one before it left, however many multiprocessors are idle.
    in_turn = padded * fitted["scan.turn_cycles"] * fitted[f"{rule}_scan.turn_cost"] / gpu.cycles_per_second
    compute = soft_max(spread, in_turn, fitted["scan.overlap"])
    memory = gpu.traffic_seconds(token_bytes + 2 * state_bytes) * fitted["scan.traffic"]
    seconds = soft_max(compute, memory, 2) + fitted["scan.start_us"] * fitted[f"{rule}_scan.start_cost"] * MICRO
    passes = _BACKWARD_COST if backward else 1
    return GroupCost(seconds * passes, compute > memory, passes * _CHUNKED_LAUNCHES * gpu.host_seconds("attention"))
