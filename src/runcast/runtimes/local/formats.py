"""How many bytes ggml's and MLX's types take."""

import re
from functools import cache
from math import prod
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from runcast.runtimes.local.quantize_names import MLX_GROUP_SIZE
from runcast.trace.stored_weights import StoredTensor


class QuantBlock(NamedTuple):
    """Neighbours in a row that share their scales."""

    elements: int
    size_bytes: int


# Each has a scale of one byte.
_MLX_FLOATS = {"mlx-mxfp4": QuantBlock(32, 17), "mlx-nvfp4": QuantBlock(16, 9), "mlx-mxfp8": QuantBlock(32, 33)}


@cache
def block_of(format_name: str) -> QuantBlock:
    if format_name in _MLX_FLOATS:
        return _MLX_FLOATS[format_name]
    if affine := re.fullmatch(r"mlx-(\d)bit(?:-g(\d+))?", format_name):
        group_size = int(affine[2] or MLX_GROUP_SIZE)
        return QuantBlock(group_size, group_size * int(affine[1]) // 8 + 4)  # with a 16-bit scale and bias
    return QuantBlock(*GGML_QUANT_SIZES[GGMLQuantizationType[format_name.upper()]])


def is_quantized(format_name: str) -> bool:
    return block_of(format_name).elements > 1


def stored_bytes(elements: int, format_name: str) -> int:
    block = block_of(format_name)
    return -(-elements // block.elements) * block.size_bytes


def stored(name: str, shape: tuple[int, ...], format_name: str) -> StoredTensor:
    return StoredTensor(name, shape, format_name, stored_bytes(prod(shape), format_name))
