"""flash-attn's functions, as the fused attention that they are. Their tensors are [batch, tokens, heads, dim]."""

from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch

from runcast.sources.tracing.recorder.dispatch_mode import current_recorder


def _note(text: str) -> None:
    if (recorder := current_recorder()) is not None:
        recorder.notes[text] = None


def flash_attn_func(
    q: Any, k: Any, v: Any, dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False, **options: Any
) -> torch.Tensor:
    if 0 <= options.get("window_size", (-1, -1))[0] < k.shape[1]:
        _note("flash-attn's sliding window is not counted: attention is priced over the whole sequence.")
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    attend: Any = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, None, dropout_p, causal, enable_gqa=q.shape[2] != k.shape[2]).transpose(1, 2)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **options: Any,
) -> torch.Tensor:
    _note("flash-attn's packed attention is counted sequence by sequence, where a GPU has one kernel.")
    queries, keys = ([end - start for start, end in pairwise(each.tolist())] for each in (cu_seqlens_q, cu_seqlens_k))
    parts = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    return torch.cat([flash_attn_func(*(each[None] for each in part), *args, **options)[0] for part in parts])


def flash_attn_qkvpacked_func(qkv: Any, *args: Any, **options: Any) -> torch.Tensor:
    return flash_attn_func(*qkv.unbind(2), *args, **options)


def flash_attn_kvpacked_func(q: Any, kv: Any, *args: Any, **options: Any) -> torch.Tensor:
    return flash_attn_func(q, *kv.unbind(2), *args, **options)


def flash_attn_varlen_qkvpacked_func(qkv: Any, cu_seqlens: Any, max_seqlen: int, *args: Any, **options: Any) -> Any:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)


def fill(module: ModuleType, refuse: Callable[[str], Any]) -> None:
    """Any other name can be imported, and ends the run when it is called."""

    def missing(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__new__": lambda *args, **kwargs: refuse(f"{module.__name__}.{name}")})

    own = {name: function for name, function in globals().items() if name.startswith("flash_attn_")}
    vars(module).update(own, __getattr__=missing, __version__="2.8.3")
