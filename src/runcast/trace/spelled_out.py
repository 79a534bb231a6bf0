"""Recurrent layers that a trace has as the model's own plain torch code, since no logical operator stands for them."""

from collections import Counter, defaultdict
from functools import lru_cache

from runcast.trace.trace import Call, Trace

_MIXING = {"bmm", "baddbmm", "cumsum"}
_KNOWN = {"scan", "attention", "_softmax", "_safe_softmax"}
_LEAST_LOOP = 8  # runs of one call, that show a loop over tokens or chunks


@lru_cache(maxsize=8)
def spelled_out_layers(trace: Trace) -> tuple[str, ...]:
    """The classes of a language model's modules that work out a decay, and mix tokens with no softmax."""
    if "transformers" not in trace.versions or not trace.options.lengths:
        return ()
    calls: dict[str, Counter[Call]] = defaultdict(Counter)
    for op in trace.segments[0].ops:
        if op.module and op.phase in ("forward", "prefill"):
            calls[op.module][op.call] += 1
    return tuple(sorted({trace.modules[path] for path, runs in calls.items() if _is_recurrence(runs)}))


def _is_recurrence(runs: Counter[Call]) -> bool:
    names = {call.name for call in runs}
    decays = max((count for call, count in runs.items() if call.name == "exp"), default=0)
    if not decays or not names.isdisjoint(_KNOWN):
        return False
    return decays >= _LEAST_LOOP or not names.isdisjoint(_MIXING)
