"""Weights as a file for llama.cpp or MLX stores them."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple


class StoredTensor(NamedTuple):
    name: str  # as in a GGUF, for MLX too: "blk.3.ffn_down_exps.weight"
    shape: tuple[int, ...]  # in torch's order: (experts, outputs, inputs)
    format: str  # ggml's type in lower case, such as "q4_k" or "f16", or MLX's, such as "mlx-4bit"
    size_bytes: int

    @property
    def elements(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, eq=False)
class WeightsFile:
    """What the header of a GGUF says, over all the parts of a split file."""

    location: str  # the first part's path, or the hub's "owner/repository:type"
    is_on_hub: bool
    architecture: str  # llama.cpp's name for it
    quantize: str  # the name of its mix of types, such as "q4_k_m"
    tensors: tuple[StoredTensor, ...]
    size_bytes: int  # with the headers
