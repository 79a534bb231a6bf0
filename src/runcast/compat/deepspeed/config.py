"""The "flops_profiler" object of a DeepSpeed config, and what DeepSpeed's engine does with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import StrictBool, StrictFloat, StrictInt
from torch import nn
from torch.utils.hooks import RemovableHandle

from runcast.base.errors import RuncastError, did_you_mean
from runcast.base.files.documents import read_json, validated
from runcast.base.files.writing import StrPath
from runcast.compat.deepspeed._counts import device_of
from runcast.compat.deepspeed._report import EngineSummary
from runcast.compat.deepspeed.profiler import FlopsProfiler
from runcast.measure.device_clocks import wall_clock_for
from runcast.sources.workloads.tensors import tensors_in

__all__ = ["DeepSpeedFlopsProfilerConfig", "attach_profiler"]


class DeepSpeedFlopsProfilerConfig:
    """Takes a whole DeepSpeed config, its "flops_profiler" object alone, or a JSON file of either."""

    enabled: StrictBool = False
    recompute_fwd_factor: StrictFloat = 0.0
    profile_step: StrictInt = 1
    module_depth: StrictInt = -1
    top_modules: StrictInt = 1
    detailed: StrictBool = True
    output_file: str | Path | None = None

    def __init__(self, param_dict: Mapping[str, Any] | StrPath) -> None:
        kinds = DeepSpeedFlopsProfilerConfig.__annotations__
        config = param_dict if isinstance(param_dict, Mapping) else read_json(param_dict)
        if isinstance(config, Mapping) and ("flops_profiler" in config or config.keys().isdisjoint(kinds)):
            config = config.get("flops_profiler", {})
        for key, value in validated(dict[str, Any], config, '"flops_profiler"').items():
            if key not in kinds:
                raise RuncastError(f'"flops_profiler" has no setting "{key}".{did_you_mean(key, kinds)}')
            setattr(self, key, validated(kinds[key], value, f'"flops_profiler": "{key}"'))


def attach_profiler(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    config: DeepSpeedFlopsProfilerConfig | Mapping[str, Any] | StrPath,
) -> None:
    """Profile the step after `profile_step` updates on rank 0, and print the report when that step ends."""
    settings = config if isinstance(config, DeepSpeedFlopsProfilerConfig) else DeepSpeedFlopsProfilerConfig(config)
    if settings.enabled and not (_is_distributed() and torch.distributed.get_rank()):
        watcher = _StepWatcher(model, settings)
        optimizer.register_step_pre_hook(watcher.before_update)
        optimizer.register_step_post_hook(watcher.after_update)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class _StepWatcher:
    def __init__(self, model: nn.Module, settings: DeepSpeedFlopsProfilerConfig) -> None:
        self._settings = settings
        self._profiler = FlopsProfiler(model, recompute_fwd_factor=settings.recompute_fwd_factor)
        self._clock = wall_clock_for(device_of(model))
        self._updates = self._samples = 0
        self._seconds = {"bwd": 0.0, "step": 0.0}
        self._hook: RemovableHandle | None = None
        self._mark: Any = None
        self._start_if_due()

    def _start_if_due(self) -> None:
        if self._updates == self._settings.profile_step:
            self._profiler.start_profile()
            assert self._profiler._counts is not None
            self._profiler._counts.needs_gradients = True
            self._hook = self._profiler.model.register_forward_hook(self._after_forward, with_kwargs=True)

    def _after_forward(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            self._samples += next((len(tensor) for tensor in tensors_in((args, kwargs)) if tensor.ndim), 0)
            differentiated = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
            torch.autograd.graph.register_multi_grad_hook(differentiated, self._backward_starts, mode="any")

    def _backward_starts(self, _: object) -> None:
        start = self._clock.mark()

        def backward_ends() -> None:
            self._seconds["bwd"] += self._clock.seconds(start, self._clock.mark())

        torch.autograd.Variable._execution_engine.queue_callback(backward_ends)

    def before_update(self, *_: object) -> None:
        if self._profiler.started:
            self._mark = self._clock.mark()

    def after_update(self, *_: object) -> None:
        if self._hook is not None and self._profiler.started:
            self._seconds["step"] = self._clock.seconds(self._mark, self._clock.mark())
            self._hook.remove()
            ranks, settings = torch.distributed.get_world_size() if _is_distributed() else 1, self._settings
            self._profiler.ds_engine = EngineSummary(ranks, ranks, batch=self._samples, seconds=self._seconds)
            try:
                self._profiler.print_model_profile(
                    self._updates, settings.module_depth, settings.top_modules, settings.detailed, settings.output_file
                )
            finally:
                self._profiler.end_profile()
        self._updates += 1
        self._start_if_due()
