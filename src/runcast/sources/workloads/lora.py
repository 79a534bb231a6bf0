"""Low-rank adapters on a frozen model, as peft adds them."""

import re
from typing import Any

import torch
from torch import nn

from runcast.base.errors import RuncastError

_SCALE = 2.0
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight")


class _Projection(nn.Linear):
    """A linear layer that is kept in its own type and computes in its input's, as under autocast."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(input, self.weight.to(input.dtype))


class Adapted(nn.Module):
    """`base_layer(x) + lora_b(lora_a(x))`, scaled."""

    def __init__(self, base_layer: nn.Module, rank: int, dtype: torch.dtype | None, dropout: float) -> None:
        super().__init__()
        weight = base_layer.get_parameter("weight")
        outputs, inputs = weight.shape if isinstance(base_layer, nn.Linear) else weight.shape[::-1]
        self.base_layer, self.dropout = base_layer, dropout
        self.lora_a = _Projection(inputs, rank, bias=False, device=weight.device, dtype=dtype or weight.dtype)
        self.lora_b = _Projection(rank, outputs, bias=False, device=weight.device, dtype=dtype or weight.dtype)
        nn.init.zeros_(self.lora_b.weight)
        self.train(base_layer.training)

    # Some models read these from their layers, for a dtype or a size.
    @property
    def weight(self) -> torch.Tensor:
        return self.base_layer.get_parameter("weight")

    @property
    def bias(self) -> torch.Tensor | None:
        return getattr(self.base_layer, "bias", None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.base_layer(x)
        if self.dropout and self.training:  # peft widens the input to the adapter's type first
            dropped = nn.functional.dropout(x.to(self.lora_a.weight.dtype), self.dropout)
            x = dropped.to(x.dtype)
        return result + self.lora_b(self.lora_a(x)) * _SCALE


class Merged(nn.Module):
    """An adapter for a weight that is read and never called. While its module runs, the weight is their sum."""

    def __init__(self, module: nn.Module, path: str, rank: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        weight = module.get_parameter(path)
        *experts, rows, columns = weight.shape
        self.holder, _, self.name = path.rpartition(".")
        self.lora_a = nn.Parameter(weight.new_empty(*experts, rank, columns, dtype=dtype).normal_(std=1 / rank))
        self.lora_b = nn.Parameter(weight.new_zeros(*experts, rows, rank, dtype=dtype))
        module.add_module(f"lora_{path.replace('.', '_')}", self)
        module.register_forward_pre_hook(self._merge)
        module.register_forward_hook(self._unmerge, always_call=True)

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        device = "cpu" if weight.is_meta else weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        merged = weight.to(dtype, copy=True)
        add = merged.baddbmm_ if weight.ndim == 3 else merged.addmm_
        return add(self.lora_b.to(dtype), self.lora_a.to(dtype), alpha=_SCALE)

    def _merge(self, module: nn.Module, *_: Any) -> None:
        holder = module.get_submodule(self.holder)
        vars(holder)[self.name] = self(holder._parameters[self.name])  # an attribute hides a parameter

    def _unmerge(self, module: nn.Module, *_: Any) -> None:
        vars(module.get_submodule(self.holder)).pop(self.name, None)


class _Targets:
    """The ends of the paths to adapt, with what has been held against them. No targets include everything."""

    def __init__(self, targets: tuple[str, ...]) -> None:
        self._targets = targets
        self._offered: dict[str, None] = {}
        self._found: set[str] = set()

    def include(self, path: str, name: str) -> bool:
        self._offered[name] = None
        matches = {each for each in self._targets if f".{path}.{name}".endswith(f".{each}")}
        self._found.update(matches)
        return bool(matches) or not self._targets

    def check_all_found(self) -> None:
        if missing := sorted(set(self._targets) - self._found):
            offered = ", ".join(self._offered)
            raise RuncastError(f"no linear layer is named {', '.join(missing)}. The model has {offered}.")


def add_adapters(
    module: nn.Module, rank: int, *, trained: bool, targets: tuple[str, ...] = (), dropout: float = 0
) -> nn.Module:
    """Freeze the module and adapt, in place, the layers whose paths end in a target.

    With no targets, that is every linear layer but a language model's output head.
    """
    module.requires_grad_(False)
    dtype = torch.float32 if trained else None  # 16-bit adapters would train badly
    if _is_linear(module):
        return Adapted(module, rank, dtype, dropout)
    head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
    adapted: dict[nn.Module, Adapted] = {}
    chosen = _Targets(targets)
    for path, parent in list(module.named_modules()):
        merged = _weights_read_directly(path, parent)
        for name, layer in _linear_children(parent):
            if (targets or layer is not head) and chosen.include(path, name):
                if layer not in adapted:
                    adapted[layer] = Adapted(layer, rank, dtype, dropout)
                setattr(parent, name, adapted[layer])
        for weight_name, target_name in merged.items():
            if chosen.include(path, target_name):
                Merged(parent, weight_name, rank, dtype)
    chosen.check_all_found()
    if not any(each.requires_grad for each in module.parameters()):
        raise RuncastError(f"lora_rank needs linear layers to adapt, and {type(module).__name__} has none.")
    return module


def _linear_children(parent: nn.Module) -> list[tuple[str, nn.Module]]:
    if isinstance(parent, nn.MultiheadAttention):  # it never calls its output projection
        return []
    return [(name, layer) for name, layer in parent._modules.items() if layer is not None and _is_linear(layer)]


def _weights_read_directly(path: str, parent: nn.Module) -> dict[str, str]:
    """The weights of torch's attention and of stacked experts, each with the name by which a target knows it."""
    if isinstance(parent, nn.MultiheadAttention):
        own = dict(parent.named_parameters())
        return {name: name.removesuffix("weight")[:-1] for name in _ATTENTION_WEIGHTS if name in own}
    found = {}
    for name, weight in parent.named_parameters(recurse=False):
        stacked = weight.ndim == 3 and min(weight.shape) > 1 and not isinstance(parent, nn.Conv1d)
        if stacked and re.search("expert|moe", f"{path} {type(parent).__name__} {name}", re.IGNORECASE):
            found[name] = name
    return found


def _is_linear(layer: nn.Module) -> bool:
    # GPT-2's Conv1D is a linear layer with its weight transposed. A subclass with its own forward may be anything.
    return type(layer).forward is nn.Linear.forward or (type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"))
