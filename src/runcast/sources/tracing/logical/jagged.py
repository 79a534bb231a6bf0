"""Jagged nested tensors: attention over each of their sequences, and stand-ins without values."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch.nested._internal import ops

from runcast.sources.tracing.recorder.dispatch_mode import current_recorder


def jagged_on_meta(tensor: Any) -> torch.Tensor:
    moved = tensor.detach().to("meta")
    return moved.requires_grad_(tensor.requires_grad)


@contextmanager
def jagged_attention() -> Iterator[None]:
    """A GPU has one kernel for it. Other devices convert to another layout, or refuse."""
    original = ops.jagged_scaled_dot_product_attention

    def attend(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        recorder = current_recorder()
        if recorder is None or any(each.ndim != 4 or each._ragged_idx != 2 for each in (query, key, value)):
            return original(query, key, value, *args, **kwargs)
        recorder.notes["Attention on jagged tensors is counted sequence by sequence, where a GPU has one kernel."] = (
            None
        )
        results = [
            torch.nn.functional.scaled_dot_product_attention(*parts, *args, **kwargs)[0].transpose(0, 1)
            for parts in zip(*map(_sequences, (query, key, value)), strict=True)
        ]
        bounds = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
        return torch.nested.nested_tensor_from_jagged(torch.cat(results), query.offsets(), **bounds).transpose(1, 2)

    with patch.object(ops, "jagged_scaled_dot_product_attention", attend):
        yield


def _sequences(tensor: Any) -> list[torch.Tensor]:
    """Each as [1, heads, tokens, dim]."""
    lengths = [end - start for start, end in pairwise(tensor.offsets().tolist())]
    return [part[None] for part in tensor.values().split(lengths, dim=1)]
