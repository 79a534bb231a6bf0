"""What `deepspeed.initialize` returns. It casts the model, counts micro-batches, and steps the optimizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, DistributedSampler

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.cuda.places import GPU
from runcast.sources.emulation.libraries.deepspeed.config import DeepSpeedConfig
from runcast.sources.emulation.libraries.deepspeed.optimizers import DeepSpeedOptimizer
from runcast.sources.emulation.patching import Inert, always, nothing

_MODEL_FILE = "mp_rank_00_model_states.pt"


def _new_counter() -> int:
    """Skipping ahead moves it on, as it does the script's own counters. Scripts end their loops by the engine's."""
    probes.UPDATES.append(probes.CounterUpdate(is_linear=True, is_item=False))
    return len(probes.UPDATES) - 1


class DeepSpeedEngine(nn.Module):
    """Its public names are DeepSpeed's. Any other attribute is the model's, as there."""

    local_rank = global_rank = skipped_steps = 0
    mp_world_size = 1
    monitor = tput_timer = timers = Inert()

    def __init__(
        self, module: nn.Module, config: DeepSpeedConfig, optimizer: torch.optim.Optimizer | None, schedule: Any
    ) -> None:
        super().__init__()
        self.module, self.config, self._settings = module, config.settings, config
        self.basic_optimizer, self.lr_scheduler = optimizer, schedule
        is_wrapped = optimizer is not None and (config.stage or config.weight_dtype)
        self.optimizer = DeepSpeedOptimizer(optimizer) if optimizer and is_wrapped else optimizer
        self.device = torch.device(GPU, torch.cuda.current_device())
        self.world_size = self.dp_world_size = dist.get_world_size()
        self.data_parallel_group = dist.group.WORLD
        self.micro_steps = self.global_steps = self.global_samples = 0
        self.training_dataloader: DataLoader[Any] | None = None
        self.collate_fn: Callable[..., Any] | None = None
        self._sizes = config.batch_sizes(self.world_size)
        self._is_boundary: bool | None = None  # where the script says so itself
        self._has_stepped = False
        self._report_count = probes.accumulation_counter("micro_steps")
        self._counters = {name: _new_counter() for name in ("micro_steps", "global_steps", "global_samples")}
        self._autocast = config.is_on("torch_autocast.enabled"), config.dtype("torch_autocast.dtype")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.fp16_enabled() and self._settings.is_on("fp16.auto_cast"):
            args = tree_map_only(torch.Tensor, lambda each: each.half() if each.is_floating_point() else each, args)
        is_enabled, dtype = self._autocast
        with torch.autocast(GPU, dtype, enabled=is_enabled):  # an autocast round the engine has no effect inside
            return self.module(*args, **kwargs)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        if scale_wrt_gas and self._sizes.accumulate > 1:
            loss = loss / self._sizes.accumulate
        loss.backward(retain_graph=retain_graph)
        return loss

    def step(self, lr_kwargs: Any = None) -> None:
        if self.basic_optimizer is None:
            raise RuntimeError("DeepSpeed's engine has no optimizer. Pass it one, or name one in the config.")
        self._has_stepped = self.is_gradient_accumulation_boundary()
        self.micro_steps += 1
        for name, number in self._counters.items():
            probes.counted(number, self, name, getattr(self, name))
        if self._is_boundary is None:
            self._report_count(self, self._sizes.accumulate)
        if not self._has_stepped:
            return
        self.global_steps += 1
        self.global_samples += self._sizes.train_batch
        self.basic_optimizer.step()
        self.basic_optimizer.zero_grad()
        if self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs or {})

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._is_boundary is not None:
            return self._is_boundary
        is_counted = self._settings.is_on("managed_gradient_accumulation", default=True)
        return not is_counted or (self.micro_steps + 1) % self._sizes.accumulate == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._is_boundary = is_boundary

    def was_step_applied(self) -> bool:
        return self._has_stepped

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()

    def compile(self, backend: Any = "inductor", compile_kwargs: Any = None, *args: Any, **options: Any) -> None:
        self.module.compile(**{"backend": backend, **(compile_kwargs or {})})

    def deepspeed_io(
        self, dataset: Any, batch_size: int | None = None, *, data_sampler: Any = None, **options: Any
    ) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            batch_size or self._sizes.micro_batch,
            sampler=data_sampler or DistributedSampler(dataset, self.world_size, rank=0),
            collate_fn=options.get("collate_fn") or self.collate_fn,
            num_workers=options.get("num_local_io_workers") or 2,
            pin_memory=True,
            drop_last=self._settings.is_on("dataloader_drop_last"),
        )

    def train_batch_size(self) -> int:
        return self._sizes.train_batch

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._sizes.micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._sizes.accumulate

    def get_batch_info(self) -> tuple[int, int, int]:
        return self._sizes

    def set_train_batch_size(self, train_batch_size: int) -> None:
        accumulate = train_batch_size // (self._sizes.micro_batch * self.world_size)
        self._sizes = self._sizes._replace(train_batch=train_batch_size, accumulate=accumulate)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        train_batch = micro_batch_size * self._sizes.accumulate * self.world_size
        self._sizes = self._sizes._replace(train_batch=train_batch, micro_batch=micro_batch_size)

    def zero_optimization_stage(self) -> int:
        return self._settings.stage

    def zero_optimization(self) -> bool:
        return self._settings.stage > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self._settings.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._settings.stage == 3

    def zero_cpu_offload(self) -> bool:
        return self._settings.optimizer_place == "cpu"

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._settings.is_on("zero_optimization.stage3_gather_16bit_weights_on_model_save")

    def fp16_enabled(self) -> bool:
        return self._settings.weight_dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._settings.weight_dtype == torch.bfloat16

    def gradient_clipping(self) -> float:
        return float(self._settings.get("gradient_clipping", 1.0))

    def steps_per_print(self) -> int | None:
        return self._settings.get("steps_per_print")

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.basic_optimizer.param_groups] if self.basic_optimizer else []

    get_global_grad_norm = always(0.5)  # as anything reads that depends on the weights
    wall_clock_breakdown = always(False)
    destroy = empty_partition_cache = allreduce_gradients = nothing

    def module_state_dict(self, *args: Any, exclude_frozen_parameters: bool = False, **options: Any) -> dict[str, Any]:
        frozen = {name for name, each in self.module.named_parameters() if not each.requires_grad}
        state = self.module.state_dict()
        return {name: each for name, each in state.items() if not (exclude_frozen_parameters and name in frozen)}

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict = module_state_dict

    def save_16bit_model(self, save_dir: Any, save_filename: str = "pytorch_model.bin", **options: Any) -> bool:
        Path(save_dir).mkdir(parents=True, exist_ok=True)
        torch.save(self.module_state_dict(**options), Path(save_dir, save_filename))
        return True

    def save_checkpoint(
        self,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Only the script's own state is written, which it may read back."""
        folder = Path(save_dir, f"global_step{self.global_steps}" if tag is None else str(tag))
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({"global_steps": self.global_steps, **(client_state or {})}, folder / _MODEL_FILE)
        if save_latest:
            Path(save_dir, "latest").write_text(folder.name)
        return True

    def load_checkpoint(self, load_dir: Any, tag: Any = None, *args: Any, **options: Any) -> tuple[Any, Any]:
        """Returns the file that was read and the script's state in it, or None twice if there is no checkpoint."""
        if tag is None and (latest := Path(load_dir, "latest")).is_file():
            tag = latest.read_text().strip()
        file = min(Path(load_dir, str(tag)).glob(f"*{_MODEL_FILE}"), default=None)
        if file is None:
            return None, None
        state = torch.load(file, map_location="cpu", weights_only=False)
        self.global_steps = state.get("global_steps", 0)
        return str(file), state


class RepeatingLoader:
    def __init__(self, loader: Any) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)
