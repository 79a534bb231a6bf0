"""The cache and the working memory of mlx-lm, from its source. Neither is measured."""

from math import prod

from runcast.runtimes.local.cache_sizes import cache_cells, key_and_value_bytes
from runcast.runtimes.local.formats import is_quantized
from runcast.runtimes.local.model import Layer, LocalModel, is_routed
from runcast.runtimes.local.setup import LocalSetup

_ITEM_BYTES = 2
_FUSED_HEAD_DIMS = (64, 80, 128)  # for which a prompt's attention keeps no matrix of scores


def mlx_cache_bytes(model: LocalModel, setup: LocalSetup) -> int:
    """ggml's types stand for MLX's, whose scale and bias for 64 elements take as much as a scale for 32."""
    total = 0
    for layer in model.layers:
        scanned = layer.scan.state_elements if layer.scan else 0
        total += setup.sequences * (4 * scanned + _ITEM_BYTES * (layer.state_elements - scanned))
        if layer.attention and layer.attention.has_own_cache:
            total += sum(key_and_value_bytes(layer.attention, setup))
    return total


def mlx_working_bytes(model: LocalModel, setup: LocalSetup) -> int:
    """That of the widest layer, in the last step of a prompt that fills the context.

    Such a step evaluates only the caches, so there are logits for one token of each sequence.
    """
    tokens = min(setup.ubatch_size, setup.context) * setup.sequences
    forms = {(layer.attention, layer.has_experts): layer for layer in model.layers}
    widest = max(max(_mixer_size(each, setup), _feed_forward_size(each, model)) for each in forms.values())
    return _ITEM_BYTES * tokens * (3 * model.hidden_size + widest) + 4 * setup.sequences * model.vocabulary


def _mixer_size(layer: Layer, setup: LocalSetup) -> int:
    """In elements for each token."""
    size = 3 * layer.scan.token_elements if layer.scan else 0
    if attention := layer.attention:
        size += (attention.heads + attention.kv_heads) * (attention.key_dim + attention.value_dim)
        is_fused = attention.key_dim == attention.value_dim and attention.key_dim in _FUSED_HEAD_DIMS
        if not is_fused or is_quantized(setup.cache_type):
            size += attention.heads * cache_cells(attention.window, setup)
    return size


def _feed_forward_size(layer: Layer, model: LocalModel) -> int:
    """The gate, the up projection and their product. Experts also sort a copy of each token, and give a result each."""
    size = 0
    for tensor in layer.tensors:
        if ".ffn_down" not in tensor.name or not tensor.name.endswith("weight"):
            continue
        if is_routed(tensor):
            size += model.experts_per_token * (3 * tensor.shape[-1] + 2 * prod(tensor.shape[1:-1]))
        else:
            size += 3 * tensor.shape[-1]
    return size
