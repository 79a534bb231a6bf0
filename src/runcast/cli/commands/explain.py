"""`runcast explain`"""

from pathlib import Path
from typing import Annotated

import typer

from runcast.cli import running
from runcast.cli.answering import answer
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.views.report import Report


def command(
    context: typer.Context,
    trace: Annotated[
        Path, typer.Argument(metavar="TRACE", help="A .json or .json.gz file, or a folder with one for each rank.")
    ],
    on: Annotated[list[str] | None, running.devices_option('Predict the step on these devices, or on "all".')] = None,
    dp: Annotated[
        int | None,
        typer.Option(metavar="N", help="Predict the step on this many data-parallel GPUs, each with the traced batch."),
    ] = None,
    traced_on: Annotated[
        str | None, typer.Option(metavar="DEVICE", help="The device that it ran on, if the trace does not say.")
    ] = None,
    price: running.Price = None,
    prices: running.PriceFile = None,
    html: running.Html = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Say where a real run's step went, from its torch.profiler trace.

    It also finds what would make the step faster, and predicts it on other GPUs. To take a trace:

    \b
      from torch.profiler import profile, schedule, tensorboard_trace_handler
      with profile(
          schedule=schedule(wait=5, warmup=2, active=3, repeat=1),
          on_trace_ready=tensorboard_trace_handler("traces", use_gzip=True),
          record_shapes=True, profile_memory=True,
      ) as profiler:
          for batch in loader:
              train_step(batch)
              profiler.step()

    \b
    Examples:
      runcast explain trace.json.gz --on h100-sxm,mi300x
      runcast explain traces/ --dp 64 --html step.html
    """
    from runcast.jobs.explain import explain
    from runcast.views.reports.explanation import explanation_report

    def report() -> Report:
        own_prices = running.prices_of(prices, price) if prices or price else None
        return explanation_report(explain(trace, on=on or None, dp=dp, traced_on=traced_on, prices=own_prices))

    answer(context, report, html=html, overwrite=overwrite, as_json=as_json, verbose=verbose)
