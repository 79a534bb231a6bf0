"""`runcast.plan`"""

from collections.abc import Sequence
from os import PathLike
from typing import Any, overload

from runcast.base.errors import RuncastError
from runcast.base.options import options_of, take, with_keywords
from runcast.hardware.own_prices import all_prices, left_out_for_currency, read_prices
from runcast.jobs.parsing import STEP_OPTIONS, parse_jobs
from runcast.jobs.plan_serving import FOR_A_RATE, plan_serving
from runcast.jobs.planning.layout_search import search_for
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.ranking import Plan, make_plan
from runcast.jobs.planning.serving_plan import ServingPlan
from runcast.runtimes.layout import Layout
from runcast.sources.workloads.naming import Published

# A plan chooses the layout itself, and has no single device to scale from or to set a clock on.
NOT_PLANNED = (*(name for name in options_of(Layout) if name != "accumulate"), "clock_mhz", "measured_seconds")
_TRAINING_TOKENS = 4096  # in a sample, where a training run states none


@overload
def plan(model: Any, *, on: str | Sequence[str] | None = None, rate: None = None, **options: Any) -> Plan: ...


@overload
def plan(model: Any, *, on: str | Sequence[str] | None = None, rate: float, **options: Any) -> ServingPlan: ...


@with_keywords(Limits, *STEP_OPTIONS, without=NOT_PLANNED)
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
    given: dict[str, Any] = options | {"measured_seconds": {}, "prices": read_prices(options.get("prices"))}
    limits = take(Limits, given)
    jobs = parse_jobs(model, on if on is not None else list(all_prices(given["prices"])), given)
    job, trace = jobs[0], jobs[0].trace
    is_named = isinstance(model, str | PathLike | Published) and not job.source.is_fixed
    if limits.global_batch and is_named and not job.workload.seq and trace.options.lengths and trace.max_context:
        job = job.changed(seq=min(_TRAINING_TOKENS, trace.max_context))
    search = search_for(job, limits, fixed_batch=given.get("batch") is not None)
    if on is None:
        search.notes += left_out_for_currency(job.terms.prices)
    return make_plan(search, [each.device for each in jobs])
