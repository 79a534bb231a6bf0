"""`runcast.plan` for a rate of requests."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import options_of, refuse_unknown, take
from runcast.hardware.own_prices import all_prices, left_out_for_currency, read_prices
from runcast.jobs.parsing import STEP_OPTIONS
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.serving_plan import ServingPlan, make_serving_plan
from runcast.jobs.planning.serving_search import ServingLimits, ServingSearch
from runcast.jobs.serving.deployment import NOT_DEPLOYED
from runcast.jobs.serving.serve_command import ServedCheckpoint
from runcast.jobs.simulate import SERVING_OPTIONS, correction_of, parse_serving_jobs
from runcast.sources.workloads.configs import is_hub_id
from runcast.sources.workloads.presets import CHECKPOINTS, UNSTRETCHED
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options

# The search chooses the layout, and looks at a steady state.
_CHOSEN = ("tp", "pp", "ep", "dp", "prefill_replicas", "concurrency", "num_requests")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_UNKNOWN = "CHECKPOINT"
_SHARED = options_of(Limits, *STEP_OPTIONS, Options)
FOR_A_RATE = tuple(name for name in options_of(*SERVING_OPTIONS) if name not in (*_CHOSEN, *_SHARED))


def plan_serving(model: Any, on: str | Sequence[str] | None, given: dict[str, Any]) -> ServingPlan:
    options = {name: value for name, value in given.items() if value is not None}
    prices, measured = read_prices(options.pop("prices", None)), options.pop("measured", None)
    classes = (*SERVING_OPTIONS, ServingLimits, Options)
    if foreign := [
        name for name in options if name in (*_CHOSEN, *NOT_DEPLOYED) or name in _SHARED.keys() - options_of(*classes)
    ]:
        way_out = " Use simulate for a setup that you have chosen." * (foreign[0] in _CHOSEN)
        raise RuncastError(f"a plan for a rate takes no {foreign[0]}.{way_out}")
    refuse_unknown(options, *classes)
    if str(options.get("engine")).lower() == "serving":
        del options["engine"]
    limits = take(ServingLimits, options)
    devices = on if on is not None else list(all_prices(prices))
    jobs, traffic = parse_serving_jobs(model, devices, options | {"prices": prices})
    slowdown, notes = correction_of(jobs[0], measured)
    if on is None:
        notes = (*notes, *left_out_for_currency(prices))
    return make_serving_plan(ServingSearch(traffic, limits, slowdown), jobs, _checkpoint(jobs[0].trace), notes)


def _checkpoint(trace: Trace) -> ServedCheckpoint:
    """What an engine would load the model from. A saved profile keeps the name of the model that it was made from."""
    name = trace.name
    path = Path(os.path.expanduser(name))
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if (path / "config.json").is_file():
        has_weights = any(file.suffix in _WEIGHT_SUFFIXES for file in path.iterdir())
        notes = () if has_weights else (f"The command needs the weights and the tokenizer in {path.absolute()}.",)
        return ServedCheckpoint(str(path), notes=notes)
    if name in CHECKPOINTS:
        return ServedCheckpoint(CHECKPOINTS[name], *UNSTRETCHED.get(name, ()))
    if name not in trace.modules.values() and is_hub_id(name):
        return ServedCheckpoint(name)
    return ServedCheckpoint(
        _UNKNOWN, notes=(f"Put the checkpoint's folder or Hugging Face id in place of {_UNKNOWN}.",)
    )
