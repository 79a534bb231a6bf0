"""`runcast devices`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from runcast.cli.output_flags import Json, Verbose
from runcast.hardware.catalogue import find_device, listed_devices, load_device, save_device
from runcast.hardware.datasheet import read_datasheet
from runcast.hardware.device import Device
from runcast.views.terminal.console import note
from runcast.views.terminal.render import print_report

command = typer.Typer(rich_markup_mode=None)


class _Kind(StrEnum):
    GPU = "gpu"
    UNIFIED = "unified"
    CPU = "cpu"


@command.callback(invoke_without_command=True)
def _list(
    context: typer.Context,
    kind: Annotated[
        _Kind | None,
        typer.Option(
            "--kind",
            case_sensitive=False,
            help="List only separate GPUs, only machines whose GPU and CPU share their memory, or only CPUs.",
        ),
    ] = None,
    verbose: Verbose = False,
    json: Json = False,
) -> None:
    """List the devices that runcast can predict for.

    \b
    Examples:
      runcast devices
      runcast devices --kind unified --verbose
      runcast devices show m4-pro-48gb
      runcast devices add my-gpu.toml
    """
    context.obj = json
    if context.invoked_subcommand is None:
        from runcast.views.reports.devices import devices_report

        devices = [device for device in listed_devices() if kind in (None, device.kind)]
        print_report(devices_report(devices), as_json=json, verbose=verbose)


def _print(device: Device, json: bool, verbose: bool) -> None:
    from runcast.views.reports.devices import device_report

    print_report(device_report(device), as_json=json, verbose=verbose)


@command.command("show")
def _show(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The device's name, in any letter case or spacing.")],
    verbose: Verbose = False,
    json: Json = False,
) -> None:
    """Show a device's figures, their sources, and what was measured on it.

    \b
    Example:
      runcast devices show "RTX 4090"
    """
    _print(find_device(name), json or context.obj, verbose)


@command.command("add")
def _add(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A datasheet in TOML, or a device's JSON file from another machine.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace your device of the same name.")] = False,
    verbose: Verbose = False,
    json: Json = False,
) -> None:
    """Add a GPU, a CPU or a machine with unified memory from its datasheet.

    Give the peak TFLOPS without sparsity.

    \b
    A GPU's file needs the first four keys. What else is missing is assumed:
      name = "my-gpu"
      mem_gb = 48
      mem_bw_gb_s = 1344
      fp32_tflops = 65
      bf16_tflops = 260     # also tf32_, fp16_, fp8_, int8_, fp64_tflops
      architecture = "blackwell-rtx"
      sm_count = 110
      clock_mhz = 2310
      l2_mb = 96
      power_w = 300
      source = "where these figures are from"

    \b
    A CPU's needs the first three. With a GPU's keys too, they share the memory:
      name = "my-server"
      mem_gb = 64
      cpu = "AMD EPYC 9R14"
      cpu_cores = 16        # physical ones
      mem_bw_gb_s = 460.8   # or read_gb_s, a rate that you measured

    \b
    Example:
      runcast devices add my-gpu.toml
    """
    device = load_device(file) if file.suffix.lower() == ".json" else read_datasheet(file)
    if device.calibration is not None:
        from runcast.step.costs.calibrated.stored import measured_on

        measured_on(device)  # refuses a damaged calibration before it is saved
    note(f"Added {device.name} in {save_device(device, overwrite=overwrite)}.")
    _print(device, json or context.obj, verbose)
