"""How many steps the loops that are running will have taken when they end."""

from collections.abc import Mapping, Sequence

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.ahead.conditions import periods_until_change
from runcast.sources.emulation.ahead.followed_loop import FollowedLoop, Pace
from runcast.sources.emulation.ahead.probes import LoopSite
from runcast.sources.emulation.ahead.step_log import StepLog


def projected_steps(loops: Sequence[FollowedLoop], paces: Mapping[LoopSite, Pace], log: StepLog) -> int | None:
    """The innermost loop is the last, and has just made a mark. The others are in the middle of a turn."""
    now = log.taken_by(loops[-1].marks[-1].position)
    limits: list[float] = []  # from a counter that ends the whole job
    to_come: float | None = 0
    for loop in reversed(loops):
        pace, turns = paces.get(loop.site), None if loop.length is None else loop.length - loop.turns
        for periods, ends_the_job in _exits(loop, pace):
            assert pace is not None
            if ends_the_job:
                limits.append(now + (to_come or 0) + periods * pace.steps)
            elif turns is None or periods * pace.turns < turns:
                turns = periods * pace.turns
        if to_come is None or turns is None:
            to_come = None
        elif pace is not None:
            to_come += turns // pace.turns * pace.steps
        elif loop is loops[-1]:
            to_come += turns // loop.turns * (now - log.taken_by(loop.marks[0].position))
        else:
            to_come += turns * (now - log.taken_by(loop.turn_start) + to_come)
    if to_come is not None:
        limits.append(now + to_come)
    return round(min(limits)) if limits else None


def _exits(loop: FollowedLoop, pace: Pace | None) -> list[tuple[int, bool]]:
    """In how many periods each test will end it. One of a counter ends the loops round it too."""
    exits, conditions = [], loop.marks[-1].conditions
    for number, slope in pace.slopes.items() if pace else ():
        condition = probes.CONDITIONS[number]
        periods = periods_until_change(number, conditions[number], slope) if number in conditions else None
        if periods and condition.leaves and (condition.reads_a_counter or condition.leaves is loop.site):
            whole_periods = periods - 1 if condition.comes_first else periods
            exits.append((whole_periods, condition.reads_a_counter and not condition.comes_first))
    return exits
