"""The type that mlx-lm's converter gives each tensor."""

from collections.abc import Iterator

from runcast.runtimes.local.formats import block_of, stored
from runcast.runtimes.local.gguf_names import Weight
from runcast.runtimes.local.llama_cpp_mixes import gets_more_bits
from runcast.runtimes.local.outline import Outline
from runcast.trace.stored_weights import StoredTensor


def mlx_tensors(outline: Outline, mix: str) -> Iterator[StoredTensor]:
    plain_type = "f16" if mix == "mlx-f16" else "bf16"
    for weight in outline.weights:
        wanted = _quantized_type(weight, mix, len(outline.layers))
        if wanted is None or weight.shape[-1] % block_of(wanted).elements:
            wanted = plain_type
        yield stored(weight.name, weight.shape, wanted)


def _quantized_type(weight: Weight, mix: str, layers: int) -> str | None:
    """Only linear layers and embeddings are quantised."""
    kind = weight.kind
    if len(weight.shape) < 2 or weight.name.endswith("bias") or "conv" in kind or kind == "ssm_a":
        return None
    if weight.is_mxfp4:
        return "mlx-mxfp4"
    if mix in ("mlx-bf16", "mlx-f16"):
        return None
    if kind == "ffn_gate_inp":  # most of mlx-lm's mixtures of experts ask for this
        return "mlx-8bit"
    if mix.startswith("mlx-mxfp4-q"):
        return "mlx-mxfp4" if "_exps" in kind else f"mlx-{mix[-1]}bit"
    if mix.startswith("mlx-mixed"):
        _, low_bits, high_bits = mix.split("_")
        is_sensitive = kind.startswith(("attn_v", "ffn_down")) and gets_more_bits(weight.layer or 0, layers)
        return f"mlx-{high_bits if is_sensitive or kind == 'output' else low_bits}bit"
    return mix
