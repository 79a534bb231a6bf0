"""The largest batch and context that fit in a device's memory."""

from collections.abc import Callable

from runcast.runtimes.caching_allocator import ALLOCATOR
from runcast.runtimes.peak import Lifetimes, peak_of, total_bytes
from runcast.trace.trace import Trace

_LARGEST_TRIED = 2**24


def largest_batch(segments: tuple[Lifetimes, ...], trace: Trace, capacity: int, limit: float | None) -> int | None:
    """The largest batch that fits at the workload's context, or None if memory does not depend on the batch."""
    traced = trace.options.batch
    if traced is None or not any(segment.batch_power.any() for segment in segments):
        return None
    return _largest(lambda batch: _fits(segments, batch / traced, 0, capacity, limit))


def largest_context(segments: tuple[Lifetimes, ...], trace: Trace, capacity: int, limit: float | None) -> int | None:
    """The most tokens of one request that fit, up to the model's limit, or None if memory does not depend on them."""
    options = trace.options
    if not options.lengths or not any(segment.token_power.any() for segment in segments):
        return None
    traced, single = max(options.lengths), 1 / len(options.lengths)
    prompt = _largest(lambda length: _fits(segments, single, length - traced, capacity, limit))
    return prompt and min(prompt + (options.new_tokens or 0), trace.max_context or _LARGEST_TRIED)


def _fits(segments: tuple[Lifetimes, ...], batch: float, more_tokens: int, capacity: int, limit: float | None) -> bool:
    memory = peak_of(segments, batch, more_tokens)
    return ALLOCATOR.needed_bytes(memory) <= capacity and (limit is None or total_bytes(memory) <= limit)


def _largest(fits: Callable[[int], bool]) -> int:
    low, high = 0, _LARGEST_TRIED
    while low < high:
        middle = (low + high + 1) // 2
        if fits(middle):
            low = middle
        else:
            high = middle - 1
    return low
