"""`runcast.plan`"""

from collections.abc import Sequence
from os import PathLike
from typing import Any, overload

from runcast.base.errors import RuncastError
from runcast.base.options import options_of, take, with_keywords
from runcast.hardware.own_prices import left_out_for_currency
from runcast.jobs.plan_serving import FOR_A_RATE, plan_serving
from runcast.jobs.planning.layout_search import search_for
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.ranking import Plan, make_plan
from runcast.jobs.planning.serving_plan import ServingPlan
from runcast.jobs.predict import find_devices, summary_of
from runcast.jobs.prediction.question import Question
from runcast.jobs.profile import saved_profile
from runcast.runtimes.layout import Layout
from runcast.sources.workloads.naming import Published
from runcast.trace.summary import trace_of
from runcast.trace.trace import Trace

# A plan chooses the layout itself, and has no single device to scale from or to set a clock on.
NOT_PLANNED = (*(name for name in options_of(Layout) if name != "accumulate"), "clock_mhz", "measured_seconds")
_TRAINING_TOKENS = 4096  # in a sample, where a training run states none


@overload
def plan(model: Any, *, on: str | Sequence[str] | None = None, rate: None = None, **options: Any) -> Plan: ...


@overload
def plan(model: Any, *, on: str | Sequence[str] | None = None, rate: float, **options: Any) -> ServingPlan: ...


@with_keywords(Limits, Question, without=NOT_PLANNED)
def plan(
    model: Any, *, on: str | Sequence[str] | None = None, rate: float | None = None, **options: Any
) -> Plan | ServingPlan:
    """The cheapest device, batch and parallel layout that meet the limits, for anything that `predict` takes.

    `on` defaults to all devices with a price, listed or in `prices`. Giving `batch` fixes it.
    `min_throughput` is in tokens per second, or in samples for a workload without tokens. `global_batch` searches
    every kind of parallel training. If nothing meets the limits, `best` is None.

    With a `rate` of requests a second, it finds the servers for that load, and takes the options of `simulate`.
    """
    if rate is not None:
        return plan_serving(model, on, options | {"rate": rate})
    if served := [name for name in (*FOR_A_RATE, "measured") if name in options]:
        raise RuncastError(f"{served[0]} is for a plan under load. Give a rate too.")
    if fixed := [name for name in NOT_PLANNED if name in options]:
        raise RuncastError(f"plan takes no {fixed[0]}. Use predict for a setup that you have chosen.")
    workload: dict[str, Any] = options | {"measured_seconds": {}}
    limits, question = take(Limits, workload), take(Question, workload)
    devices = find_devices(on if on is not None else list(question.known_prices))
    trace = trace_of(summary_of(model, workload))
    at_hand = saved_profile(model) is None
    if (
        limits.global_batch
        and at_hand
        and isinstance(model, str | PathLike | Published)
        and workload.get("seq") is None
        and trace.options.lengths
        and trace.max_context
    ):
        workload["seq"] = min(_TRAINING_TOKENS, trace.max_context)
        trace = trace_of(summary_of(model, workload))
    fixed_batch = workload.get("batch") is not None

    def retrace(batch: int) -> Trace:
        return trace_of(summary_of(model, {**workload, "batch": batch}))

    search = search_for(trace, question, limits, fixed_batch=fixed_batch, retrace=retrace if at_hand else None)
    if on is None:
        search.notes += left_out_for_currency(question.prices)
    return make_plan(search, devices)
