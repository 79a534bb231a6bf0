"""flash-attn's functions, as the fused attention that they are. Their tensors are [batch, tokens, heads, dim]."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch

from runcast.sources.tracing.logical.autocast import RMS_NORM
from runcast.sources.tracing.logical.logical_operators import library_attention
from runcast.sources.tracing.recorder.dispatch_mode import current_recorder

Window = tuple[int | None, int | None]  # keys to the left and to the right of each query; -1 or None for all
_ALL: Window = (-1, -1)
_VERSIONS = {2: "2.8.3", 3: "3.0.0"}


class _FlashAttention2:
    """Libraries read these signatures to learn what the kernels can do."""

    kernel = "flash2"

    def _attend(self, q: Any, k: Any, v: Any, causal: bool, window: Window, **details: Any) -> torch.Tensor:
        left, right = (k.shape[1] if each is None or each < 0 else each for each in window)
        causal = causal or right == 0
        reach = left + 1 + (0 if causal else right)
        heads_first = (_in_half_precision(each).transpose(1, 2) for each in (q, k, v))
        details |= {"causal": causal, "window": reach if reach < k.shape[1] else 0, "kernel": self.kernel}
        return library_attention(*heads_first, **details).transpose(1, 2)

    def flash_attn_func(
        self,
        q: Any,
        k: Any,
        v: Any,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Window = _ALL,
        softcap: float = 0.0,
        **options: Any,
    ) -> torch.Tensor:
        return self._attend(q, k, v, causal, window_size, dropout=dropout_p)

    def flash_attn_varlen_func(
        self,
        q: Any,
        k: Any,
        v: Any,
        cu_seqlens_q: Any,
        cu_seqlens_k: Any,
        max_seqlen_q: int,
        max_seqlen_k: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Window = _ALL,
        softcap: float = 0.0,
        **options: Any,
    ) -> torch.Tensor:
        queries, keys = _lengths(cu_seqlens_q, len(q)), _lengths(cu_seqlens_k, len(k))
        counts = Counter(pair for pair in zip(queries, keys, strict=True) if min(pair) > 0)
        sequences = tuple((count, *pair) for pair, count in sorted(counts.items()))
        return self._attend(q[None], k[None], v[None], causal, window_size, dropout=dropout_p, sequences=sequences)[0]

    def flash_attn_qkvpacked_func(self, qkv: Any, *args: Any, **options: Any) -> torch.Tensor:
        return self.flash_attn_func(*qkv.unbind(2), *args, **options)

    def flash_attn_kvpacked_func(self, q: Any, kv: Any, *args: Any, **options: Any) -> torch.Tensor:
        return self.flash_attn_func(q, *kv.unbind(2), *args, **options)

    def flash_attn_varlen_qkvpacked_func(
        self, qkv: Any, cu_seqlens: Any, max_seqlen: int, *args: Any, **options: Any
    ) -> torch.Tensor:
        q, k, v = qkv.unbind(1)
        return self.flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)

    def flash_attn_varlen_kvpacked_func(self, q: Any, kv: Any, *args: Any, **options: Any) -> torch.Tensor:
        return self.flash_attn_varlen_func(q, *kv.unbind(1), *args, **options)

    def flash_attn_with_kvcache(
        self, q: Any, k_cache: Any, v_cache: Any, k: Any = None, v: Any = None, **options: Any
    ) -> torch.Tensor:
        """Every request is taken to be as long as the longest."""
        cached = options.get("cache_seqlens")
        if isinstance(cached, torch.Tensor):
            cached = None if (values := _values(cached)) is None else int(values.max())
        keys = k_cache.shape[1] if cached is None else cached + (0 if k is None else k.shape[1])
        causal, window = options.get("causal", False), options.get("window_size", _ALL)
        return self._attend(q, k_cache[:, :keys], v_cache[:, :keys], causal, window)


class _FlashAttention3(_FlashAttention2):
    """It has no dropout, so the arguments that follow move up."""

    kernel = "flash3"

    def flash_attn_func(  # type: ignore[override]
        self,
        q: Any,
        k: Any,
        v: Any,
        softmax_scale: float | None = None,
        causal: bool = False,
        *,
        window_size: Window = _ALL,
        softcap: float = 0.0,
        **options: Any,
    ) -> torch.Tensor:
        return self._attend(q, k, v, causal, window_size)


def _in_half_precision(tensor: torch.Tensor) -> torch.Tensor:
    """The kernels take nothing else. So a script that gets here in fp32 was written for an older autocast."""
    if tensor.dtype != torch.float32:
        return tensor
    if not torch.is_autocast_enabled("cuda"):
        raise RuntimeError("FlashAttention only supports fp16 and bf16, and it was given fp32.")
    if RMS_NORM.widens:
        RMS_NORM.widens = False
        _note(
            "flash-attn was given fp32, which it refuses. Since torch 2.12, autocast widens rms_norm to that. "
            "The script is priced as under an older torch."
        )
    return tensor.to(torch.get_autocast_dtype("cuda"))


def _note(text: str) -> None:
    if (recorder := current_recorder()) is not None:
        recorder.notes[text] = None


def _values(tensor: torch.Tensor) -> torch.Tensor | None:
    """Without the wait that reading them would be on a GPU."""
    recorder: Any = current_recorder()
    return tensor if recorder is None else recorder.values_of(tensor)


def _lengths(starts: torch.Tensor, tokens: int) -> list[int]:
    if (values := _values(starts)) is not None:
        return [end - start for start, end in pairwise(values.tolist())]
    _note("The lengths of flash-attn's packed sequences are not known, and are taken to be equal.")
    count = len(starts) - 1
    return [-(-tokens // count)] * count


def index_first_axis(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return tensor[indices]


def unpad_input(hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: Any = None) -> tuple[Any, ...]:
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    indices = attention_mask.flatten().nonzero().flatten()
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, starts, int(lengths.max()), lengths


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put((indices,), hidden_states).unflatten(0, (batch, seqlen))


def fill(module: ModuleType, refuse: Callable[[str], Any]) -> None:
    """The module's name tells the release. Any other name in it can be imported, and ends the run when it is called."""

    def missing(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__new__": lambda *args, **kwargs: refuse(f"{module.__name__}.{name}")})

    version = 3 if module.__name__ == "flash_attn_interface" or "3" in module.__name__ else 2
    library = _FlashAttention3() if version == 3 else _FlashAttention2()
    functions = {name: getattr(library, name) for name in dir(library) if name.startswith("flash_attn_")}
    functions |= {each.__name__: each for each in (index_first_axis, unpad_input, pad_input)}
    vars(module).update(functions, __getattr__=missing, __version__=_VERSIONS[version])
