"""What the server's worker does with a visitor's question: the same calls as the command line, confined."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any
from urllib.parse import urlencode

from runcast.base.errors import RuncastError, did_you_mean
from runcast.hardware.catalogue import parse_device
from runcast.hardware.device import Device
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.plan import plan
from runcast.jobs.planning.advice import advise_on, most_in_need
from runcast.jobs.planning.ranking import Plan
from runcast.jobs.prediction.predictor import predict_job
from runcast.jobs.simulate import simulate
from runcast.runtimes.layout import Layout
from runcast.sources.workloads.configs import HUB_ID, checked_config, hub_config
from runcast.sources.workloads.naming import Published, find_preset
from runcast.sources.workloads.ownership import own_process
from runcast.sources.workloads.presets import PRESETS
from runcast.trace.summary import Summary
from runcast.views.pages.advice_section import advice_section
from runcast.views.pages.html import Page
from runcast.views.pages.plan_page import plan_page
from runcast.views.pages.prediction_page import prediction_page
from runcast.views.pages.simulation_page import serving_plan_page, simulation_page
from runcast.web.confining import confined


def run_stage(task: Mapping[str, Any]) -> dict[str, Any]:
    """Only the stage that fetches a config may use the network."""
    own_process.set(True)
    question = task["question"]
    try:
        if task["stage"] == "fetch":
            return {**question, "config": _fetched(question["model"], question["config"])}
        with confined():
            return _answer(question)
    except RuncastError as error:
        return {"refusal": str(error)}


def _fetched(name: str | None, config: Any) -> Mapping[str, Any] | None:
    """None for a preset. A name is never taken for a path."""
    if name is None:
        return checked_config(config, "the config")
    if find_preset(name):
        return None
    if not HUB_ID.fullmatch(name):
        raise RuncastError(f'"{name}" is neither a preset nor a Hugging Face id.{did_you_mean(name, PRESETS)}')
    return hub_config(name)


def _answer(question: Mapping[str, Any]) -> dict[str, Any]:
    name, config, options = question["model"] or "config.json", question["config"], question["options"]
    model = (None if config else find_preset(name)) or Published(name, config)
    devices = [parse_device(document, "a device") for document in question["on"]]
    if question["command"] == "predict":
        return _prediction(model, devices, options, question["query"])
    if question["command"] == "plan":
        chosen: Any = devices or None  # a shared device has no name that the catalogue knows
        found = plan(model, on=chosen, **options)
        return _contents(plan_page(found) if isinstance(found, Plan) else serving_plan_page(found))
    simulations = simulate(model, on=devices, **options)
    _refuse_if_none_ran(simulations)
    return _contents(simulation_page(simulations))


def _prediction(
    model: Published, devices: list[Device], options: dict[str, Any], query: dict[str, str]
) -> dict[str, Any]:
    jobs = parse_jobs(model, devices, options)
    results = [predict_job(job) for job in jobs]
    _refuse_if_none_ran([each.prediction for each in results])
    contents = _contents(prediction_page(results))
    advice, job = advise_on(most_in_need(results)), jobs[0]
    section = advice_section(advice, lambda change: f"?{urlencode({**query, **change.options}, safe=',/')}")
    contents["sections"].insert(1, astuple(section))
    if job.layout == Layout() and not job.terms.clock_mhz and "kwargs" not in options:  # as records are
        contents["workload"] = {"options": job.trace.options.to_dict(), "params": Summary(job.trace).params}
    return contents


def _refuse_if_none_ran(answers: list[Any]) -> None:
    if all(each.error for each in answers):
        raise RuncastError(" ".join(dict.fromkeys(each.error for each in answers)))


def _contents(page: str) -> dict[str, Any]:
    assert isinstance(page, Page)
    return {**page.contents, "sections": [astuple(section) for section in page.contents["sections"]]}
