"""Memory as traced, from the lifetimes of storages. A prediction works it out again for its target, after lowering."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from runcast.trace.trace import ROLES, Segment, Trace


@dataclass(frozen=True, slots=True)
class TracedMemory:
    """`roles`, `modules` and `operators` say who holds the memory at the peak. `phases` has each phase's own peak.

    A module, without its children, holds its weights with their gradients and optimizer state, and whatever its
    operators allocated. An operator holds only the latter.
    """

    peak_bytes: int
    roles: Mapping[str, int]
    modules: Mapping[str, int]
    operators: Mapping[str, int]
    phases: Mapping[str, int]


def live_bytes(segment: Segment) -> dict[str, list[int]]:
    """The bytes of each role that are alive while each op runs. A segment without ops gets one entry."""
    length = max(len(segment.ops), 1)
    changes = {role: [0] * (length + 1) for role in ROLES}
    for storage in segment.storages:
        changes[storage.role][max(storage.born, 0)] += storage.size_bytes
        changes[storage.role][min(storage.freed + 1, length)] -= storage.size_bytes
    return {role: list(accumulate(change[:length])) for role, change in changes.items()}


def memory_of(trace: Trace) -> TracedMemory:
    phases: dict[str, int] = {}
    peak_bytes, peak_segment, peak_index = -1, trace.segments[0], 0
    for segment in trace.segments:
        totals = [sum(live) for live in zip(*live_bytes(segment).values(), strict=True)]
        for op, size in zip(segment.ops, totals, strict=False):
            phases[op.phase] = max(phases.get(op.phase, 0), size)
        if max(totals) > peak_bytes:
            peak_bytes, peak_segment, peak_index = max(totals), segment, totals.index(max(totals))

    roles: Counter[str] = Counter()
    modules: Counter[str] = Counter()
    operators: Counter[str] = Counter()
    for storage in peak_segment.storages:
        if not storage.born <= peak_index <= max(storage.freed, 0):
            continue
        maker = peak_segment.ops[storage.born] if 0 <= storage.born < len(peak_segment.ops) else None
        owner = storage.name.rpartition(".")[0] if storage.name or maker is None else maker.module
        roles[storage.role] += storage.size_bytes
        modules[owner if owner in trace.modules else ""] += storage.size_bytes
        if maker is not None:
            operators[maker.call.name] += storage.size_bytes
    return TracedMemory(peak_bytes, {role: roles[role] for role in ROLES if roles[role]}, modules, operators, phases)
