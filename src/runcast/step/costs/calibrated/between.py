"""What a step on a CPU spends outside its kernels: Python, dispatch, autograd, and refilling the caches for them."""

from collections import defaultdict
from functools import lru_cache

from runcast.step.costs.calibrated.features import CACHE_STEPS_BYTES, beyond
from runcast.trace.counting import work_of
from runcast.trace.trace import Call, Segment


def between_counts(segment: Segment) -> dict[str, float]:
    """Per step. The names are stored in calibrations, each with its cost in seconds."""
    counts: defaultdict[str, float] = defaultdict(float)
    training = any(op.phase == "backward" for op in segment.ops)
    moved, last_run = 0, dict[str, int]()
    total = sum(_moved_bytes(op.call) for op in segment.ops)
    for op in segment.ops:
        counts["operator"] += 1
        counts["view"] += op.views
        counts["module_call"] += op.module_calls
        counts["autograd"] += 1 + op.views if training else 0
        # The interpreter's own code and data are evicted by what has passed through since it last came this way.
        since = moved - last_run[op.call.name] if op.call.name in last_run else total
        for name, size in zip(("core_cache_refill", "shared_cache_refill"), CACHE_STEPS_BYTES, strict=True):
            counts[name] += (1 + op.views + op.module_calls) * beyond(since, size)
        last_run[op.call.name] = moved
        moved += _moved_bytes(op.call)
    counts["generate_step"] = any(op.phase in ("prefill", "decode") for op in segment.ops)
    return {name: float(count) for name, count in counts.items()}


@lru_cache(maxsize=4096)
def _moved_bytes(call: Call) -> int:
    work = work_of(call)
    return work.read_bytes + work.written_bytes
