"""How much memory a step on a CPU takes fresh from the system, each page of which costs a fault.

This follows the rules of glibc's allocator (see mallopt(3)): a block of 32 MiB or more is mapped anew each time, and
the heap is given back whenever twice the largest smaller block lies free at its top.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from runcast.trace.counting import work_of
from runcast.trace.trace import Call, Segment, tensors_in

MAPPED_BYTES = 32 * 2**20
_LEAST_THRESHOLD_BYTES = 128 * 2**10
# A small block that is still alive near the top keeps the heap from shrinking, by chance. In counted page faults,
# from none to all of the heap's turnover was really given back.
_GIVEN_BACK_SHARE = 0.6


def fresh_bytes(segment: Segment) -> int:
    """Per step, once steps repeat."""
    changes = list(_changes(segment))
    mapped = sum(change for change in changes if change >= MAPPED_BYTES)
    changes = [change for change in changes if abs(change) < MAPPED_BYTES]
    slack = 2 * max(_LEAST_THRESHOLD_BYTES, max(changes, default=0))
    live = heap = grown = 0
    for _ in range(2):  # the first round finds the heap that a step leaves to the next
        grown = 0
        for change in changes:
            live += change
            grown += max(0, live - heap)
            heap = live if heap - live > slack else max(heap, live)
    return mapped + round(_GIVEN_BACK_SHARE * grown)


def _changes(segment: Segment) -> Iterator[int]:
    """Each allocation, and each release as a negative size."""
    born, freed = defaultdict(list), defaultdict(list)
    for storage in segment.storages:
        if storage.born >= 0:
            born[storage.born].append(storage.size_bytes)
            freed[min(storage.freed, len(segment.ops) - 1)].append(-storage.size_bytes)
        elif storage.freed < len(segment.ops):  # such as the cache that a decode step replaces
            freed[storage.freed].append(-storage.size_bytes)
    for index, op in enumerate(segment.ops):
        yield from born[index]
        for scratch in _scratch(op.call):
            yield from scratch
            yield from (-size for size in scratch)
        yield from freed[index]


@lru_cache(maxsize=4096)
def _scratch(call: Call) -> tuple[tuple[int, ...], ...]:
    """The sets of temporaries that the CPU's libraries make inside a call, which a trace does not show."""
    if call.name == "optimizer_step":
        squares = call.args["kind"] != "sgd"
        return tuple((tensor.stored_bytes,) * 2 for tensor in tensors_in(call.args["params"]) if squares)
    if work_of(call).family == "convolution":
        # oneDNN works on copies in a layout of its own, unless the tensors are channels-last.
        operands = (*call.inputs, *call.outputs)
        return (tuple(tensor.stored_bytes for tensor in operands if tensor.layout != "channels_last"),)
    return ()
