"""Tells a plan for llama.cpp or MLX from any other. The search is loaded only for such a plan."""

from collections.abc import Mapping
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import options_of
from runcast.jobs.local.parsing import LLAMA_CPP, parse_local_jobs
from runcast.jobs.local.result import LocalPlan
from runcast.jobs.parsing import Devices
from runcast.jobs.planning.limits import Limits
from runcast.runtimes.catalogue import LOCAL_ENGINES


def plan_local(model: Any, on: Devices | None, options: Mapping[str, Any]) -> LocalPlan | None:
    """None if the question is not about llama.cpp or MLX. With no model, it lists the presets that run."""
    given = {name: value for name, value in options.items() if value is not None}
    limits = {name: given.pop(name) for name in options_of(Limits) if name in given}
    measured = given.pop("measured", None)
    if "rate" in given or "requests" in given:
        if model is None or str(given.get("engine")).strip().lower() in LOCAL_ENGINES:
            raise RuncastError("a plan under load needs a model and a serving engine, such as vllm.")
        return None
    if model is None:
        from runcast.jobs.local.search import list_presets

        if measured:
            raise RuncastError("a measured run corrects the predictions of its own model. Name the model too.")
        if given.keys().isdisjoint(("engine", "quantize")):
            given["engine"] = LLAMA_CPP
        return list_presets(on or "local", given, limits)
    if jobs := parse_local_jobs(model, on or "local", given):
        from runcast.jobs.local.search import plan_model

        return plan_model(jobs, limits, measured)
    return None
