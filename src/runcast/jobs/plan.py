"""`runcast.plan`"""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, overload

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath
from runcast.base.options import options_of, refuse_unknown, take, with_keywords
from runcast.hardware.own_prices import all_prices, left_out_for_currency, read_prices
from runcast.jobs.local.planning import plan_local
from runcast.jobs.local.result import LocalPlan
from runcast.jobs.parsing import STEP_OPTIONS, Devices, parse_jobs
from runcast.jobs.planning.batch_search import search_batches
from runcast.jobs.planning.evaluating import Evaluator
from runcast.jobs.planning.layout_search import search_layouts
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.question import PlanQuestion
from runcast.jobs.planning.ranking import make_plan
from runcast.jobs.planning.result import Plan, ServingPlan
from runcast.jobs.planning.serving_hours import search_hours
from runcast.jobs.planning.serving_options import SEARCH_OPTIONS, take_search
from runcast.jobs.planning.serving_search import search_servers
from runcast.jobs.serving.deployment import NOT_DEPLOYED
from runcast.jobs.serving.traffic import Targets
from runcast.jobs.simulate import SERVING_OPTIONS, correction_of, parse_serving_jobs, read_measured
from runcast.runtimes.layout import Layout
from runcast.runtimes.local.settings import LocalSettings
from runcast.runtimes.server_settings import PREFILL_POOL
from runcast.sources.workloads.naming import Published
from runcast.step.job import Job
from runcast.trace.workload_options import Options

# A plan chooses the layout itself, and has no single device to scale from or to set a clock on.
NOT_PLANNED = (*(name for name in options_of(Layout) if name != "accumulate"), "clock_mhz", "measured_seconds")
# For a rate it also chooses the replicas, and looks at a steady state.
_CHOSEN_FOR_A_RATE = ("tp", "pp", "ep", "dp", *PREFILL_POOL, "concurrency", "num_requests")
_WITHOUT_A_RATE = options_of(Limits, *STEP_OPTIONS, Options)
_WITH_A_RATE = {*options_of(Targets, *SERVING_OPTIONS, Options), "max_devices"} - {*_CHOSEN_FOR_A_RATE, *NOT_DEPLOYED}
# The options that only a plan for a rate takes. Any plan takes images, as one of the model's inputs.
FOR_A_RATE = tuple(name for name in options_of(*SERVING_OPTIONS) if name in _WITH_A_RATE - {*_WITHOUT_A_RATE, "images"})

MAX_DEVICES_FOR_A_RATE = 1024
TRAINING_TOKENS = 4096  # in a sample, where a training run states none


@overload
def plan(model: None = None, *, on: str | Sequence[str] | None = None, **options: Any) -> LocalPlan: ...


@overload
def plan(
    model: Any, *, on: str | Sequence[str] | None = None, engine: Literal["llama.cpp", "mlx"], **options: Any
) -> LocalPlan: ...


@overload
def plan(
    model: Any, *, on: str | Sequence[str] | None = None, rate: None = None, requests: None = None, **options: Any
) -> Plan: ...


@overload
def plan(
    model: Any, *, on: str | Sequence[str] | None = None, requests: StrPath | Iterable[Any], **options: Any
) -> ServingPlan: ...


@overload
def plan(model: Any, *, on: str | Sequence[str] | None = None, rate: float, **options: Any) -> ServingPlan: ...


@with_keywords(Limits, *STEP_OPTIONS, LocalSettings, without=NOT_PLANNED)
def plan(
    model: Any = None, *, on: str | Sequence[str] | None = None, rate: float | None = None, **options: Any
) -> Plan | ServingPlan | LocalPlan:
    """The cheapest device, batch and parallel layout that meet the limits, for anything that `predict` takes.

    `on` defaults to all devices with a price, listed or in `prices`. Giving `batch` fixes it.
    `min_throughput` is in tokens per second, or in samples for a workload without tokens. `global_batch` searches
    every kind of parallel training. If nothing meets the limits, `best` is None.

    With a `rate` of requests a second, it finds the servers for that load, and takes the options of `simulate`.
    With only a file of timed `requests`, it finds those for the file's peak and for each of its hours.

    With the `engine` "llama.cpp" or "mlx", or for a GGUF, it finds the best quantisation, split and context on each
    machine of `on`, which defaults to this one. With no model, it lists the presets that run there.
    """
    options |= {"rate": rate}
    return plan_local(model, on, options) or answer_plan(parse_plan(model, on, options))


def answer_plan(question: PlanQuestion) -> Plan | ServingPlan:
    if question.traffic:
        findings = search_hours(question) if question.traffic.replays else search_servers(question)
        return make_plan(ServingPlan, question, findings, lambda each: each.answer)
    evaluator = Evaluator(question)
    if question.limits.global_batch:
        search_layouts(evaluator)
    else:
        search_batches(evaluator)
    return make_plan(Plan, question, evaluator.findings, evaluator.choice)


def parse_plan(model: Any, on: Devices | None, options: Mapping[str, Any]) -> PlanQuestion:
    given = {name: value for name, value in options.items() if value is not None}
    prices = read_prices(given.pop("prices", None))
    devices = list(all_prices(prices)) if on is None else on
    notes = tuple(left_out_for_currency(prices)) if on is None else ()

    if "rate" not in given and "requests" not in given:
        _check_without_a_rate(given)
        limits = take(Limits, given)
        jobs = parse_jobs(model, devices, given | {"prices": prices, "measured_seconds": {}})
        if limits.global_batch:
            jobs = _with_training_length(model, jobs)
        limits.check(jobs[0])
        return PlanQuestion(jobs=tuple(jobs), limits=limits, notes=notes, fixed_batch="batch" in given)

    runs = read_measured(given.pop("measured", None))
    search = take_search(given)
    _check_with_a_rate(given)
    given.setdefault("max_devices", MAX_DEVICES_FOR_A_RATE)
    limits = take(Limits, given)
    if str(given.get("engine")).lower() == "serving":
        del given["engine"]
    jobs, traffic = parse_serving_jobs(model, devices, given | {"prices": prices})
    limits.check_for(traffic)
    slowdown, corrections = correction_of(jobs[0], runs)
    return PlanQuestion(
        jobs=tuple(jobs), limits=limits, notes=(*corrections, *notes), traffic=traffic, slowdown=slowdown, search=search
    )


def _check_without_a_rate(given: Mapping[str, Any]) -> None:
    for name in given:
        if name in (*FOR_A_RATE, *SEARCH_OPTIONS, "measured"):
            raise RuncastError(f"{name} is for a plan under load. Give a rate or a file of requests too.")
        if name in NOT_PLANNED:
            raise RuncastError(f"plan takes no {name}. Use predict for a setup that you have chosen.")


def _check_with_a_rate(given: Mapping[str, Any]) -> None:
    for name in given:
        if name in _CHOSEN_FOR_A_RATE:
            raise RuncastError(f"a plan for a rate takes no {name}. Use simulate for a setup that you have chosen.")
        if name in _WITHOUT_A_RATE and name not in _WITH_A_RATE:
            raise RuncastError(f"a plan for a rate takes no {name}.")
    refuse_unknown(given, *SERVING_OPTIONS, Limits, Options)


def _with_training_length(model: Any, jobs: list[Job]) -> list[Job]:
    """A named model is traced with short samples by default, which no training run uses."""
    job = jobs[0]
    is_named = isinstance(model, str | PathLike | Published) and not job.source.is_fixed
    if not is_named or job.workload.seq or not job.trace.options.lengths or not job.trace.max_context:
        return jobs
    return [each.changed(seq=min(TRAINING_TOKENS, job.trace.max_context)) for each in jobs]
