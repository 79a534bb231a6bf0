"""The names in `deepspeed` and its modules. Any other can be imported, and ends the run when it is called."""

import argparse
import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from importlib import import_module, metadata
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.libraries.deepspeed import optimizers
from runcast.sources.emulation.libraries.deepspeed.accelerator import Accelerator
from runcast.sources.emulation.libraries.deepspeed.config import DeepSpeedConfigError
from runcast.sources.emulation.libraries.deepspeed.engine import DeepSpeedEngine, RepeatingLoader
from runcast.sources.emulation.libraries.deepspeed.initializing import Engines, init_distributed
from runcast.sources.emulation.libraries.deepspeed.partitioning import ZeroParamStatus
from runcast.sources.emulation.libraries.deepspeed.priced_as import PIPELINES
from runcast.sources.emulation.patching import Inert, always, nothing
from runcast.sources.tracing.live import LiveRecording

DEEPSPEED_VERSION = "0.20.4"  # whose rules are followed

_NEEDS = {
    **dict.fromkeys(("PipelineModule", "PipelineEngine", "LayerSpec", "TiedLayerSpec"), PIPELINES),
    "MoE": "DeepSpeed's mixture of experts. `runcast predict --ep` prices that",
    "init_inference": "DeepSpeed's inference engine",
}
# They print, or arrange what changes no price.
_WITHOUT_EFFECT = (
    *("see_memory_usage", "log_dist", "log_summary", "set_z3_leaf_modules", "unset_z3_leaf_modules"),
    *("register_external_parameter", "unregister_external_parameter", "model_parallel_cuda_manual_seed"),
    *("estimate_zero2_model_states_mem_needs_all_live", "estimate_zero3_model_states_mem_needs_all_live"),
    *("convert_zero_checkpoint_to_fp32_state_dict", "zero_wrapper_for_fp_tensor_constructor"),
)


class _Module(ModuleType):
    """Until it is called, a name that is not known may be that of a module."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.refuse()


class DeepSpeedPackage:
    """Scripts reach the same thing by many paths, so all the modules share one set of names."""

    def __init__(self, gpu: EmulatedGpu, live: LiveRecording) -> None:
        self._gpu, self._live = gpu, live

    def fill(self, module: ModuleType) -> None:
        last_name = module.__name__.rpartition(".")[2]
        module.__class__ = _Module
        vars(module).update(self._names, refuse=partial(self._refuse, module.__name__))
        vars(module)["__getattr__"] = partial(self._missing, module)
        if last_name == "comm":
            vars(module).update({name: value for name, value in vars(dist).items() if not name.startswith("_")})
            vars(module).update(get_local_rank=always(0), get_world_group=lambda: dist.group.WORLD, configure=nothing)
        elif last_name == "checkpointing":
            vars(module).update(self._checkpointing)

    def _missing(self, module: ModuleType, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{module.__name__}.{name}"
        if name.islower():
            return import_module(path)
        return type(name, (), {"__new__": lambda *args, **kwargs: self._refuse(path)})

    def _refuse(self, path: str) -> NoReturn:
        self._gpu.refuse(_NEEDS.get(path.rpartition(".")[2], path))

    @cached_property
    def _names(self) -> dict[str, Any]:
        engines = Engines(self._gpu, self._live)
        return {
            **dict.fromkeys(_WITHOUT_EFFECT, nothing),
            **optimizers.OPTIMIZER_CLASSES,
            **optimizers.SCHEDULE_CLASSES,
            **dict.fromkeys(("__version__", "version"), metadata.version("deepspeed")),
            **dict.fromkeys(("Init", "MiCS_Init"), engines.zero_init),
            **dict.fromkeys(("DeepSpeedOptimizer", "ZeROOptimizer"), optimizers.DeepSpeedOptimizer),
            **dict.fromkeys(("SynchronizedWallClockTimer", "ThroughputTimer"), Inert),
            "initialize": engines.initialize,
            "init_distributed": init_distributed,
            "add_config_arguments": _add_config_arguments,
            "add_tuning_arguments": lambda parser: parser,
            "get_accelerator": always(Accelerator()),
            "logger": logging.getLogger("DeepSpeed"),
            "DeepSpeedEngine": DeepSpeedEngine,
            "DeepSpeedConfigError": DeepSpeedConfigError,
            "GatheredParameters": lambda *args, **kwargs: nullcontext(),  # they are never taken apart
            "RepeatingLoader": RepeatingLoader,
            "VALID_LR_SCHEDULES": optimizers.SCHEDULES,
            "ZeroParamStatus": ZeroParamStatus,
            "clone_tensors_for_torch_save": lambda item, *args, **kwargs: item,
            "safe_get_full_fp32_param": lambda weight: weight.detach(),
            "safe_get_full_grad": lambda weight: weight.grad,
            "set_random_seed": torch.manual_seed,
        }

    @cached_property
    def _checkpointing(self) -> dict[str, Callable[..., Any]]:
        state = SimpleNamespace(is_configured=False)

        def configure(*args: Any, **options: Any) -> None:
            state.is_configured = True
            if options.get("checkpoint_in_cpu") or options.get("partition_activations"):
                self._gpu.note("DeepSpeed's checkpoints are priced as staying whole on the GPU.")

        return {
            "checkpoint": partial(checkpoint, use_reentrant=True),
            "non_reentrant_checkpoint": partial(checkpoint, use_reentrant=False),
            "configure": configure,
            "is_configured": lambda: state.is_configured,
            "get_cuda_rng_tracker": Inert,
            "reset": nothing,
        }


def _add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    for name in ("deepspeed", "deepscale"):
        parser.add_argument(f"--{name}", action="store_true")
        parser.add_argument(f"--{name}_config")
    return parser
