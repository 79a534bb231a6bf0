"""`runcast simulate`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from runcast.cli import running
from runcast.cli.answering import answer
from runcast.cli.flags import Model, flags_of, workload_options
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.jobs.serving.deployment import NOT_DEPLOYED
from runcast.jobs.serving.traffic import Targets
from runcast.jobs.simulate import NOT_SERVED, SERVING_OPTIONS, Measured, simulate
from runcast.views.report import Report

MeasuredRuns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[DEVICE=]FILE", help="Correct the prediction with a result of `vllm bench serve` for this model."
    ),
]


@workload_options(without=(*NOT_SERVED, "seq", "new_tokens", "mode"))
@flags_of("asked", *SERVING_OPTIONS, Targets, without=NOT_DEPLOYED)
def command(
    context: typer.Context,
    model: Model,
    on: Annotated[list[str], running.devices_option('The devices to predict for, from `runcast devices`, or "all".')],
    asked: dict[str, Any],
    options: dict[str, Any],
    mode: Annotated[
        str | None, typer.Option(metavar="NAME", help="forward or generate. Default: generate, if the model can.")
    ] = None,
    measured: MeasuredRuns = None,
    price: running.Price = None,
    prices: running.PriceFile = None,
    html: running.Html = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Predict a model's latency, throughput and cost under load.

    Give the load with --rate, --concurrency or --requests. Exits with 2 only if none of the devices can serve it.

    \b
    Examples:
      runcast simulate llama-3.1-8b --on l40s,h100-sxm --rate 5 \\
        --seq 1024 --new-tokens 256
      runcast simulate gpt-oss-120b --on b200 --tp 2 --concurrency 64
      runcast simulate qwen3-32b --on h200 --requests log.csv --html load.html
      runcast simulate qwen3-8b --on h100-sxm --dp 4 --rate 20 --turns 8 \\
        --routing prefix --cpu-cache 200GB
      runcast simulate bert-base --task base --on l4 --rate 300 --seq 256
    """
    from runcast.views.reports.simulation import simulation_report

    asked |= options | {"mode": mode}
    asked |= {"prices": running.prices_of(prices, price), "measured": measured_runs(measured or ())}

    def report() -> Report:
        return simulation_report(simulate(model, on=on, **asked))

    answer(context, report, html=html, overwrite=overwrite, as_json=as_json, verbose=verbose)


def measured_runs(values: Sequence[str]) -> Measured:
    """A file's own name may hold an equals sign."""
    pairs = (("", value) if "=" not in value or Path(value).is_file() else value.split("=", 1) for value in values)
    return [(device, path) for device, path in pairs]
