"""Running each part of a model on its fastest backend."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from runcast.base.errors import RuncastError
from runcast.trace.workload_options import Options

if TYPE_CHECKING:
    from torch import nn

    from runcast.placement.backends.protocol import Backend
    from runcast.placement.capture.call_capture import Arguments
    from runcast.placement.module import PlacedModule
    from runcast.placement.ranges.saved_module import LoadedModule


def place(
    model: "nn.Module | str | os.PathLike[str]",
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Any] = (),
    batches: tuple[int, int] | None = None,
    lengths: tuple[int, int] | None = None,
    precision: str | None = None,
    generate: bool = False,
    backends: "str | Sequence[str | Backend] | None" = None,
    pin: Mapping[str, str] | None = None,
    bypass: str | Sequence[str] = (),
    opencl: bool = True,
    tolerance: float = 1e-4,
    replan: bool = False,
    **options: Any,
) -> "PlacedModule":
    """A module that is called like `model` and runs each part of it where it was measured to be fastest.

    It is for inference, on torch's current number of threads, and holds a snapshot of the weights. `pin` maps layer
    names, classes or operators to backends, and `bypass` keeps them on eager. A backend whose relative error is above
    `tolerance` is dropped. `replan` passes over a saved plan. `options` are workload options, such as `batch`.

    `args` may be a tokenizer's output. The plan holds for other batch sizes and lengths too. Further `examples`, or
    `batches` and `lengths` as the least and the greatest size, say where to race it.
    `precision`, "bf16" or "int8", also races those forms of the model, under `tolerance`.
    With `generate`, the range and the precision are for the steps of a Hugging Face model's `generate()`.
    """
    from runcast.placement.module import PlacedModule, as_call
    from runcast.placement.placer import Settings
    from runcast.placement.ranges.range_planner import RangeRequest

    settings = Settings(backends=backends, pin=pin, bypass=bypass, opencl=opencl, tolerance=tolerance, replan=replan)
    if not isinstance(examples, list | tuple):
        raise RuncastError(f"examples is a list of further inputs, not a {type(examples).__name__}.")
    calls = [as_call(None, each) if isinstance(each, Mapping) else as_call(each, None) for each in examples]
    precision = precision.strip().lower() if isinstance(precision, str) else precision
    request = RangeRequest(examples=calls, batches=batches, lengths=lengths, precision=precision)
    module, call, notes = _load(model, args, kwargs, options)
    return PlacedModule(module, call, settings, request, notes, generate=generate)


def load_placed(path: str | os.PathLike[str]) -> "LoadedModule":
    """The module that `save` wrote, ready to call on torch's current number of threads. It needs no model code."""
    from runcast.placement.ranges.saved_module import load_module

    return load_module(path)


def _load(
    model: "nn.Module | str | os.PathLike[str]", args: Any, kwargs: Mapping[str, Any] | None, given: Mapping[str, Any]
) -> "tuple[nn.Module, Arguments, Sequence[str]]":
    from torch import nn

    from runcast.placement.module import as_call
    from runcast.sources.workloads.loading import load_workload
    from runcast.sources.workloads.naming import is_factory

    options = Options.from_dict(given)
    if options.mode != "forward" or options.lora_rank or options.checkpointing:
        raise RuncastError("place is for inference only. Leave out mode, lora_rank and checkpointing.")
    if options.quantize not in (None, "none") or options.storage_dtype != options.compute_dtype:
        raise RuncastError("place runs a model as it is stored. Leave out quantize, and use dtype fp32, fp16 or bf16.")
    if isinstance(args, Mapping):
        args, kwargs = as_call(args, kwargs, model if isinstance(model, nn.Module) else None)
    if isinstance(model, nn.Module) and not given and (args is not None or kwargs):
        return model, as_call(args, kwargs), ()
    workload = load_workload(model, args, kwargs, options=options, weights=True)
    notes = workload.notes
    if isinstance(model, nn.Module):
        if workload.module is not model:
            raise RuncastError("place cannot change a module's dtype, attention or layout. Convert the module first.")
    else:
        workload.module.eval()
        if not is_factory(os.fspath(model).strip()):
            notes += (f"{workload.name} has random weights. The saved plan also serves real ones of the same shapes.",)
    return workload.module, (workload.args, dict(workload.kwargs)), notes
