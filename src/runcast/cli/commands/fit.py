"""`runcast fit`."""

from pathlib import Path
from typing import Annotated

import typer

from runcast.base.errors import RuncastError
from runcast.base.files.writing import check_output
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.views.terminal.console import note, show_json
from runcast.views.terminal.render import print_report


def command(
    data: Annotated[
        list[Path],
        typer.Argument(help="Files from `runcast record`, or published GPU operator tables and their folders."),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the result to this JSON file, and save no device.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Name the device that is fitted on recordings.")] = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    json: Json = False,
) -> None:
    """Fit a device on your recordings, or the GPU cost model on operator tables.

    \b
    Examples:
      runcast fit matmul.parquet conv.parquet --name build-server
      runcast fit data/gpu -o parameters.json
    """
    from runcast.measure.recordings import is_recording

    if output is not None:
        check_output(output, overwrite=overwrite)
    for path in data:
        if not path.exists():
            raise RuncastError(f"cannot read {path}: there is no such file or folder.")
    recordings = [path for path in data if path.is_file() and is_recording(path)]
    if len(recordings) == len(data):
        _fit_recordings(data, output, name, json, verbose)
    elif recordings:
        raise RuncastError(f"{recordings[0]} is from `runcast record`, but other inputs are not. Fit them apart.")
    elif name is not None:
        raise RuncastError("--name is for files from `runcast record`. Operator tables name their own devices.")
    else:
        _fit_tables(data, output, json, verbose)


def _fit_recordings(paths: list[Path], output: Path | None, name: str | None, json: bool, verbose: bool) -> None:
    from runcast.fit.calibration_fit import fit_devices
    from runcast.hardware.catalogue import save_device, write_device
    from runcast.views.reports.calibration import calibration_report

    devices = fit_devices(paths, name=name)
    if output is not None and len(devices) > 1:
        raise RuncastError(f"the recordings are from {len(devices)} machines, but -o holds one device. Leave -o out.")
    for device in devices:
        if output is not None:
            write_device(device, output)
        else:  # the fit extends the saved device of its name, so it loses nothing
            note(f"Saved {device.name} in {save_device(device, overwrite=True)}.")
        if not json:
            print_report(calibration_report(device), verbose=verbose)
    if json:
        documents = [calibration_report(device).document() for device in devices]
        show_json({"output": output and str(output), "devices": documents})


def _fit_tables(paths: list[Path], output: Path | None, json: bool, verbose: bool) -> None:
    from runcast.fit.datasheet import fit, own_devices_only
    from runcast.fit.operator_tables import read_tables
    from runcast.step.costs.datasheet.parameters import default_parameters, for_predicting, write_parameters
    from runcast.views.reports.fit import fit_report

    tables = read_tables(paths)
    parameters = fit(tables.observations, base=default_parameters(), freedom=own_devices_only)
    if output is not None:
        write_parameters(for_predicting(parameters), output)
    print_report(fit_report(tables, parameters, None if output is None else str(output)), as_json=json, verbose=verbose)
