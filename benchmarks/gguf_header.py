"""Reading the header of a 100 GB GGUF against the `gguf` package's GGUFReader, in turns.

The file is sparse, and has a vocabulary of 250,000 tokens with as many merges.

Usage: python benchmarks/gguf_header.py
"""

import os
import sys
import tempfile
from functools import partial
from math import prod
from pathlib import Path
from statistics import median

import gguf
import numpy as np

from runcast.base.timing.sampling import time_once
from runcast.sources.choosing import source_of
from runcast.sources.inputs import ModelInputs

ROUNDS, TARGET = 3, 0.1
LAYERS, WIDTH, MLP, HEADS, KV_HEADS, VOCABULARY = 54, 8192, 28672, 64, 8, 250_000


def shapes():
    yield from {"token_embd": (VOCABULARY, WIDTH), "output": (VOCABULARY, WIDTH)}.items()
    kv_width = WIDTH // HEADS * KV_HEADS
    for layer in range(LAYERS):
        for name, outputs in {"attn_q": WIDTH, "attn_k": kv_width, "attn_v": kv_width, "attn_output": WIDTH}.items():
            yield f"blk.{layer}.{name}", (outputs, WIDTH)
        for name, shape in {"ffn_gate": (MLP, WIDTH), "ffn_up": (MLP, WIDTH), "ffn_down": (WIDTH, MLP)}.items():
            yield f"blk.{layer}.{name}", shape


def write(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_token_list([f"t{number}" for number in range(VOCABULARY)])
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCABULARY)
    writer.add_token_merges([f"t{number} t{number + 1}" for number in range(VOCABULARY)])
    data_bytes = 0
    for name, shape in shapes():
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float16), 2 * prod(shape))
        data_bytes += 2 * prod(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, gguf.GGUF_DEFAULT_ALIGNMENT) + data_bytes)


def main():
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "model.gguf"))
        readers = (partial(source_of, path, ModelInputs()), partial(gguf.GGUFReader, path))
        rounds = [[time_once(reader) for reader in readers] for _ in range(ROUNDS)]
        print(f"a file of {path.stat().st_size / 1e9:.0f} GB")
    ours, theirs = map(median, zip(*rounds, strict=True))
    print(f"runcast {ours:.3f} s, GGUFReader {theirs:.1f} s, ratio {ours / theirs:.3f}")
    print(f"target {TARGET}: {'met' if ours / theirs <= TARGET else 'MISSED'}")
    return int(ours / theirs > TARGET)


if __name__ == "__main__":
    sys.exit(main())
