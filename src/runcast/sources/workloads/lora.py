"""Low-rank adapters on a frozen model, as peft adds them."""

import re
from typing import Any

import torch
from torch import nn

from runcast.base.errors import RuncastError

_SCALE = 2.0
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight")


class _Projection(nn.Linear):
    """It is kept in its own type and computes in its input's, as under autocast."""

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
    """For a weight that is read and never called: while its module runs, it is replaced by its sum with the adapter."""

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
    offered: dict[str, None] = {}
    found: set[str] = set()

    def wanted(path: str, name: str) -> bool:
        offered[name] = None
        matches = {each for each in targets if f".{path}.{name}".endswith(f".{each}")}
        found.update(matches)
        return bool(matches) or not targets

    for path, parent in list(module.named_modules()):
        own = dict(parent.named_parameters(recurse=isinstance(parent, nn.MultiheadAttention)))
        if isinstance(parent, nn.MultiheadAttention):
            for name in filter(own.__contains__, _ATTENTION_WEIGHTS):
                if wanted(path, name.removesuffix("weight")[:-1]):
                    Merged(parent, name, rank, dtype)
            continue
        for name, layer in list(parent._modules.items()):
            if layer is not None and (targets or layer is not head) and _is_linear(layer) and wanted(path, name):
                if layer not in adapted:
                    adapted[layer] = Adapted(layer, rank, dtype, dropout)
                setattr(parent, name, adapted[layer])
        for name, weight in own.items():
            stacked = weight.ndim == 3 and min(weight.shape) > 1 and not isinstance(parent, nn.Conv1d)
            of_experts = re.search("expert|moe", f"{path} {type(parent).__name__} {name}", re.IGNORECASE)
            if stacked and of_experts and wanted(path, name):
                Merged(parent, name, rank, dtype)
    if missing := sorted(set(targets) - found):
        raise RuncastError(f"no linear layer is named {', '.join(missing)}. The model has {', '.join(offered)}.")
    if not any(each.requires_grad for each in module.parameters()):
        raise RuncastError(f"lora_rank needs linear layers to adapt, and {type(module).__name__} has none.")
    return module


def _is_linear(layer: nn.Module) -> bool:
    # GPT-2's Conv1D is a linear layer with its weight transposed. A subclass with its own forward may be anything.
    return type(layer).forward is nn.Linear.forward or (type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"))
