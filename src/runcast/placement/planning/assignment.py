"""The cheapest backend for each segment of a chain, once transfers are paid for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runcast.placement.backends.protocol import EAGER


@dataclass(frozen=True, slots=True)
class Cost:
    compute_seconds: float
    upload_seconds: float = 0.0
    download_seconds: float = 0.0


def transfer_seconds(cost: Cost, backends: Sequence[str], index: int) -> float:
    """What the segment at `index` pays, given each segment's backend."""
    before, own, after = [EAGER, *backends, EAGER][index : index + 3]
    upload_seconds = cost.upload_seconds if before != own else 0.0
    download_seconds = cost.download_seconds if after != own else 0.0
    return upload_seconds + download_seconds


class _Path(NamedTuple):
    """A choice of backends for the segments so far."""

    seconds: float
    backends: list[str]
    leaving_seconds: float  # what it will cost to take the data off the last backend


def cheapest(options: Sequence[Mapping[str, Cost]], switch_seconds: float) -> list[str]:
    """Chooses a backend for each segment, by dynamic programming.

    Data starts and ends in torch. Neighbours on one backend merge, so only a change of backend pays transfers.
    """
    best_ending_on = {EAGER: _Path(0.0, [], 0.0)}
    for costs in [*options, {EAGER: Cost(0.0)}]:
        reached = {}
        for name, cost in costs.items():
            arrivals = []
            for last, path in best_ending_on.items():
                transfer = 0.0 if last == name else path.leaving_seconds + cost.upload_seconds + switch_seconds
                arrivals.append((path.seconds + transfer, path.backends))
            seconds, backends = min(arrivals)
            reached[name] = _Path(seconds + cost.compute_seconds, [*backends, name], cost.download_seconds)
        best_ending_on = reached
    return best_ending_on[EAGER].backends[:-1]
