"""How much each layer keeps of its sequences, in llama.cpp and in MLX."""

from functools import lru_cache

from runcast.runtimes.local.formats import stored_bytes
from runcast.runtimes.local.model import LayerAttention, LocalModel
from runcast.runtimes.local.setup import LocalSetup

_CELLS_STEP = 256  # llama.cpp pads its caches to this, and MLX grows its own by it


def cache_cells(window: int, setup: LocalSetup) -> int:
    """The tokens that one sequence has room for. A sliding cache also holds the tokens that are being read in."""
    tokens = min(setup.context, window + setup.ubatch_size) if window else setup.context
    return padded_cells(tokens)


def padded_cells(tokens: int) -> int:
    return -(-tokens // _CELLS_STEP) * _CELLS_STEP


def key_and_value_bytes(attention: LayerAttention, setup: LocalSetup) -> tuple[int, int]:
    """Of all sequences. A latent cache has its values inside its keys."""
    rows = setup.sequences * cache_cells(attention.window, setup)
    keys = rows * stored_bytes(attention.kv_heads * attention.key_dim, setup.cache_type)
    values = rows * stored_bytes(attention.kv_heads * attention.value_dim, setup.cache_type)
    return keys, 0 if attention.is_latent else values


@lru_cache(maxsize=64)
def widest_values(model: LocalModel) -> int:
    """The most elements that a token's values have in any layer."""
    attentions = (layer.attention for layer in model.layers if layer.attention)
    return max((each.kv_heads * each.value_dim for each in attentions), default=0)


@lru_cache(maxsize=64)
def slides_any_window(model: LocalModel) -> bool:
    return any(layer.attention and layer.attention.window for layer in model.layers)
