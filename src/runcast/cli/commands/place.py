"""`runcast place`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.files.writing import check_output
from runcast.cli.flags import RunnableModel, workload_options
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.cli.own_flags import errors_naming_flags
from runcast.views.terminal.console import note
from runcast.views.terminal.render import print_report


def _names(texts: list[str] | None) -> list[str]:
    return [name.strip() for text in texts or () for name in text.split(",") if name.strip()]


def _pins(texts: list[str] | None) -> dict[str, str]:
    pins = {}
    for text in _names(texts):
        pattern, _, backend = (part.strip() for part in text.rpartition("="))
        if not pattern or not backend:
            raise RuncastError(f'cannot read --pin "{text}". Write it like layer1=onnxruntime or conv2d=opencl.')
        pins[pattern] = backend
    return pins


def _bounds(flag: str, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d{1,9})\s*(?:-|\u2013|,|:|\.\.)\s*(\d{1,9})\s*", text)):
        raise RuncastError(f'cannot read {flag} "{text}". Give the least and the greatest size, like 1-16.')
    return int(found[1]), int(found[2])


@workload_options(
    without=(
        "mode",
        "new_tokens",
        "quantize",
        "lora_rank",
        "lora_targets",
        "lora_dropout",
        "optimizer",
        "channels_last",
        "checkpointing",
    )
)
def command(
    context: typer.Context,
    model: RunnableModel,
    options: dict[str, Any],
    batches: Annotated[str | None, typer.Option(metavar="MIN-MAX", help="Plan for all these batch sizes.")] = None,
    lengths: Annotated[str | None, typer.Option(metavar="MIN-MAX", help="Plan for all these sequence lengths.")] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="bf16|int8", help="Also try this precision. Loosen --tolerance to match.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the module for runcast.load_placed().")
    ] = None,
    overwrite: Overwrite = False,
    backends: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[,NAME...]",
            help="The backends to try, of channels-last, cuda, onnxruntime, openvino, opencl and plug-ins. "
            "Eager PyTorch is always tried. Default: all.",
        ),
    ] = None,
    no_opencl: Annotated[bool, typer.Option("--no-opencl", help="Never import pyopencl.")] = False,
    pin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LAYER=BACKEND", help="Fix the backend of a layer, a class or an operator. * matches any text."
        ),
    ] = None,
    bypass: Annotated[
        list[str] | None, typer.Option(metavar="LAYER", help="Keep a layer, a class or an operator on eager.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="How many threads to run with. Default: torch's own choice.")
    ] = None,
    tolerance: Annotated[float, typer.Option(metavar="X", help="The largest relative error to accept.")] = 1e-4,
    replan: Annotated[bool, typer.Option("--replan", help="Measure again, even if there is a saved plan.")] = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Find the fastest backend for each part of a model on this machine, and save the plan for runcast.place().

    Inference only. Leave the machine idle meanwhile.

    \b
    Examples:
      runcast place resnet-18 --threads 1
      runcast place model.py:build --backends onnxruntime,openvino
      runcast place distilbert --lengths 8-512 --precision int8 --tolerance 0.1
      runcast place alexnet --pin conv2d=opencl --bypass classifier
    """
    pins, batch_bounds, length_bounds = _pins(pin), _bounds("--batches", batches), _bounds("--lengths", lengths)
    if output:
        check_output(output, overwrite=overwrite)

    from runcast.base.timing.noise import busy_warning
    from runcast.measure.device_clocks import torch_threads
    from runcast.placement.placing import place
    from runcast.views.reports.placement import placement_report

    if warning := busy_warning():
        note(warning)
    with errors_naming_flags(context), torch_threads(threads):
        placed = place(
            model,
            batches=batch_bounds,
            lengths=length_bounds,
            precision=precision,
            backends=backends,
            pin=pins,
            bypass=_names(bypass),
            opencl=not no_opencl,
            tolerance=tolerance,
            replan=replan,
            **options,
        )
        if output:
            placed.save(output)
    print_report(placement_report(placed.report.to_dict() | {"model": model}), as_json=as_json, verbose=verbose)
