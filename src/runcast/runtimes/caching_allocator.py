"""What PyTorch's caching allocator takes from a GPU beyond the tensors that are alive.

It keeps freed blocks for later. When the device is full it gives back all that it can, but the free gaps between live
activations stay stranded. `allocator.json` has both amounts, as `runcast.fit.allocator` fits them.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.runtimes.peak import Lifetimes, Memory, total_bytes

RUNTIME_BYTES = 2**30  # the CUDA context, and the libraries' workspaces
FITTED = Path(__file__).with_name("allocator.json")


class Allocator(NamedTuple):
    stranded_share: float  # of the activations at the peak
    cached: list[float]  # a factor on each of `cache_causes`

    def headroom_bytes(self, memory: Memory) -> int:
        """What a device must have free at the peak."""
        return RUNTIME_BYTES + round(self.stranded_share * memory.activations_bytes)

    def needed_bytes(self, memory: Memory) -> int:
        return total_bytes(memory) + self.headroom_bytes(memory)

    def reserved_bytes(self, memory: Memory, causes: NDArray[np.float64], capacity: int) -> int:
        wanted = total_bytes(memory) + float(causes @ self.cached)
        return round(min(wanted, max(capacity, self.needed_bytes(memory)) - RUNTIME_BYTES))


def cache_causes(segments: Iterable[Lifetimes]) -> NDArray[np.float64]:
    """Of the fullest segment: the part of its peak that comes and goes, the largest such tensor, and a constant."""
    peak, segment = max(((each.live_bytes().sum(axis=0).max(), each) for each in segments), key=lambda pair: pair[0])
    alive_at_start, alive_at_end = segment.born == 0, segment.freed == segment.positions - 1
    transient_bytes = peak - segment.size_bytes[alive_at_start & alive_at_end].sum()
    largest_transient_bytes = segment.size_bytes[~alive_at_start & ~alive_at_end].max(initial=0)
    fixed_bytes = min(peak, 2**30)
    return np.array([transient_bytes, largest_transient_bytes, fixed_bytes])


ALLOCATOR = Allocator(**json.loads(FITTED.read_text(encoding="utf-8")))
HEADROOM = f"1 GiB for the runtime and {ALLOCATOR.stranded_share:.0%} of the activations for fragmentation"
