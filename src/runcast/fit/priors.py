"""What is believed of each fitted number before any measurement, and the range that physics leaves it."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from runcast.step.costs.datasheet.parameters import Parameters

_WIDEST_FACTOR = 10


@dataclass(frozen=True, slots=True)
class Prior:
    value: float
    least: float
    most: float
    known: Mapping[str, float]
    spreads: Mapping[str, float]  # "all", or the first half of a trait such as "architecture=ada"
    of_kernel_tables: bool = False  # only the tables of today's kernels set it


def _prior(name: str, entry: dict[str, Any], of_kernel_tables: bool) -> Prior:
    value = entry.pop("value")
    least = 1 if name.endswith(("traffic", "overlap")) else value / _WIDEST_FACTOR
    most = 1 if name.endswith(("efficiency", "share")) else value * _WIDEST_FACTOR
    known = entry.pop("known", {})
    return Prior(value, entry.pop("least", least), entry.pop("most", most), known, entry, of_kernel_tables)


@cache
def priors() -> dict[str, Prior]:
    return _read("priors.toml", of_kernel_tables=False) | _read("kernel_priors.toml", of_kernel_tables=True)


def _read(file_name: str, *, of_kernel_tables: bool) -> dict[str, Prior]:
    sections = tomllib.loads(Path(__file__).with_name(file_name).read_text(encoding="utf-8"))
    return {
        f"{section}.{name}": _prior(name, entry, of_kernel_tables)
        for section, entries in sections.items()
        for name, entry in entries.items()
    }


def prior_parameters() -> Parameters:
    factors: dict[str, dict[str, float]] = {}
    for name, prior in priors().items():
        for trait, factor in prior.known.items():
            factors.setdefault(trait, {})[name] = factor
    return Parameters({name: prior.value for name, prior in priors().items()}, factors)
