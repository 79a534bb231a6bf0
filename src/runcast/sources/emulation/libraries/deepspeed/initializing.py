"""`deepspeed.initialize` and `deepspeed.zero.Init`, which tell the recording what it is to be priced with."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.cuda.places import GPU
from runcast.sources.emulation.libraries.deepspeed.config import DeepSpeedConfig, read_config
from runcast.sources.emulation.libraries.deepspeed.engine import DeepSpeedEngine
from runcast.sources.emulation.libraries.deepspeed.optimizers import configured_optimizer, configured_schedule
from runcast.sources.emulation.libraries.deepspeed.partitioning import (
    built_modules,
    cast_weights,
    follow_gradients,
    is_partitioned,
    partition_weights,
)
from runcast.sources.emulation.libraries.deepspeed.priced_as import buffer_bytes, job_options_of, notes_on, refusal_of
from runcast.sources.tracing.live import LiveRecording
from runcast.sources.workloads.tensors import tensors_in

_ONLY_INFERS = "ZeRO 3 is priced only in training. Here the weights are taken to be whole on each GPU."


def init_distributed(*args: Any, **options: Any) -> None:
    """Without a launcher, DeepSpeed takes itself for the only rank."""
    for name, value in (("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "1")):
        os.environ.setdefault(name, value)
    if not dist.is_initialized():
        dist.init_process_group("nccl")


class Engines:
    def __init__(self, gpu: EmulatedGpu, live: LiveRecording) -> None:
        self._gpu, self._live = gpu, live
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._known_kind, live.kind_of = live.kind_of, self._kind_of

    def initialize(
        self,
        args: Any = None,
        model: Any = None,
        optimizer: Any = None,
        model_parameters: Any = None,
        training_data: Any = None,
        lr_scheduler: Any = None,
        distributed_port: Any = None,
        mpu: Any = None,
        dist_init_required: Any = None,
        collate_fn: Any = None,
        config: Any = None,
        mesh_param: Any = None,
        config_params: Any = None,
    ) -> tuple[DeepSpeedEngine, Any, Any, Any]:
        gpu, settings = self._gpu, read_config(config or config_params or getattr(args, "deepspeed_config", None))
        init_distributed()
        if need := refusal_of(settings):
            gpu.refuse(need)
        if mesh_param or (mpu is not None and mpu.get_data_parallel_world_size() != gpu.world_size):
            gpu.refuse("DeepSpeed beside model or sequence parallelism. `runcast predict --tp` prices its like")
        self._place(model, settings)

        parameters = list(model.parameters() if model_parameters is None else model_parameters)
        if optimizer is None:
            optimizer = configured_optimizer(settings, parameters, gpu.refuse)
        elif not hasattr(optimizer, "param_groups"):
            optimizer = optimizer(parameters)
        if optimizer is not None:
            self._train(model, optimizer, settings)
            if lr_scheduler is None:
                lr_scheduler = configured_schedule(settings, optimizer)
            elif callable(lr_scheduler):
                lr_scheduler = lr_scheduler(optimizer)
        elif settings.stage == 3 and not self._optimizers:
            gpu.note(_ONLY_INFERS)

        engine = DeepSpeedEngine(model, settings, optimizer, lr_scheduler)
        engine.collate_fn = collate_fn
        if training_data is not None:
            engine.training_dataloader = engine.deepspeed_io(training_data)
        return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler

    def zero_init(self, module: nn.Module | None = None, **options: Any) -> AbstractContextManager[None]:
        """`zero.Init` partitions a module that it is given at once, and otherwise those that are built inside it."""
        if not options.get("enabled", True):
            return nullcontext()
        if module is None:
            return self._partitioning_new_modules(options)
        self._partition(list(module.modules()), options)
        return nullcontext()

    @contextmanager
    def _partitioning_new_modules(self, options: dict[str, Any]) -> Iterator[None]:
        with built_modules() as modules:
            yield
        self._partition(modules, options)

    def _partition(self, modules: list[nn.Module], options: dict[str, Any]) -> None:
        given = options.get("config_dict_or_path") or options.get("config")
        config = read_config(given or {"fp16": {"enabled": True}})  # without a config, it makes fp16 weights
        init_distributed()
        cast_weights(modules, options.get("dtype") or config.weight_dtype or torch.float32)
        partition_weights(self._gpu, modules, config)

    def _place(self, model: nn.Module, config: DeepSpeedConfig) -> None:
        """A model that was not built under `zero.Init` is whole on the GPU for a moment."""
        cast_weights(model.modules(), config.weight_dtype)
        if not any(map(is_partitioned, model.parameters())):
            model.to(GPU)
        if config.stage == 3:
            partition_weights(self._gpu, model.modules(), config)

    def _train(self, model: nn.Module, optimizer: torch.optim.Optimizer, config: DeepSpeedConfig) -> None:
        gpu, recorder = self._gpu, self._gpu.recorder
        options = job_options_of(config, gpu.world_size)
        if self._optimizers and options != recorder.job_options:
            gpu.refuse("two DeepSpeed engines that train with different ZeRO settings")
        self._optimizers.add(optimizer)
        unpriced_bytes = buffer_bytes(config, list(model.parameters()))
        recorder.job_options, recorder.unpriced_bytes = options, unpriced_bytes
        recorder.notes.pop(_ONLY_INFERS, None)
        recorder.notes |= dict.fromkeys(notes_on(config, gpu.world_size, unpriced_bytes))
        if config.stage == 3:
            self._live.stays_whole = lambda weight: not weight.requires_grad and not is_partitioned(weight)

        share = 0.0 if config.optimizer_place == "cpu" else 1 / gpu.world_size
        trained = (each for group in optimizer.param_groups for each in group["params"] if each.requires_grad)
        follow_gradients(gpu, trained, share if config.stage >= 2 else 1.0)

        def count_state(optimizer: torch.optim.Optimizer, *args: Any) -> None:
            for tensor in tensors_in([list(state.values()) for state in optimizer.state.values()]):
                recorder.storages.count_share(tensor, share if config.stage else 1.0)

        optimizer.register_step_post_hook(count_state)

    def _kind_of(self, optimizer: torch.optim.Optimizer) -> str | None:
        """ZeRO's passes divide and move an update that is one operator."""
        kind = self._known_kind(optimizer)
        if kind is not None or optimizer not in self._optimizers:
            return kind
        self._gpu.note(f"Under DeepSpeed, {type(optimizer).__name__} is priced as one pass over its state.")
        return "adamw"
