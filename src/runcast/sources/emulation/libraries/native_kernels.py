"""Kernels that go round torch's dispatcher. Triton's are recorded by name."""

from typing import Any

import torch

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.patching import Inert, assign, on_import
from runcast.sources.tracing.recorder.storages import local_part
from runcast.sources.workloads.tensors import tensors_in

_LOOK_BACK_OPS = 16


def stand_in_for_kernels(gpu: EmulatedGpu) -> None:
    recorder = gpu.recorder

    def launch(kernel: Any, *args: Any, grid: Any = None, warmup: bool = False, **kwargs: Any) -> Any:
        """Records a Triton kernel. Its results are taken to be those of its tensors that were just allocated."""
        while not hasattr(kernel, "__name__"):  # an autotuner or a heuristic
            kernel = kernel.fn
        tensors = [local_part(each) for each in tensors_in([*args, *kwargs.values()])]
        recent = recorder.ops_since(max(0, recorder.position() - _LOOK_BACK_OPS))
        allocations = (op for op in recent if "empty" in op.call.name or "zeros" in op.call.name)
        blank = {id(block) for op in allocations for block in op.writes}
        written = [each for each in tensors if id(recorder.storages.find(each)) in blank] or tensors[:1]
        for each in written:
            recorder.storages.find(each).shadow_values = None
        read = [each for each in tensors if not any(each is out for out in written)]
        name = f"triton::{kernel.__module__.partition('.')[0].strip('_')}_{kernel.__name__.strip('_')}"
        if not warmup and not recorder.muted:
            if "tl.dot" in kernel.src:
                gpu.note(f"Not counted: the matrix products inside {name}. The step will be slower.")
            recorder.record_logical(name, {"tensors": read or written}, written)
        return Inert()

    @on_import("triton.gpu.jit")
    def functions(module: Any) -> None:
        assign(module.JITFunction, run=launch)

    @on_import("triton.gpu.autotuner")
    def tuners(module: Any) -> None:
        assign(module.Autotuner, run=launch)
        assign(module.Heuristics, run=launch)

    def run_parts(operator: Any, args: dict[str, Any]) -> Any:
        """FSDP's operators are Python functions of plain ones."""
        with recorder:
            return operator._op_dk(torch._C.DispatchKey.CPU, **args)

    recorder.handlers["fsdp"] = run_parts
