"""Linear attention and state-space layers: an update of the state in place, or a scan over chunks of tokens."""

from runcast.runtimes.kernels import DTYPE_BYTES, Scan
from runcast.step.costs.datasheet.gpu import MICRO, Array, Gpu, GroupCost, round_up, soft_max

_CHUNK_TOKENS = 64
# The backward kernels make the chunks' states again, and then have two products for each of the forward pass.
_BACKWARD_COST = 3


def describe_scan(kernel: Scan) -> tuple[tuple[object, ...], tuple[float, ...]]:
    group = (kernel.rule, kernel.tokens <= 1 and not kernel.backward, kernel.backward)
    state_bytes = kernel.state_elements * DTYPE_BYTES[kernel.state_dtype]
    token_bytes = kernel.token_elements * DTYPE_BYTES[kernel.dtype]
    return group, (max(kernel.tokens, 1), max(kernel.state_elements, 1), max(state_bytes, 1), token_bytes)


def price_scan(gpu: Gpu, columns: Array, rule: str, decoding: bool, backward: bool) -> GroupCost:
    tokens, state_elements, state_bytes, token_bytes = columns
    fitted = gpu.fitted
    if decoding:
        seconds = gpu.dram_seconds(2 * state_bytes + token_bytes) * fitted["scan.update_traffic"]
        return GroupCost(seconds + fitted["scan.update_start_us"] * MICRO, False, gpu.host_seconds("attention"))
    chunks = round_up(tokens, _CHUNK_TOKENS) / _CHUNK_TOKENS
    compute = gpu.busy_seconds(chunks * state_elements * fitted[f"scan.{rule}_cycles"])
    memory = gpu.traffic_seconds(token_bytes * fitted["scan.traffic"] + 2 * state_bytes)
    seconds = soft_max(compute, memory, 2) + fitted["scan.start_us"] * MICRO
    passes = _BACKWARD_COST if backward else 1
    return GroupCost(seconds * passes, compute > memory, 4 * passes * gpu.host_seconds("attention"))
