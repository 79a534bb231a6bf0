"""Writes GGUFs that llama.cpp loads: with random weights, or hollow ones of any size that take no room on disk."""

from collections.abc import Mapping
from math import prod
from pathlib import Path

import gguf
import numpy as np

from llama_cpp_check.architectures import Config, architecture_of, tensor_shapes


def write_random(path: Path, config: Config) -> None:
    """In f16, as llama.cpp's converter leaves it."""
    writer, random = _writer(path, config), np.random.default_rng(0)
    for name, shape in tensor_shapes(config):
        values = (random.random(shape, np.float32) - 0.5) * 0.07
        writer.add_tensor(name, values if _converted_type(name, shape) == "f32" else values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_hollow(path: Path, config: Config, types: Mapping[str, str]) -> None:
    """A sparse file whose weights read as zeros. A tensor that `types` does not name is as the converter leaves it."""
    writer, data_bytes = _writer(path, config), 0
    for name, shape in tensor_shapes(config):
        ggml_type = gguf.GGMLQuantizationType[types.get(name, _converted_type(name, shape)).upper()]
        block_elements, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        size_bytes = prod(shape) // block_elements * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size_bytes, raw_dtype=ggml_type)
        data_bytes += writer.ggml_pad(size_bytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)


def write_importance(path: Path, config: Config) -> None:
    """An importance matrix in which all inputs matter equally. The smallest types cannot be made without one."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, shape in tensor_shapes(config):
        if _converted_type(name, shape) != "f32":
            matrices = prod(shape[:-2])
            writer.add_tensor(f"{name}.in_sum2", np.ones((matrices, shape[-1]), np.float32))
            writer.add_tensor(f"{name}.counts", np.ones((matrices, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _converted_type(name: str, shape: tuple[int, ...]) -> str:
    is_kept_wide = len(shape) == 1 or name.endswith(("bias", "ffn_gate_inp.weight", "ssm_conv1d.weight"))
    return "f32" if is_kept_wide else "f16"


def _writer(path: Path, config: Config) -> gguf.GGUFWriter:
    architecture = architecture_of(config)
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    for key, value in architecture.settings.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture.name}.{key}", value)
    return writer
