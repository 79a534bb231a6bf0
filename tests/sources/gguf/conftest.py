import os
from math import prod
from pathlib import Path

import gguf
import numpy as np
import pytest

LLAMA_KEYS = {
    "block_count": 2,
    "context_length": 4096,
    "embedding_length": 256,
    "feed_forward_length": 512,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
}
LLAMA_LAYER = {
    **{"attn_norm": (256,), "attn_q": (256, 256), "attn_k": (128, 256), "attn_v": (128, 256)},
    **{"attn_output": (256, 256), "ffn_norm": (256,), "ffn_gate": (512, 256), "ffn_up": (512, 256)},
    "ffn_down": (256, 512),
}
LLAMA_SHAPES = {
    **{"token_embd.weight": (1000, 256), "output_norm.weight": (256,), "output.weight": (1000, 256)},
    **{f"blk.{layer}.{name}.weight": shape for layer in range(2) for name, shape in LLAMA_LAYER.items()},
}


def _write(path, architecture, keys, shapes, stored_as="f16", split_max_tensors=0):
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_max_tensors)
    for key, value in keys.items():
        if value is not None:
            is_general = key.startswith(("general.", "tokenizer.", "adapter."))
            add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
            add.get(type(value), writer.add_array)(key if is_general else f"{architecture}.{key}", value)
    for name, shape in shapes.items():
        if shape is not None:
            kind = gguf.GGMLQuantizationType[stored_as.upper() if len(shape) > 1 else "F32"]
            block_elements, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size_bytes = prod(shape) // block_elements * block_bytes
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size_bytes, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    parts = [Path(file.name) for file in writer.fout]
    writer.close()
    for part, tensors in zip(parts, writer.tensors, strict=True):
        sizes = (part.stat().st_size, *(tensor.nbytes for tensor in tensors.values()))
        os.truncate(part, sum(writer.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT) for size in sizes))
    return parts[0]


@pytest.fixture(scope="session")
def write_gguf():
    """write_gguf(path, architecture, keys, shapes) gives the first part of a sparse file, whose weights are zeros."""
    return _write


@pytest.fixture
def llama_gguf(tmp_path):
    """llama_gguf(name, keys={...}, shapes={...}) writes a small Llama with those changes. None takes an entry out."""

    def write(name="model.gguf", architecture="llama", keys=None, shapes=None, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return _write(
            tmp_path / name, architecture, LLAMA_KEYS | (keys or {}), LLAMA_SHAPES | (shapes or {}), **options
        )

    return write
