"""`runcast bench`."""

import re
from typing import Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.units import parse_seconds
from runcast.cli.flags import RunnableModel, workload_options
from runcast.cli.output_flags import Json, Verbose
from runcast.cli.own_flags import errors_naming_flags
from runcast.cli.result_options import Label, Processes, SampleTime, Store, Timeout, TorchDevice
from runcast.views.terminal.console import note
from runcast.views.terminal.render import print_report


def _values(flag: str, text: str | None) -> list[Any] | None:
    if text is None:
        return None
    values = re.findall(r"[^,\s]+", text)
    if flag == "dtype":
        return values
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", value) for value in values):
        raise RuncastError(f'cannot read --{flag} "{text}". Write whole numbers of at least 1, like 1,2,4.')
    return [int(value) for value in values]


@workload_options(without=("batch", "dtype", "quantize"))
def command(
    context: typer.Context,
    model: RunnableModel,
    options: dict[str, Any],
    batch: Annotated[str | None, typer.Option(metavar="N[,N...]", help="The batch sizes to time. Default: 1.")] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[,NAME...]", help="The number types to time, such as fp32,bf16. Default: the model's own."
        ),
    ] = None,
    threads: Annotated[
        str | None,
        typer.Option(metavar="N[,N...]", help="The numbers of threads to time. Default: one for each physical core."),
    ] = None,
    device: TorchDevice = None,
    processes: Processes = None,
    time: SampleTime = "1s",
    timeout: Timeout = "10min",
    label: Label = None,
    store: Store = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Really run a model on this machine, and store a record of each combination of batch, dtype and threads.

    A combination that fails is stored with its reason. The exit status is 2 only if all of them fail.

    \b
    Examples:
      runcast bench alexnet --batch 1,8 --threads 1,2
      runcast bench gpt2 --mode generate --seq 64 --new-tokens 16
      runcast bench model.py:build --mode train --label main
    """
    from runcast.base.timing.noise import busy_warning
    from runcast.measure.bench.benching import bench
    from runcast.views.record_text import workload_text
    from runcast.views.record_verdicts import bench_verdict, opened_with
    from runcast.views.reports.records import records_report

    if warning := busy_warning():
        note(warning)
    with errors_naming_flags(context):
        records = bench(
            model,
            batch=_values("batch", batch),
            dtype=_values("dtype", dtype),
            threads=_values("threads", threads),
            device=device,
            processes=processes,
            seconds=parse_seconds(time),
            timeout_seconds=parse_seconds(timeout),
            label=label,
            store=store,
            **options,
        )
    print_report(opened_with(bench_verdict(records), records_report(records)), as_json=as_json, verbose=verbose)
    for remark in dict.fromkeys(remark for record in records for remark in record.notes):
        note(remark)
    failures = [f"{workload_text(record)}: {record.error}" for record in records if record.status == "failed"]
    if len(failures) == len(records):
        raise RuncastError(f"nothing could be timed. {failures[0]}")
    for failure in failures:
        note(f"Failed: {failure}")
