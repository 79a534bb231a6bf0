"""Really running a workload: the loss, the optimizer and one step."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from runcast.base.errors import RuncastError
from runcast.sources.workloads.copying import copy_module
from runcast.sources.workloads.losses import lending_to_loss
from runcast.sources.workloads.tensors import DTYPES, like, map_tensors, tensors_in
from runcast.sources.workloads.workload import Workload, in_mode
from runcast.trace.optimizer_kinds import OPTIMIZER_KINDS

# Small enough that random weights stay finite over a long timing run.
_LEARNING_RATE = 1e-5
OPTIMIZERS: Mapping[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
}


def make_optimizer(name: str, parameters: Iterable[torch.Tensor], **settings: Any) -> torch.optim.Optimizer | None:
    """An optimizer over those parameters that need gradients. Plain SGD has no momentum, as in torch."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained or name == "none":
        return None
    kind = OPTIMIZER_KINDS[name]
    if kind.eight_bit or kind.paged:
        raise RuncastError(f"{name} is an optimizer of bitsandbytes, which runcast can predict but not run.")
    own: dict[str, Any] = {}
    if kind.fused:
        own["fused"] = True
    elif kind.rule == "sgd" and kind.states:
        own["momentum"] = 0.9
    return OPTIMIZERS.get(kind.rule, torch.optim.Adafactor)(trained, lr=_LEARNING_RATE, **own | settings)


@dataclass(frozen=True, slots=True)
class RunnableStep:
    """A workload that is ready to run. Calling it runs one step, and does not wait for a GPU to finish."""

    workload: Workload  # on the device, and safe to run
    device: torch.device
    optimizer: torch.optim.Optimizer | None
    _loss_parameters: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)  # the caller's, and copies

    def __call__(self) -> Any:
        """The model's output, or the loss in training."""
        if self.workload.options.mode != "train":
            return self.forward()
        loss = self.forward()
        loss.backward()
        self.update()
        return loss.detach()

    def forward(self) -> Any:
        """The first part of a step. In training it returns the loss."""
        workload, options = self.workload, self.workload.options
        call: Any = workload.module.generate if options.mode == "generate" else workload.module
        with torch.set_grad_enabled(options.mode == "train"), self._precision():
            output = call(*workload.args, **workload.kwargs)
            if options.mode != "train":
                return output
            with lending_to_loss(workload, self._copy_for_loss):
                return workload.loss(output)

    def _copy_for_loss(self, parameter: torch.Tensor) -> torch.Tensor:
        if parameter not in self._loss_parameters:
            copy = self._loss_parameters[parameter] = like(parameter, parameter.detach().to(self.device, copy=True))
            if self.optimizer is not None and copy.requires_grad:
                self.optimizer.add_param_group({"params": [copy]})
        return self._loss_parameters[parameter]

    def update(self) -> None:
        """The last part of a training step: the optimizer, then dropping the gradients."""
        if self.optimizer is not None:
            self.optimizer.step()
        self.workload.module.zero_grad()
        for tensor in tensors_in((self.workload.args, self.workload.kwargs, self._loss_parameters)):
            tensor.grad = None

    def _precision(self) -> AbstractContextManager[Any]:
        options = self.workload.options
        return torch.autocast(self.device.type, DTYPES[options.compute_dtype]) if options.autocast else nullcontext()


@contextmanager
def running(workload: Workload, device: torch.device | str = "cpu") -> Iterator[RunnableStep]:
    """A runnable step on `device`. The caller's module, gradients and random state are left as they were."""
    device, options = torch.device(device), workload.options
    module, train = workload.module, options.mode == "train"
    tensors = [*module.parameters(), *module.buffers(), *tensors_in((workload.args, workload.kwargs))]
    if any(tensor.is_meta for tensor in tensors):
        raise RuncastError(f"{workload.name} or its input is on the meta device. Running it needs real tensors.")
    moves = any(tensor.device != torch.empty(0, device=device).device for tensor in tensors)
    if workload.borrowed and (train or moves):
        updated = train and options.optimizer != "none"
        module = copy_module(
            module, lambda tensor: tensor.detach().to(device, copy=updated or not isinstance(tensor, nn.Parameter))
        )
        for part in module.modules():
            if isinstance(part, nn.RNNBase):  # or cuDNN would pack the copied weights again in every call
                part.flatten_parameters()
    elif moves:
        module.to(device)
    args, kwargs = map_tensors(lambda tensor: like(tensor, tensor.to(device)), (workload.args, dict(workload.kwargs)))
    optimizer = make_optimizer(options.optimizer, module.parameters()) if train else None
    shared = module is workload.module and workload.borrowed
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(in_mode(module, options.mode))
        if shared:
            stack.enter_context(_scratch_buffers(module))
        if options.dtype == "tf32":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")
        yield RunnableStep(replace(workload, module=module, args=args, kwargs=kwargs), device, optimizer)


@contextmanager
def _scratch_buffers(module: nn.Module) -> Iterator[None]:
    """A forward pass may write to its buffers, as a running count or a cache does."""
    held = [(part, name, buffer) for part in module.modules() for name, buffer in part._buffers.items()]
    copies = {buffer: buffer.clone() for buffer in module.buffers() if not nn.parameter.is_lazy(buffer)}
    try:
        for part, name, buffer in held:
            if buffer is not None:
                part._buffers[name] = copies.get(buffer, buffer)
        yield
    finally:
        for part, name, buffer in held:
            part._buffers[name] = buffer
