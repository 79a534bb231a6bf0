"""Selective checkpointing chooses among torch's own operators, and never sees the logical one that stands for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_KEY = "runcast::attention"


def _mode(kind: type) -> Any:
    return next((each for each in _get_current_dispatch_mode_stack() if isinstance(each, kind)), None)


def keep_attention(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """In the forward pass, the outputs stay alive if the policy saves those of the GPU's kernel."""
    if (mode := _mode(checkpoint._CachingTorchDispatchMode)) is not None:
        context = checkpoint.SelectiveCheckpointContext(is_recompute=False)
        policy = mode.policy_fn(context, torch.ops.aten._scaled_dot_product_flash_attention.default, *inputs)
        saves = policy is True or getattr(policy, "name", "").endswith("_SAVE")
        mode.storage.setdefault(_KEY, []).append([each.untyped_storage() for each in outputs] if saves else None)


def attention_was_kept() -> bool:
    """While recomputing. What was kept is let go, since new outputs take its place."""
    mode = _mode(checkpoint._CachedTorchDispatchMode)
    return mode is not None and bool(mode.storage.get(_KEY)) and mode.storage[_KEY].pop(0) is not None
