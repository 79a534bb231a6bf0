"""The numbers of serving engines that were fitted on whole runs. `runcast.fit.serving` makes them."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from runcast.base.errors import RuncastError, describe
from runcast.base.factors import with_factors
from runcast.base.files.documents import read_json
from runcast.base.files.writing import StrPath, write_text

SHIPPED = Path(__file__).with_name("serving_fit.json")

Intervals = Mapping[str, list[float]]  # the two factors on each of ttft, tpot and throughput


@dataclass(frozen=True, eq=False)
class ServingFit:
    values: Mapping[str, float]  # of all engines
    factors: Mapping[str, Mapping[str, float]]  # trait, such as "engine=vllm" -> name -> factor
    intervals: Mapping[str, Intervals]  # by the kind of deployment; see `step.serving.interval_kind`

    def resolve(self, traits: Iterable[str]) -> dict[str, float]:
        return with_factors(self.values, self.factors, traits)


def write_serving_fit(fit: ServingFit, path: StrPath) -> None:
    write_text(path, json.dumps(asdict(fit), indent=1) + "\n")


@cache
def _read(path: StrPath) -> ServingFit:
    try:
        return ServingFit(**read_json(path))
    except TypeError as error:
        raise RuncastError(f"{path} is no fit of serving engines ({describe(error)}).") from error


def default_serving_fit() -> ServingFit:
    """The variable lets a benchmark score a fit that left an origin out."""
    return _read(os.environ.get("RUNCAST_SERVING_FIT") or SHIPPED)
