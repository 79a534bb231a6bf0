"""Optimizers that make their state and skip their arithmetic, since the trace holds a step as one operator."""

from typing import Any

import torch
from torch.optim import adam, sgd

from runcast.sources.emulation.patching import around, assign, nothing, on_import
from runcast.sources.tracing.live import LiveRecording
from runcast.sources.tracing.logical.optimizing import kind_of
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.storages import local_part
from runcast.trace.optimizer_kinds import OPTIMIZER_KINDS


def stand_in_for_optimizers(live: LiveRecording) -> None:
    _skip_torch_arithmetic(live.recorder)
    _stand_in_for_bitsandbytes(live)


def _skip_torch_arithmetic(recorder: Recorder) -> None:
    @around(adam, "adam")
    def update_adam(original: Any, *args: Any, **kwargs: Any) -> None:
        if not recorder.muted:
            original(*args, **kwargs)

    @around(sgd, "sgd")
    def update_sgd(original: Any, params: Any, gradients: Any, buffers: Any, *args: Any, **kwargs: Any) -> None:
        if not recorder.muted:
            original(params, gradients, buffers, *args, **kwargs)
        elif kwargs.get("momentum"):
            buffers[:] = [
                torch.empty_like(new) if old is None else old for new, old in zip(gradients, buffers, strict=True)
            ]


def _stand_in_for_bitsandbytes(live: LiveRecording) -> None:
    @on_import("bitsandbytes.optim.optimizer")
    def replace_kernels(module: Any) -> None:
        def step(self: Any, closure: Any = None) -> Any:
            loss = closure() if closure else None
            kind = OPTIMIZER_KINDS[_bitsandbytes_kind(self)]
            for each in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
                sizes = kind.state_bytes(tuple(local_part(each).shape), 4)
                for number, size_bytes in enumerate(sizes if not self.state[each] else ()):
                    self.state[each][f"state{number + 1}"] = torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
            return loss

        assign(module.Optimizer8bit, step=step)
        assign(module.F.GlobalPageManager, prefetch_all=nothing)

    def kind(optimizer: Any) -> str | None:
        if not any(each.__name__ == "Optimizer8bit" for each in type(optimizer).__mro__):
            return kind_of(optimizer)
        if optimizer.optimizer_name not in ("adam", "momentum"):
            live.recorder.notes[f"bitsandbytes' {optimizer.optimizer_name} is priced as its AdamW."] = None
        return _bitsandbytes_kind(optimizer)

    live.kind_of = kind


def _bitsandbytes_kind(optimizer: Any) -> str:
    if optimizer.optimizer_name == "momentum":
        return "sgd-momentum"
    eight_bit = optimizer.args.optim_bits == 8
    if optimizer.is_paged:
        return "paged-adamw-8bit" if eight_bit else "paged-adamw"
    return "adamw-8bit" if eight_bit else "adamw-fused"
