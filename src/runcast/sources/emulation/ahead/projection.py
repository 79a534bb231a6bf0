"""How many steps the loops that are running will have taken when they end."""

from collections.abc import Mapping, Sequence

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.ahead.conditions import periods_until_change
from runcast.sources.emulation.ahead.followed_loop import Drift, FollowedLoop
from runcast.sources.emulation.ahead.probes import LoopSite
from runcast.sources.emulation.ahead.step_log import StepLog


def projected_steps(loops: Sequence[FollowedLoop], drifts: Mapping[LoopSite, Drift], log: StepLog) -> int | None:
    """The innermost loop is the last, and has just taken a snapshot. The others are in the middle of an iteration."""
    now = log.taken_by(loops[-1].snapshots[-1].position)
    limits: list[float] = []  # from a counter that ends the whole job
    to_come: float | None = 0
    for loop in reversed(loops):
        drift, iterations = drifts.get(loop.site), None if loop.length is None else loop.length - loop.iterations
        for periods, ends_the_job in _exits(loop, drift):
            assert drift is not None
            if ends_the_job:
                limits.append(now + (to_come or 0) + periods * drift.steps)
            elif iterations is None or periods * drift.iterations < iterations:
                iterations = periods * drift.iterations
        if to_come is None or iterations is None:
            to_come = None
        elif drift is not None:
            to_come += iterations // drift.iterations * drift.steps
        elif loop is loops[-1]:
            to_come += iterations // loop.iterations * (now - log.taken_by(loop.snapshots[0].position))
        else:
            to_come += iterations * (now - log.taken_by(loop.iteration_start) + to_come)
    if to_come is not None:
        limits.append(now + to_come)
    return round(min(limits)) if limits else None


def _exits(loop: FollowedLoop, drift: Drift | None) -> list[tuple[int, bool]]:
    """For each test that will end the loop, in how many periods it does, and whether it ends the whole job."""
    if drift is None:
        return []
    exits, conditions = [], loop.snapshots[-1].conditions
    for number, slope in drift.slopes.items():
        condition = probes.CONDITIONS[number]
        periods = periods_until_change(number, conditions[number], slope) if number in conditions else None
        if periods and condition.leaves and (condition.reads_a_counter or condition.leaves is loop.site):
            whole_periods = periods - 1 if condition.comes_first else periods
            exits.append((whole_periods, condition.reads_a_counter and not condition.comes_first))
    return exits
