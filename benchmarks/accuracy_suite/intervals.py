"""The intervals that the left-out rows give, and how many rows they hold."""

from collections.abc import Sequence

from runcast.fit.intervals import Interval, LeftOutError
from runcast.fit.situations import model_intervals

from .cases import REPEATED
from .outcomes import OPERATORS_ONLY, Outcome


def intervals_from(outcomes: Sequence[Outcome]) -> dict[str, Interval]:
    return model_intervals(
        [
            LeftOutError(each.ratio, (each.case.table, each.case.device), each.left_out, each.situation)
            for each in outcomes
            if each.method != OPERATORS_ONLY and not each.case.anomalous and each.case.table not in REPEATED
        ]
    )


def inside_interval(outcomes: Sequence[Outcome]) -> dict[Outcome, bool]:
    """Each row is judged by an interval set without its own fold or architecture."""
    inside = {}
    for left_out in {each.left_out for each in outcomes}:
        intervals = intervals_from([each for each in outcomes if each.left_out != left_out])
        for each in outcomes:
            if each.left_out == left_out and each.situation in intervals:
                inside[each] = intervals[each.situation].holds(each.ratio) or each.engine_interval.holds(each.ratio)
    return inside
