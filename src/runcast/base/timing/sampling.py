"""Timing calls: warm-up, adaptive repeats, and races between alternatives."""

import gc
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from runcast.base.collector import collector_paused
from runcast.base.timing.clocks import WALL, Clock
from runcast.base.timing.samples import Samples

Name = TypeVar("Name", bound=Hashable)
TimedCall = Callable[[], object]

_MAX_CALLS_PER_SAMPLE = 10_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """What to spend on each call. The minimum counts hold whatever they cost."""

    seconds: float = 1.0
    min_samples: int = 5
    max_samples: int = 200
    # Sampling ends early once the median is known this closely. Zero spends the whole budget.
    uncertainty: float = 0.01
    warmup_calls: int = 1
    warmup_seconds: float = 0.02
    # Shorter calls are timed in groups, so that reading the clock does not count.
    min_sample_seconds: float = 2e-4


DEFAULT_BUDGET = Budget()


def time_call(
    call: TimedCall, *, budget: Budget = DEFAULT_BUDGET, clock: Clock = WALL, before: TimedCall | None = None
) -> Samples:
    return race({0: call}, budget=budget, clock=clock, before=before)[0]


def time_once(call: TimedCall, *, clock: Clock = WALL, calls: int = 1) -> float:
    """Seconds per call, with no warm-up: for what cannot be repeated, such as compiling."""
    start = clock.mark()
    for _ in range(calls):
        call()
    return clock.seconds(start, clock.mark()) / calls


def race(
    calls: Mapping[Name, TimedCall],
    *,
    budget: Budget = DEFAULT_BUDGET,
    clock: Clock = WALL,
    before: TimedCall | None = None,
) -> dict[Name, Samples]:
    """Time several calls in turns, so that a drifting machine treats them alike. Sample i of each is from round i.

    `before` runs ahead of each round, untimed.
    """
    names = list(calls)
    group = {name: _warm_up(calls[name], budget, clock) for name in names}
    taken: dict[Name, list[float]] = {name: [] for name in names}
    spent, next_check = 0.0, max(budget.min_samples, 6)
    with collector_paused():
        for rounds in range(1, max(budget.max_samples, budget.min_samples) + 1):
            if before is not None:
                before()
            # No call always follows the same rival, whose cache contents it would inherit.
            for name in names if rounds % 2 else names[:1] + names[:0:-1]:
                taken[name].append(time_once(calls[name], clock=clock, calls=group[name]))
                spent += taken[name][-1] * group[name]
                # Tensors caught in reference cycles would otherwise pile up over a long run.
                gc.collect(0)
            if rounds >= budget.min_samples and spent >= budget.seconds * len(names):
                break
            if rounds >= next_check:
                next_check = math.ceil(rounds * 1.3)
                if all(Samples(tuple(seconds)).uncertainty < budget.uncertainty for seconds in taken.values()):
                    break
    return {name: Samples(tuple(taken[name]), group[name]) for name in names}


def _warm_up(call: TimedCall, budget: Budget, clock: Clock) -> int:
    """Gives the number of calls that make one sample."""
    count, spent, fastest = 0, 0.0, math.inf
    while count < budget.warmup_calls or (spent < budget.warmup_seconds and count < _MAX_CALLS_PER_SAMPLE):
        seconds = time_once(call, clock=clock)
        count, spent, fastest = count + 1, spent + seconds, min(fastest, seconds)
    return min(max(1, math.ceil(budget.min_sample_seconds / max(fastest, 1e-9))), _MAX_CALLS_PER_SAMPLE)
