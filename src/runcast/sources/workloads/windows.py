"""Which attention layers of a transformers model see only part of the context."""

from torch import nn

from runcast.trace.trace import Window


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
        chunked = "chunked" in kind
        tokens = (
            config.get("attention_chunk_size") if chunked else own.get("sliding_window", config.get("sliding_window"))
        )
        if isinstance(tokens, int) and tokens > 0 and (chunked or "sliding" in kind):
            windows[path] = Window(tokens, chunked)
    return windows
