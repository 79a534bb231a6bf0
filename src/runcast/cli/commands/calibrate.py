"""`runcast calibrate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from runcast.base.units import parse_seconds
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.cli.result_options import TorchDevice
from runcast.cli.resuming import resumable
from runcast.views.terminal.console import note, show_json
from runcast.views.terminal.render import print_report


def command(
    threads: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many threads to time with. Default: one for each physical core."),
    ] = None,
    device: TorchDevice = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[,NAME...]",
            help="The number types to time, the main one first. Default: fp32,bf16, and also fp16 on a GPU.",
        ),
    ] = None,
    time: Annotated[str, typer.Option("--time", metavar="TIME", help="Stop measuring after this long.")] = "4min",
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="Save the device under this name.")] = "local",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write a copy to share, for `runcast devices add`.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Also keep the raw measurements, as .parquet or .csv.")] = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Time operators on this machine for a few minutes, and save it as the device "local".

    Leave the machine idle meanwhile. After an interruption, the same command resumes.

    \b
    Examples:
      runcast calibrate
      runcast calibrate --threads 1 -o build-server.json
      runcast predict gpt2 --on local
    """
    from runcast.fit.calibrating import calibrate
    from runcast.hardware.catalogue import load_device
    from runcast.views.reports.calibration import calibration_report

    with resumable():
        result = calibrate(
            threads=threads,
            device=device,
            dtype=dtype.split(",") if dtype else None,
            max_seconds=parse_seconds(time),
            name=name,
            output=output,
            data=data,
            overwrite=overwrite,
        )
    report = calibration_report(load_device(result.path))
    if as_json:
        files = {"path": str(result.path), "output": output and str(output), "shared_name": result.shared_name}
        errors = {"operator_error": result.operator_error, "network_error": result.network_error}
        show_json({**report.document(), **errors, **files, "notes": result.notes})
        return
    next_steps = [f"Saved. Try: runcast predict gpt2 --on {result.name}"]
    if output is not None:
        next_steps.append(f"Elsewhere, `runcast devices add {output.name}` adds it as {result.shared_name}.")
    print_report(replace(report, next_steps=next_steps), verbose=verbose)
    for each in result.notes:
        note(each)
