"""Operators that are written in Python. What they run is recorded, in place of a name that has no formula."""

from typing import Any

import torch
from torch._library import custom_ops

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.cuda.places import GPU, THREAD, place_of
from runcast.sources.emulation.patching import around
from runcast.sources.tracing.recorder.custom import REGISTERED
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.schemas import operator_name
from runcast.sources.workloads.tensors import tensors_in
from runcast.trace.counting import has_formula


def _as_the_script(recorder: Recorder, body: Any, args: dict[str, Any]) -> Any:
    """From inside the recorder, which sees tensors as they are and has switched autocast and logical operators off."""
    candid, THREAD.candid = THREAD.candid, False
    try:
        with torch.overrides.enable_reentrant_dispatch(), recorder, torch.no_grad():
            return torch.compiler.disable(body)(**args)
    finally:
        THREAD.candid = candid


def follow_python_operators(gpu: EmulatedGpu) -> None:
    recorder = gpu.recorder

    def run_parts(operator: Any, args: dict[str, Any]) -> Any:
        """FSDP's operators are Python functions of plain ones."""
        with recorder:
            return operator._op_dk(torch._C.DispatchKey.CPU, **args)

    recorder.handlers["fsdp"] = run_parts

    @around(custom_ops.CustomOpDef, "__init__")
    def define(original: Any, definition: Any, *args: Any, **kwargs: Any) -> None:
        original(definition, *args, **kwargs)
        name = operator_name(definition._qualname)

        def run_body(operator: Any, args: dict[str, Any]) -> Any:
            body = definition._backend_fns.get(GPU) or definition._backend_fns.get(None)
            inputs = tensors_in(list(args.values()))
            if body is None or name in REGISTERED or recorder.muted or GPU not in map(place_of, inputs):
                return NotImplemented
            recorder.record_logical("operator_boundary", {"tensors": inputs}, [])
            try:
                result = _as_the_script(recorder, body, args)
            except Exception:  # it calls native code, so only its shapes can be had
                return NotImplemented
            if outputs := tensors_in(result):
                recorder.record_logical("operator_boundary", {"tensors": outputs}, [])
            return result

        if not has_formula(name):
            recorder.handlers.setdefault(name, run_body)
