"""Logical operators on DTensors: each rank runs the same operator on its own part."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from runcast.sources.tracing.recorder.dispatch_mode import current_recorder
from runcast.sources.workloads.tensors import map_arguments

Kernel = Callable[..., torch.Tensor]


def on_shards(*, whole_axes: int, shared_axes: int) -> Callable[[Kernel], Kernel]:
    """The first operand is made whole along its last `whole_axes`. The others follow its first `shared_axes`."""

    def decorate(kernel: Kernel) -> Kernel:
        @wraps(kernel)
        def locally(operator: Any, first: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            if not hasattr(first, "_local_tensor") or current_recorder() is None:
                return kernel(operator, first, *args, **kwargs)
            from torch.distributed.tensor import DTensor, Partial, Replicate

            def kept(placement: Any, axes: int) -> Any:
                return placement if getattr(placement, "dim", axes) < axes else Replicate()

            mesh, own = first.device_mesh, [kept(each, first.ndim - whole_axes) for each in first.placements]
            others = [kept(each, shared_axes) for each in own]
            gradients = [mine if mine == theirs else Partial() for mine, theirs in zip(own, others, strict=True)]

            def local(tensor: Any) -> Any:
                if not isinstance(tensor, DTensor):
                    return tensor
                return tensor.redistribute(mesh, others).to_local(grad_placements=gradients)

            args, kwargs = map_arguments(local, (args, kwargs))
            result = kernel(operator, first.redistribute(mesh, own).to_local(), *args, **kwargs)
            return DTensor.from_local(result, mesh, own, run_check=False)

        return locally

    return decorate
