"""What a PyTorch model will cost on hardware you do not have.

The names in `__all__` and `runcast.compat.deepspeed` are the public interface. Every other module is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from runcast.base.errors import RuncastError

if TYPE_CHECKING:
    from runcast.fit.calibrating import calibrate
    from runcast.jobs.advise import advise
    from runcast.jobs.explain import explain
    from runcast.jobs.explaining.result import Explanation
    from runcast.jobs.local.result import LocalPlan, LocalPrediction
    from runcast.jobs.plan import plan
    from runcast.jobs.planning.advice import Advice
    from runcast.jobs.planning.result import Plan, ServingPlan
    from runcast.jobs.predict import predict
    from runcast.jobs.prediction.result import Prediction
    from runcast.jobs.profile import Profile, load, profile, profiling, register_formula
    from runcast.jobs.run import run
    from runcast.jobs.serving.simulation import Simulation
    from runcast.jobs.simulate import simulate
    from runcast.measure.bench.benching import bench, replay
    from runcast.placement.placing import load_placed, place
    from runcast.results.benchmark_record import Record

__all__ = [
    "Advice",
    "Explanation",
    "LocalPlan",
    "LocalPrediction",
    "Plan",
    "Prediction",
    "Profile",
    "Record",
    "RuncastError",
    "ServingPlan",
    "Simulation",
    "advise",
    "bench",
    "calibrate",
    "explain",
    "load",
    "load_placed",
    "place",
    "plan",
    "predict",
    "profile",
    "profiling",
    "register_formula",
    "replay",
    "run",
    "simulate",
]

# Loaded on first use, so that importing runcast costs nothing.
_HOMES = {
    "jobs.advise": ("advise",),
    "jobs.planning.advice": ("Advice",),
    "measure.bench.benching": ("bench", "replay"),
    "fit.calibrating": ("calibrate",),
    "placement.placing": ("load_placed", "place"),
    "jobs.explain": ("explain",),
    "jobs.explaining.result": ("Explanation",),
    "jobs.local.result": ("LocalPlan", "LocalPrediction"),
    "jobs.plan": ("plan",),
    "jobs.predict": ("predict",),
    "jobs.profile": ("Profile", "load", "profile", "profiling", "register_formula"),
    "jobs.run": ("run",),
    "jobs.simulate": ("simulate",),
    "jobs.serving.simulation": ("Simulation",),
    "jobs.planning.result": ("Plan", "ServingPlan"),
    "jobs.prediction.result": ("Prediction",),
    "results.benchmark_record": ("Record",),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(_import_module(f"runcast.{home}"), name)
    raise AttributeError(f"module 'runcast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
