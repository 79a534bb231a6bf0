"""The largest batch and context that fit in a device's memory."""

from collections.abc import Callable

from runcast.runtimes.caching_allocator import ALLOCATOR
from runcast.runtimes.peak import Lifetimes, peak_of, total_bytes
from runcast.trace.trace import Trace

_MOST = 2**24


def largest_batch(segments: tuple[Lifetimes, ...], trace: Trace, capacity: int, limit: float | None) -> int | None:
    """At the workload's context. None if memory does not depend on the batch."""
    traced = trace.options.batch
    if traced is None or not any(segment.batch_power.any() for segment in segments):
        return None
    return _largest(lambda batch: _fits(segments, batch / traced, 0, capacity, limit))


def largest_context(segments: tuple[Lifetimes, ...], trace: Trace, capacity: int, limit: float | None) -> int | None:
    """Prompt and new tokens of a single request, up to the model's limit. None if memory does not depend on them."""
    options = trace.options
    if not options.lengths or not any(segment.token_power.any() for segment in segments):
        return None
    traced, single = max(options.lengths), 1 / len(options.lengths)
    prompt = _largest(lambda length: _fits(segments, single, length - traced, capacity, limit))
    return prompt and min(prompt + (options.new_tokens or 0), trace.max_context or _MOST)


def _fits(segments: tuple[Lifetimes, ...], batch: float, more_tokens: int, capacity: int, limit: float | None) -> bool:
    memory = peak_of(segments, batch, more_tokens)
    return ALLOCATOR.needed_bytes(memory) <= capacity and (limit is None or total_bytes(memory) <= limit)


def _largest(fits: Callable[[int], bool]) -> int:
    low, high = 0, _MOST
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low
