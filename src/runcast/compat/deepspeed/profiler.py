"""`FlopsProfiler` and `get_model_profile`, with the helpers that DeepSpeed's module of this name has."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath, write_text
from runcast.base.timing.sampling import time_once
from runcast.compat.deepspeed._counts import (
    ModuleCounts,
    device_of,
    get_module_duration,
    get_module_flops,
    get_module_macs,
    params_of,
)
from runcast.compat.deepspeed._report import EngineSummary, aggregated_report, full_report
from runcast.compat.deepspeed._units import (
    bytes_to_string,
    duration_to_string,
    flops_to_string,
    macs_to_string,
    number_to_string,
    params_to_string,
)
from runcast.jobs.profile import profile
from runcast.measure.device_clocks import wall_clock_for

__all__ = [
    "FlopsProfiler",
    "bytes_to_string",
    "duration_to_string",
    "flops_to_string",
    "get_model_profile",
    "get_module_duration",
    "get_module_flops",
    "get_module_macs",
    "macs_to_string",
    "number_to_string",
    "params_to_string",
]


class _BadCall(RuncastError, AssertionError):
    """DeepSpeed checks its arguments with assertions, which its callers may catch."""


class FlopsProfiler:
    """Counts and times the forward calls of `model` between `start_profile` and `stop_profile`."""

    def __init__(self, model: nn.Module, ds_engine: Any = None, recompute_fwd_factor: float = 0.0) -> None:
        self.model = model
        self.ds_engine = ds_engine
        self.recompute_fwd_factor = recompute_fwd_factor
        self._counts: ModuleCounts | None = None

    @property
    def started(self) -> bool:
        return self._counts is not None

    def start_profile(self, ignore_list: Iterable[type] | None = None) -> None:
        """Zero the counters and start. Modules of exactly a class in `ignore_list` add no flops or MACs."""
        self.end_profile()
        self._counts = ModuleCounts(self.model, ignore_list or ())
        self._counts.start()

    def stop_profile(self) -> None:
        """The totals stay readable until `end_profile`."""
        if self._counts is not None:
            self._counts.stop()

    def reset_profile(self) -> None:
        if self._counts is not None:
            self._counts.reset()

    def end_profile(self) -> None:
        if self._counts is not None:
            self._counts.end()
        self._counts = None

    def _readable(self) -> nn.Module:
        if self._counts is None:
            raise RuncastError("the totals can be read only between start_profile() and end_profile().")
        for note in self._counts.notes:
            warnings.warn(note, stacklevel=3)
        return self.model

    def get_total_flops(self, as_string: bool = False) -> Any:
        flops = get_module_flops(self._readable())
        return number_to_string(flops) if as_string else flops

    def get_total_macs(self, as_string: bool = False) -> Any:
        macs = get_module_macs(self._readable())
        return macs_to_string(macs) if as_string else macs

    def get_total_duration(self, as_string: bool = False) -> Any:
        seconds = get_module_duration(self._readable())
        return duration_to_string(seconds) if as_string else seconds

    def get_total_params(self, as_string: bool = False) -> Any:
        params = params_of(self._readable())
        return params_to_string(params) if as_string else params

    def is_expert_tensor_parallelism_enabled(self) -> bool:
        layers = (part for part in self.model.modules() if hasattr(part, "enable_expert_tensor_parallelism"))
        return any(layer.enable_expert_tensor_parallelism for layer in layers)

    def print_model_profile(
        self,
        profile_step: int = 1,
        module_depth: int = -1,
        top_modules: int = 1,
        detailed: bool = True,
        output_file: StrPath | None = None,
    ) -> None:
        if self._counts is None:
            return
        self.flops, self.macs, self.params = (
            get_module_flops(self.model),
            get_module_macs(self.model),
            params_of(self.model),
        )
        report = full_report(
            self.model,
            step=profile_step,
            depth=module_depth,
            top=top_modules,
            detailed=detailed,
            engine=self._engine(),
            recompute_factor=self.recompute_fwd_factor,
            notes=list(self._counts.notes),
        )
        if output_file:
            write_text(output_file, report + "\n")
        else:
            print(report)

    def print_model_aggregated_profile(self, module_depth: int = -1, top_modules: int = 1) -> None:
        print(aggregated_report(self._readable(), module_depth, top_modules))

    def _engine(self) -> EngineSummary | None:
        engine = self.ds_engine
        if engine is None or isinstance(engine, EngineSummary):
            return engine
        timed = hasattr(engine, "timers") and engine.wall_clock_breakdown()
        experts = getattr(engine, "has_moe_layers", False)
        return EngineSummary(
            world_size=engine.world_size,
            data_parallel_size=engine.dp_world_size,
            model_parallel_size=engine.mp_world_size,
            batch=engine.train_micro_batch_size_per_gpu(),
            expert_tensor_parallelism=self.is_expert_tensor_parallelism_enabled() if experts else None,
            seconds={name: engine.timers(name).elapsed(False) / 1000 for name in ("fwd", "bwd", "step") if timed},
        )


def get_model_profile(
    model: nn.Module,
    input_shape: tuple[int, ...] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: StrPath | None = None,
    ignore_modules: Iterable[type] | None = None,
    mode: str = "forward",
) -> tuple[Any, Any, Any]:
    """The flops, MACs and parameters of one call. The model is left in eval mode, as DeepSpeed leaves it."""
    if not isinstance(model, nn.Module):
        raise _BadCall(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if mode not in ("forward", "generate"):
        raise _BadCall(f'mode must be "forward" or "generate", not "{mode}". For training, use runcast.profile.')
    if input_shape is not None:
        if not isinstance(input_shape, tuple) or not input_shape:
            raise _BadCall(f"input_shape must be a tuple of sizes with the batch first, not {input_shape!r}.")
        args = [next(model.parameters(), torch.empty(0)).detach().new_ones(input_shape)]
    if not len(args) and not kwargs:
        raise _BadCall("the model needs inputs. Give input_shape, args or kwargs.")
    model.eval()
    entry: Any = model.generate if mode == "generate" else model
    call = partial(entry, *args, **(kwargs or {}))
    weightless = any(weight.is_meta for weight in model.parameters())
    for _ in range(0 if weightless else warm_up):
        call()
    profiler = FlopsProfiler(model)
    counts = profiler._counts = ModuleCounts(model, ignore_modules or ())
    try:
        if weightless:
            counts.add(model, profile(model, tuple(args), kwargs, mode=mode))
        else:
            counts.start()
            counts.timing = False
            call()
        if print_profile and not weightless:
            # Timed in a run of its own, which the counting does not slow.
            counts.counting, counts.timing = False, True
            vars(model)["__duration__"] = time_once(call, clock=wall_clock_for(device_of(model)))
        if print_profile:
            profiler.print_model_profile(warm_up, module_depth, top_modules, detailed, output_file)
        totals = (profiler.get_total_flops, profiler.get_total_macs, profiler.get_total_params)
        flops, macs, params = (total(as_string) for total in totals)
        return flops, macs, params
    finally:
        profiler.end_profile()
