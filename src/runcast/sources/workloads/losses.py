"""What a training step differentiates, and the parameters that a loss brings with it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from runcast.base.errors import RuncastError
from runcast.base.options import choose
from runcast.sources.workloads.factories import find_function
from runcast.sources.workloads.naming import is_factory
from runcast.sources.workloads.tensors import map_tensors, tensors_in
from runcast.sources.workloads.workload import Loss, Workload


def default_loss(output: Any) -> torch.Tensor:
    """The output's own loss, else the sum of all its tensors that have gradients, so that every head is trained."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [loss] if isinstance(loss, torch.Tensor) else tensors_in(output)
    if not tensors:
        raise RuncastError(f"the model returned {type(output).__name__}, with no tensor to train on. Pass loss=.")
    heads = [tensor.values() if tensor.is_nested else tensor for tensor in tensors if tensor.requires_grad]
    first, *others = (head.sum() if head.ndim else head for head in heads or tensors[:1])
    return sum(others, first)


def classification_loss(output: Any) -> torch.Tensor:
    """Cross-entropy, for an image model that takes no labels itself."""
    if not isinstance(output, torch.Tensor) or output.ndim != 2:
        return default_loss(output)
    return nn.functional.cross_entropy(output, torch.zeros(len(output), dtype=torch.long, device=output.device))


def _scores(output: Any) -> torch.Tensor:
    logits = output.get("logits") if isinstance(output, Mapping) else None
    tensors = [each for each in tensors_in(output if logits is None else logits) if each.ndim and each.requires_grad]
    if not tensors:
        raise RuncastError("the model returned no scores that have gradients. Give a loss as file.py:function.")
    return tensors[0]


def _cross_entropy(output: Any) -> torch.Tensor:
    """The classes are the last axis, or the channels of images."""
    scores = _scores(output)
    scores = scores if scores.ndim > 3 else scores.reshape(-1, scores.shape[-1])
    return nn.functional.cross_entropy(scores, scores.new_zeros(len(scores), *scores.shape[2:], dtype=torch.long))


def _mean_squared_error(output: Any) -> torch.Tensor:
    scores = _scores(output)
    return nn.functional.mse_loss(scores, torch.zeros_like(scores))


_NAMED = {"cross-entropy": _cross_entropy, "mse": _mean_squared_error}


def named_loss(name: str) -> Loss:
    """A usual loss on the model's first output, or a function of the user's as file.py:name."""
    if is_factory(name):
        return find_function(name, "the loss of a model's output")[1]
    try:
        return _NAMED[choose("loss", name, tuple(_NAMED))]
    except RuncastError as error:
        raise RuncastError(f"{error} A function of your own is file.py:name.") from None


def lending_to_loss(
    workload: Workload, stand_in: Callable[[torch.Tensor], torch.Tensor]
) -> AbstractContextManager[Any]:
    """In the block, the loss finds the running module's parameters, and a `stand_in` for each of its own."""
    if workload.loss in (default_loss, classification_loss, *_NAMED.values()):
        return nullcontext()
    running = dict(workload.module.named_parameters())
    known: dict[torch.Tensor, torch.Tensor] = {each: each for each in running.values()}
    known |= {each: running[name] for each, name in workload.originals.items() if name in running}

    def swap(tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in known:
            if nn.parameter.is_lazy(tensor) or not isinstance(tensor, nn.Parameter):
                return tensor
            known[tensor] = made = stand_in(tensor)
            known[made] = made
        return known[tensor]

    return _Swapping(swap)


class _Swapping(TorchFunctionMode):
    def __init__(self, swap: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._swap = swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self._swap, (args, kwargs or {}))
        return func(*args, **kwargs)
