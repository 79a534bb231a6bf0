"""The numbers of serving engines that were fitted on whole runs. `runcast.fit.serving` makes them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SHIPPED = Path(__file__).with_name("serving_fit.json")
SHARED = ""  # the label of what all engines have in common

Intervals = Mapping[str, list[float]]  # the two factors on each of ttft, tpot and throughput


@dataclass(frozen=True, eq=False)
class ServingFit:
    """Both tables go by an engine's label."""

    values: Mapping[str, Mapping[str, float]]
    intervals: Mapping[str, Intervals]

    def values_of(self, label: str) -> dict[str, float]:
        return {**self.values[SHARED], **self.values.get(label, {})}

    def intervals_of(self, label: str) -> Intervals:
        """An engine without measured runs gets the widest of any."""
        if label in self.intervals:
            return self.intervals[label]
        known = list(self.intervals.values())
        return {name: [min(each[name][0] for each in known), max(each[name][1] for each in known)] for name in known[0]}


@cache
def shipped_fit() -> ServingFit:
    return ServingFit(**json.loads(SHIPPED.read_text(encoding="utf-8")))
