"""The steps that ran while looking ahead: how many of the job's steps each stands for, and where memory peaks."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from runcast.sources.emulation.ahead.step_log import USUAL_SPREAD, Skip, shapes_of, varies_by_chance
from runcast.sources.tracing.step_finding import FoundStep
from runcast.trace.trace import Segment

_SHARES = 60  # into which a job is divided, so that a kind of step under 1% of it is not timed


class _Seen(NamedTuple):
    step: FoundStep
    kind: Hashable
    size: int


def kind_of_step(segment: Segment, step: FoundStep) -> tuple[frozenset[Hashable], int]:
    ops = segment.ops
    telling = [at for at in step.positions if ops[at].phase == "backward"]
    telling = telling or [at for at in step.positions if ops[at].module]
    return shapes_of(ops[at].call for at in telling), sum(map(step.times, telling))


def _seen(segment: Segment, step: FoundStep) -> _Seen:
    backward = (at for at in step.positions if segment.ops[at].phase == "backward")
    size = sum(step.times(at) * each.elements for at in backward for each in segment.ops[at].call.outputs)
    return _Seen(step, kind_of_step(segment, step), size)


def shares_of_job(
    segment: Segment,
    first: Sequence[FoundStep],
    later: Sequence[FoundStep],
    skips: Sequence[Skip],
    logged_per_step: float,
) -> list[tuple[FoundStep, int]]:
    """A step of each kind with its share of the job, the commonest last. Empty if the first steps stand for all."""
    steps = [_seen(segment, step) for step in (*first, *later)]
    ends = [each.step.positions[-1] for each in steps]
    gaps = [(bisect_right(ends, skip.position - 1), skip) for skip in skips]  # each with the step that follows it
    landings = {at for at, _ in gaps}
    typical = [at for at in range(len(steps)) if not _is_exception(steps, at, landings)]
    sizes = [each.size for each in steps[: len(first)]]
    if varies_by_chance(sizes):
        low, high = min(sizes) / USUAL_SPREAD, max(sizes) * USUAL_SPREAD
        if all(low <= steps[at].size <= high for at in typical):
            return []
    counts: dict[Hashable, float] = defaultdict(float)
    for each in steps:
        counts[each.kind] += 1
    for at, skip in gaps:
        before = max((each for each in typical if each < at), default=typical[0])
        after = before if skip.ends_at_a_change else min((each for each in typical if each >= at), default=before)
        for neighbour in (before, after):
            counts[steps[neighbour].kind] += skip.steps / logged_per_step / 2
    latest = {each.kind: each.step for each in steps}
    shares = _apportioned(counts)
    if len(counts) == 1 or (set(shares) == {each.kind for each in steps[: len(first)]} and len(shares) == 1):
        return []
    return [(latest[kind], share) for kind, share in sorted(shares.items(), key=lambda pair: pair[1])]


def _is_exception(steps: Sequence[_Seen], at: int, landings: set[int]) -> bool:
    """The iterations that are skipped to are often special: an epoch's short last batch, or a periodic extra pass."""
    if at == 0 or steps[at].kind == steps[at - 1].kind:
        return False
    is_last = at + 1 == len(steps)
    if not is_last and steps[at].kind == steps[at + 1].kind:
        return False
    has_successor = not is_last and at + 1 not in landings
    return at in landings and (has_successor or steps[at].size < steps[at - 1].size)


def _apportioned(counts: dict[Hashable, float]) -> dict[Hashable, int]:
    """Rounding carries over from each kind to the next, so a ramp of rare kinds keeps its share."""
    scale = min(1.0, _SHARES / sum(counts.values()))
    shares, exact, given = {}, 0.0, 0
    for kind, count in counts.items():
        exact += count * scale
        if share := round(exact) - given:
            shares[kind], given = share, given + share
    return shares if len(shares) > 1 else dict.fromkeys(shares, 1)
