"""Which attention layers of a transformers model see only part of the context."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from runcast.trace.trace import Sparsity, Window


def attention_windows(module: nn.Module) -> dict[str, Window]:
    """Each attention layer's window, by its path. A short trace cannot show them, so they come from the config."""
    windows = {}
    for path, part in module.named_modules():
        own = vars(part)
        config, index = getattr(own.get("config"), "__dict__", {}), own.get("layer_idx")
        if not own.get("is_causal") or not isinstance(index, int):
            continue
        kinds = config.get("layer_types") or ()
        kind = kinds[index] if 0 <= index < len(kinds) else "sliding"  # a shared block has the index -1
        chunked, sparsity = "chunked" in kind, _sparsity(part)
        tokens = (
            config.get("attention_chunk_size") if chunked else own.get("sliding_window", config.get("sliding_window"))
        )
        has_window = chunked or "sliding" in kind or (sparsity is not None and sparsity.compression > 1)
        if isinstance(tokens, int) and tokens > 0 and has_window:
            windows[path] = Window(tokens, chunked, sparsity=sparsity)
        elif sparsity:
            windows[path] = Window(0, sparsity=sparsity)
    return windows


def _sparsity(attention: nn.Module) -> Sparsity | None:
    """From the layer's `indexer` or `compressor`. With `skip_topk`, it takes the choice of an earlier layer."""
    own, config = vars(attention), attention.config
    compressor = attention._modules.get("compressor")
    indexer = (compressor or attention)._modules.get("indexer")
    compression = _figure(vars(compressor), "compress_rate") if compressor else 0
    index = vars(indexer) if indexer else {}
    selected = _figure(index, "index_topk", "token_budget")
    selected = selected or _figure(index, "topk_blocks") * _figure(index, "block_size")
    if own.get("skip_topk"):
        selected = _figure(vars(config), "index_topk")
    heads, head_dim = (
        _figure(index, "n_heads", "num_heads", "index_n_heads"),
        _figure(index, "head_dim", "index_head_dim"),
    )
    if not (selected or compression) or (indexer and not (selected and heads and head_dim)):
        return None
    return Sparsity(
        chooser="compressor" if compressor else "indexer" if indexer else "",
        selected=selected,
        compression=compression or 1,
        index_heads=heads,
        index_dim=head_dim,
        index_compression=_figure(index, "compress_rate", "index_kpool", "compress_ratio") or 1,
        latent_dim=_figure(own, "kv_lora_rank"),
        rotary_dim=_figure(vars(config), "qk_rope_head_dim"),
    )


def _figure(attributes: Mapping[str, Any], *names: str) -> int:
    """The first of those that is a number, or 0."""
    return next((value for name in names if isinstance(value := attributes.get(name), int)), 0)
