"""The cheapest backend for each segment of a chain, once transfers are paid for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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


def cheapest(options: Sequence[Mapping[str, Cost]], switch_seconds: float) -> list[str]:
    """Data starts and ends in torch. Neighbours on one backend merge, so only a change of backend pays transfers."""
    # By the backend of the last segment: the time so far, what leaving that backend will cost, and the choices made.
    best: dict[str, tuple[float, float, list[str]]] = {EAGER: (0.0, 0.0, [])}
    for costs in [*options, {EAGER: Cost(0.0)}]:
        reached = {}
        for name, cost in costs.items():
            seconds, path = min(
                (spent + (0.0 if last == name else leaving + cost.upload_seconds + switch_seconds), path)
                for last, (spent, leaving, path) in best.items()
            )
            reached[name] = (seconds + cost.compute_seconds, cost.download_seconds, [*path, name])
        best = reached
    return best[EAGER][2][:-1]
