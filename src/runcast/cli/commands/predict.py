"""`runcast predict`"""

import sys
from functools import cache, partial
from typing import Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.files.writing import check_output, write_text
from runcast.base.units import parse_seconds
from runcast.cli import running
from runcast.cli.flags import Guidance, Images, Loss, Model, Steps, flags_of, input_options, workload_options
from runcast.cli.output_flags import Json, Overwrite
from runcast.jobs.parsing import STEP_OPTIONS, parse_jobs
from runcast.views.terminal.console import note, show, show_json

_MOST_DEVICES_ADVISED = 8  # a longer list is a survey


@workload_options()
@flags_of("asked", *STEP_OPTIONS)
def command(
    model: Model,
    on: Annotated[list[str], running.devices_option('Devices from `runcast devices`, or "all".')],
    options: dict[str, Any],
    asked: dict[str, Any],
    loss: Loss = None,
    steps: Steps = None,
    guidance: Guidance = None,
    images: Images = None,
    measured: Annotated[
        list[str] | None, typer.Option(metavar="DEVICE=TIME", help="Scale from a time of this workload and engine.")
    ] = None,
    unscaled: Annotated[bool, typer.Option("--unscaled", help="Ignore the times in a measured profile.")] = False,
    advice: Annotated[
        bool | None,
        typer.Option(
            "--advice/--no-advice",
            help="Try every change on every device, or none. Default: the quick ones, on one device.",
            show_default=False,
        ),
    ] = None,
    price: running.Price = None,
    prices: running.PriceFile = None,
    html: running.Html = None,
    overwrite: Overwrite = False,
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
      runcast predict run.json --on all --json
    """
    from runcast.jobs.planning.advice import advise_on, most_in_need
    from runcast.jobs.predict import stored_timings
    from runcast.jobs.prediction.predictor import predict_job
    from runcast.jobs.prediction.scaling import is_scaled
    from runcast.views.terminal.advice_view import advice_view
    from runcast.views.terminal.prediction_view import predictions_view

    times = running.by_device("--measured", measured or (), parse_seconds, "rtx-3090=212ms")
    asked |= {"measured_seconds": times if times or unscaled else None, "prices": running.prices_of(prices, price)}
    if html:
        check_output(html, overwrite=overwrite)

    options |= input_options(loss, steps, guidance, images)
    jobs = parse_jobs(model, on, options | asked)
    results = [predict_job(job) for job in jobs]
    predictions = [each.prediction for each in results]
    try:
        # A record does not state these.
        records = {} if {"loss", "kwargs"} & options.keys() else {job.device.name: stored_timings(job) for job in jobs}
    except RuncastError as error:
        records = {}
        note(f"Stored results were not read: {error}")

    # Unasked, advice neither waits for torch to load nor runs the user's code again.
    is_own_code = jobs[0].source.runs_user_code or jobs[0].workload.trust_remote_code
    may_trace = bool(advice) or ("torch" in sys.modules and not is_own_code)
    advised = [each.job for each in results if advice and each.step]
    none_can = all(prediction.error for prediction in predictions)
    if advice is None and not (as_json or none_can or is_scaled(jobs[0]) or len(jobs) > _MOST_DEVICES_ADVISED):
        advised = [most_in_need(results)]

    advise = cache(partial(advise_on, may_trace=may_trace))
    if html and not none_can:
        from runcast.views.pages.prediction_page import prediction_page

        write_text(html, prediction_page(results, [*map(advise, advised)]))
        note(f"Wrote {html}")
    if as_json:
        more = {job.device.name: {"advice": advise(job).to_dict()} for job in advised}
        show_json(
            [
                each.to_dict() | {"measured": records.get(each.device, [])} | more.get(each.device, {})
                for each in predictions
            ]
        )
    if none_can:
        raise RuncastError(" ".join(dict.fromkeys(prediction.error or "" for prediction in predictions)))
    if not as_json:
        show(*predictions_view(jobs[0].trace, predictions, records))
        sys.stdout.flush()  # the answer need not wait for the advice
        how_to_try = "Give the model instead of its profile." if jobs[0].source.is_fixed else "--advice tries them."
        for job in advised:
            show(*advice_view(advise(job), how_to_try))
