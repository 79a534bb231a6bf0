"""`runcast predict`"""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.cli import running
from runcast.cli.answering import answer
from runcast.cli.flags import Guidance, Images, Loss, Model, Steps, flags_of, input_options, workload_options
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.jobs.local.parsing import parse_local_jobs
from runcast.jobs.measurements import NO_ADVICE, read_measurements
from runcast.jobs.parsing import STEP_OPTIONS, parse_jobs
from runcast.runtimes.local.settings import LocalSettings
from runcast.step.job import Job
from runcast.views.report import Report
from runcast.views.terminal.console import note


@workload_options()
@flags_of("asked", *STEP_OPTIONS, LocalSettings)
def command(
    context: typer.Context,
    model: Model,
    on: Annotated[list[str], running.devices_option('The devices to predict for, from `runcast devices`, or "all".')],
    options: dict[str, Any],
    asked: dict[str, Any],
    host: running.Host = None,
    loss: Loss = None,
    steps: Steps = None,
    guidance: Guidance = None,
    images: Images = None,
    measured: running.Measured = None,
    unscaled: Annotated[
        bool, typer.Option("--unscaled", help="Ignore the times that `runcast profile --measure` saved in a profile.")
    ] = False,
    advice: Annotated[
        bool | None,
        typer.Option(
            "--advice/--no-advice",
            help="Try every change that could make it fit or run faster, on every device, or try none. "
            "Default: only the quick ones, on one device.",
            show_default=False,
        ),
    ] = None,
    price: running.Price = None,
    prices: running.PriceFile = None,
    html: running.Html = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Predict a model's time and memory on devices you do not have.

    Needs no GPU and downloads no weights. Exits with 2 only if none of the devices can run the workload.

    \b
    Examples:
      runcast predict gpt2 --mode train --batch 8 --seq 1024 --on t4,h100-sxm
      runcast predict llama-3.1-70b --mode generate --seq 512 --new-tokens 256 \\
        --engine serving --tp 4 --on h100-sxm
      runcast predict resnet-50 --batch 256 --measured rtx-3090=212ms --on l4
      runcast predict gpt2 --batch 8 --measured trace.json.gz --on l4
      runcast predict qwen3-8b --engine llama.cpp --quantize q4_k_m --on m4-pro
      runcast predict run.json --on all --json
    """
    if measured and advice:
        raise RuncastError(NO_ADVICE)
    asked |= {"measured_seconds": {} if unscaled else None, "prices": running.prices_of(prices, price)}
    options |= input_options(loss, steps, guidance, images) | asked

    def report() -> Report:
        if local_jobs := parse_local_jobs(model, on, options | {"host": host}):
            return _local_report(local_jobs, measured, advice)
        measurements = read_measurements(measured)
        jobs = [measurements.applied_to(job) for job in parse_jobs(model, on, options)]
        return _report(jobs, options, advice, as_json)

    answer(context, report, html=html, overwrite=overwrite, as_json=as_json, verbose=verbose)


def _local_report(jobs: Sequence[Job], measured: Sequence[str] | None, advice: bool | None) -> Report:
    from runcast.jobs.local.measured import predict_local_jobs
    from runcast.views.reports.local import local_prediction_report

    if advice:
        raise RuncastError(f"{jobs[0].runtime.name} gets no advice. `runcast plan` finds its best settings.")
    return local_prediction_report(predict_local_jobs(jobs, measured))


def _report(jobs: Sequence[Job], options: dict[str, Any], advice: bool | None, as_json: bool) -> Report:
    from runcast.jobs.planning.advice import advise_on, in_need_of_advice
    from runcast.jobs.prediction.predictor import predict_job
    from runcast.views.reports.prediction import prediction_report

    results = [predict_job(job) for job in jobs]
    # No record states a loss or a pipeline's settings.
    measured = {} if {"loss", "kwargs"} & options.keys() else _stored_timings(jobs)
    # Unasked, advice neither waits for torch to load nor runs the user's code again.
    is_own_code = jobs[0].source.runs_user_code or jobs[0].workload.trust_remote_code
    may_trace = bool(advice) or ("torch" in sys.modules and not is_own_code)
    advised = [each.job for each in in_need_of_advice(results, bool(advice) if as_json else advice)]
    return prediction_report(
        results, measured=measured, advise=lambda: [advise_on(job, may_trace=may_trace) for job in advised]
    )


def _stored_timings(jobs: Sequence[Job]) -> dict[str, list[dict[str, Any]]]:
    from runcast.jobs.predict import stored_timings

    try:
        return {job.device.name: stored_timings(job) for job in jobs}
    except RuncastError as error:
        note(f"Stored results were not read: {error}")
        return {}
