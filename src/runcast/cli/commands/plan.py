"""`runcast plan`"""

from typing import Annotated, Any

import typer

from runcast.base.options import options_of
from runcast.cli import running
from runcast.cli.answering import answer
from runcast.cli.commands.simulate import measured_runs
from runcast.cli.flags import Guidance, Images, Loss, OptionalModel, Steps, flags_of, input_options, workload_options
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.jobs.local.planning import plan_local
from runcast.jobs.parsing import STEP_OPTIONS
from runcast.jobs.plan import FOR_A_RATE, NOT_PLANNED, answer_plan, parse_plan
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.serving_options import ServingSearch
from runcast.jobs.simulate import SERVING_OPTIONS
from runcast.runtimes.catalogue import ENGINES
from runcast.runtimes.local.settings import LocalSettings
from runcast.views.report import Report


def _print_template(asked: bool) -> None:
    if asked:
        from runcast.hardware.own_prices import template

        print(template(), end="")
        raise typer.Exit


@workload_options()
@flags_of("asked", Limits, *STEP_OPTIONS, LocalSettings, without=(*NOT_PLANNED, "engine"))
@flags_of("served", *SERVING_OPTIONS, ServingSearch, without=options_of(*SERVING_OPTIONS).keys() - FOR_A_RATE)
def command(
    context: typer.Context,
    model: OptionalModel = None,
    *,
    options: dict[str, Any],
    asked: dict[str, Any],
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"{', '.join(ENGINES)}. The software that runs it. Default: eager, or vllm with --rate.",
        ),
    ] = None,
    served: dict[str, Any],
    host: running.Host = None,
    loss: Loss = None,
    steps: Steps = None,
    guidance: Guidance = None,
    images: Images = None,
    measured: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[DEVICE=]FILE", help="Correct the plan with a result of `vllm bench serve` or of llama-bench."
        ),
    ] = None,
    on: Annotated[
        list[str] | None,
        running.devices_option("The devices to choose from. Default: all that have a price, your own or a listed one."),
    ] = None,
    price: running.Price = None,
    prices: running.PriceFile = None,
    prices_template: Annotated[
        bool,
        typer.Option(
            "--prices-template",
            callback=_print_template,
            is_eager=True,
            help="Print a CSV file to fill in for --prices, and stop.",
        ),
    ] = False,
    html: running.Html = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Find the cheapest device, batch and parallel layout within your limits.

    Your own prices win over the listed ones. --batch fixes the batch. Exits with 1 if nothing meets the limits.

    With --rate, it finds the servers for that many requests a second. With --requests and no rate, it finds the
    servers for the file's busiest minutes, and for each of its hours.

    For llama.cpp or MLX, it finds the quantisation, split and context, on this machine unless --on names another.
    With no model, it lists the presets that run there.

    \b
    Examples:
      runcast plan --prices-template > prices.csv
      runcast plan llama-3.1-8b --mode generate --seq 1024 --new-tokens 256 \\
        --engine serving --max-per-token 30ms --prices prices.csv
      runcast plan llama-3.1-8b --rate 50 --seq 1024 --new-tokens 256 \\
        --max-first-token 500ms --max-per-token 30ms
      runcast plan qwen3-30b-a3b --engine llama.cpp --on rtx-3060 --seq 16384
      runcast plan --on m4-pro-48gb
      runcast plan llama-3.1-8b --requests day.csv --max-per-token 30ms
      runcast plan gpt2 --mode train --seq 1024 --dtype amp-bf16 --tokens 2B \\
        --price h100-sxm=2.50 --html plan.html
      runcast plan llama-3.1-70b --mode train --seq 4096 --tokens 1T \\
        --global-batch 1024 --max-devices 512 --deadline 30d
    """
    from runcast.views.reports.local import local_plan_report
    from runcast.views.reports.plan import plan_report

    asked |= served | options | input_options(loss, steps, guidance, images)
    asked |= {"engine": engine, "prices": running.prices_of(prices, price)}

    def report() -> Report:
        if local_plan := plan_local(model, on or None, asked | {"host": host, "measured": measured or None}):
            return local_plan_report(local_plan)
        runs = {"measured": measured_runs(measured)} if measured else {}
        return plan_report(answer_plan(parse_plan(model, on or None, asked | runs)))

    answer(context, report, html=html, overwrite=overwrite, as_json=as_json, verbose=verbose)
