"""The cost model of kernels as torch.profiler times them.

A trace has each kernel's own duration, without the gap before the next. And it has the kernels that PyTorch chooses,
where the tables of AMD's newer GPUs have tuned ones. `benchmarks/carrying_accuracy.py` fits factors for both.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from runcast.step.costs.datasheet.parameters import Parameters, default_parameters

SHIPPED_PROFILED = Path(__file__).with_name("profiled.json")


@dataclass(frozen=True, eq=False)
class ProfiledFit:
    factors: Mapping[str, Mapping[str, float]]  # trait -> name -> factor, on top of those of `Parameters`
    # Of an operator's logarithmic distance from the model, the share that it has on the other vendor's GPUs too.
    kept_shares: Mapping[str, float]
    interval: tuple[float, float]  # on a kernel time that is carried to the other vendor

    def parameters(self) -> Parameters:
        base = default_parameters()
        factors = {trait: dict(of) for trait, of in base.factors.items()}
        for trait, of in self.factors.items():
            for name, factor in of.items():
                factors.setdefault(trait, {})[name] = factors.get(trait, {}).get(name, 1.0) * factor
        return replace(base, factors=factors)


@cache
def shipped_profiled_fit() -> ProfiledFit:
    document = json.loads(SHIPPED_PROFILED.read_text(encoding="utf-8"))
    low, high = document["interval"]
    return ProfiledFit(document["factors"], document["kept_shares"], (low, high))
