"""The largest workload that the server takes. It is checked before a question is queued."""

from collections.abc import Mapping
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import positive

LIMITS = {"batch": 4096, "seq": 131_072, "new_tokens": 8192, "image_size": 2048, "lora_rank": 1024}
MAX_TOKENS = 2**20


def check_sizes(options: Mapping[str, Any]) -> None:
    given = {name: options.get(name) or 1 for name in LIMITS}
    if isinstance(lengths := given["seq"], list | tuple):
        given |= {"seq": max(positive("each length in seq", length) for length in lengths), "batch": len(lengths)}
    sizes = {name: positive(name, size) for name, size in given.items()}
    for name, limit in LIMITS.items():
        if sizes[name] > limit:
            raise RuncastError(f"{name} is over this server's limit of {limit:,}. Run the command yourself.")
    if sizes["batch"] * (sizes["seq"] + sizes["new_tokens"]) > MAX_TOKENS:
        raise RuncastError(f"the batch is over this server's limit of {MAX_TOKENS:,} tokens in all.")
