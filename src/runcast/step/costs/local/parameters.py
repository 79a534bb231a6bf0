"""The fitted numbers of local engines, and their 80% intervals."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from runcast.step.costs.cost_model import Array

SHIPPED = Path(__file__).with_name("parameters.json")


def trait_key(traits: Mapping[str, str], kinds: str) -> str | None:
    """For the kinds "unit+format", a key such as "unit=cpu+format=q4_k". None if it lacks one of those traits."""
    names = kinds.split("+")
    return "+".join(f"{name}={traits[name]}" for name in names) if all(name in traits for name in names) else None


@dataclass(frozen=True, eq=False)
class LocalParameters:
    """A number is its shared value times the factors of all the traits that a kernel and its device have."""

    values: Mapping[str, float]
    factors: Mapping[str, Mapping[str, float]]  # by a key of `trait_key`, then by number
    intervals: Mapping[str, list[float]] = field(default_factory=dict)  # factors on a time, by "decode gpu" and so on
    measured: tuple[str, ...] = ()  # the traits that some measured run had

    @cached_property
    def _kinds(self) -> set[str]:
        return {"+".join(part.partition("=")[0] for part in key.split("+")) for key in self.factors}

    @cached_property
    def _known(self) -> dict[tuple[tuple[str, str], ...], Array]:
        return {}

    def numbers_for(self, traits: Mapping[str, str]) -> Array:
        """In the order of `values`."""
        key = tuple(traits.items())
        if key not in self._known:
            numbers = dict(self.values)
            for kinds in sorted(self._kinds):
                for name, factor in self.factors.get(trait_key(traits, kinds) or "", {}).items():
                    numbers[name] *= factor
            self._known[key] = np.array(list(numbers.values()))
        return self._known[key]

    def to_dict(self) -> dict[str, Any]:
        return {"values": self.values, "factors": self.factors, "intervals": self.intervals, "measured": self.measured}


@cache
def default_local_parameters() -> LocalParameters:
    stored = json.loads(SHIPPED.read_text(encoding="utf-8"))
    return LocalParameters(stored["values"], stored["factors"], stored["intervals"], tuple(stored["measured"]))
