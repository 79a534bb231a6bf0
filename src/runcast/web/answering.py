"""What the server's worker does with a visitor's question: the same calls as the command line, confined.

This is the only module of the server that parses options into jobs or traces, and it runs only in the worker.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from runcast.base.errors import RuncastError, did_you_mean
from runcast.hardware.catalogue import parse_device
from runcast.jobs.local.parsing import LLAMA_CPP
from runcast.jobs.local.planning import plan_local
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.plan import answer_plan, parse_plan
from runcast.jobs.planning.advice import Advice, Suggestion, advise_on, most_in_need
from runcast.jobs.prediction.predictor import PricedJob, predict_job
from runcast.jobs.simulate import simulate
from runcast.runtimes.catalogue import LOCAL_ENGINES
from runcast.runtimes.layout import Layout
from runcast.sources.workloads.configs import HUB_ID, checked_config, hub_config
from runcast.sources.workloads.naming import Published, find_preset
from runcast.sources.workloads.ownership import own_process
from runcast.sources.workloads.presets import PRESETS
from runcast.step.job import Job
from runcast.trace.summary import Summary
from runcast.views.html import made_sections
from runcast.views.report import Report
from runcast.views.reports.local import local_plan_report
from runcast.views.reports.plan import plan_report
from runcast.views.reports.prediction import prediction_report
from runcast.views.reports.simulation import simulation_report
from runcast.web.confining import confined
from runcast.web.size_limits import check_sizes


def run_task(request: Mapping[str, Any]) -> dict[str, Any]:
    """Only the task that fetches a config may use the network."""
    own_process.set(True)
    try:
        if request["task"] == "fetch":
            return {"result": _fetch(**request["values"])}
        tasks: dict[str, Callable[..., Any]] = {"answer": _answer, "forecast": _forecast}
        with confined():
            return {"result": tasks[request["task"]](**request["values"])}
    except RuncastError as error:
        return {"refusal": str(error)}


def _fetch(model: str | None, config: Any) -> Mapping[str, Any] | None:
    """The model's config, or None for a preset. A name is never taken for a path."""
    if model is None:
        return checked_config(config, "the config")
    if find_preset(model):
        return None
    if not HUB_ID.fullmatch(model):
        raise RuncastError(f'"{model}" is neither a preset nor a Hugging Face id.{did_you_mean(model, PRESETS)}')
    return hub_config(model)


def _forecast(preset: str, options: dict[str, Any], device: dict[str, Any]) -> dict[str, Any]:
    (job,) = parse_jobs(find_preset(preset), parse_device(device, "a device"), options)
    prediction = predict_job(job).prediction
    if prediction.error:
        raise RuncastError(prediction.error)
    return prediction.to_dict()


def _answer(
    command: str,
    model: str | None,
    config: Any,
    on: list[dict[str, Any]],
    host: dict[str, Any] | None,
    options: dict[str, Any],
    query: dict[str, str],
) -> dict[str, Any]:
    """The report, and for a prediction the workload by which the server finds measured results."""
    name = model or "config.json"
    published = (None if config else find_preset(name)) or Published(name, config)
    devices = [parse_device(document, "a device") for document in on]
    workload = None
    if command == "local":
        asked = {"engine": LLAMA_CPP, "host": host and parse_device(host, "the host")} | options
        if not (local_plan := plan_local(published if model or config else None, devices, asked)):
            raise RuncastError(f"this page is for {' and '.join(LOCAL_ENGINES)}. Choose one of them.")
        report = local_plan_report(local_plan)
    elif command == "predict":
        jobs = parse_jobs(published, devices, options)
        report = _prediction([predict_job(job) for job in jobs], options, query)
        workload = None if "kwargs" in options else _recordable_workload(jobs[0])
    elif command == "plan":
        report = plan_report(answer_plan(parse_plan(published, devices or None, options)))
    else:
        report = simulation_report(simulate(published, on=devices, **options))
    if report.refusal:
        raise RuncastError(report.refusal)
    return {"report": replace(report, sections=made_sections(report)).to_dict(), "workload": workload}


def _prediction(results: list[PricedJob], options: dict[str, Any], query: dict[str, str]) -> Report:
    def advise() -> list[Advice]:
        return [advise_on(most_in_need(results))]

    def link(change: Suggestion) -> str:
        """None leads past the server's limits."""
        try:
            check_sizes({**options, **change.options})
        except RuncastError:
            return ""
        return f"?{urlencode({**query, **change.options}, safe=',/')}"

    return prediction_report(results, advise=advise, advice_link=link)


def _recordable_workload(job: Job) -> dict[str, Any] | None:
    """A record times one device as it is, so none matches a job with a layout or a clock."""
    if job.layout != Layout() or job.terms.clock_mhz:
        return None
    return {"options": job.trace.options.to_dict(), "params": Summary(job.trace).params}
