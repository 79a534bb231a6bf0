import os
import struct

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast.base.errors import RuncastError
from runcast.sources.gguf.header import MAX_HEADER_BYTES, read_header

TOKENIZER = {
    "tokenizer.ggml.tokens": [f"tökén {number}" for number in range(30_000)],
    "tokenizer.ggml.token_type": [1] * 30_000,
    "tokenizer.chat_template": "{{ message }}" * 1000,
}


def header_of(content, file_bytes=None):
    return read_header("x.gguf", file_bytes or len(content), lambda start, end: content[start:end])


def opening(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def one_tensor(*shape, kind=0):
    return opening(tensors=1) + text(b"w") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, 0)


@pytest.mark.parametrize("stored_as", ["f16", "q4_k", "iq2_xxs", "mxfp4"])
def test_header_agrees_with_the_gguf_package(llama_gguf, stored_as):
    keys = {"tokenizer.ggml.tokens": ["a", "", "ü"], "rope.freq_base": 5e5, "pattern": [True, False]}
    path = llama_gguf(keys=keys, stored_as=stored_as)
    header, reader = header_of(path.read_bytes()), gguf.GGUFReader(path)
    assert header.tensors == tuple(
        (each.name, tuple(each.shape[::-1]), each.tensor_type.name.lower(), each.n_bytes) for each in reader.tensors
    )
    kept = [name for name in reader.fields if not name.startswith(("GGUF.", "tokenizer."))]
    assert header.keys == {name: reader.fields[name].contents() for name in kept}


def test_only_the_start_of_a_huge_file_is_read_and_the_tokenizer_is_not_kept(llama_gguf):
    path = llama_gguf(keys=TOKENIZER | {"last": 7}, shapes={"output.weight": (2**25, 2**10)})
    asked = []
    with path.open("rb") as file:

        def read_range(start, end):
            asked.append(end - start)
            return os.pread(file.fileno(), end - start, start)

        header = read_header("x.gguf", path.stat().st_size, read_range)
    assert header.file_bytes > 2**36
    assert sum(asked) < 5 * 2**20
    assert (header.keys["llama.last"], TOKENIZER.keys() & header.keys.keys()) == (7, set())


def test_file_that_is_cut_anywhere_is_called_truncated(llama_gguf):
    content = llama_gguf(keys={"tokenizer.ggml.tokens": ["a", "bc"]}).read_bytes()
    for length in (*range(4, 1800), len(content) // 2, len(content) - 1):
        with pytest.raises(RuncastError, match="is truncated"):
            header_of(content[:length])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "not a GGUF"),
        (b"GG", "not a GGUF"),
        (opening(version=1), "version 1 of GGUF, which llama.cpp no longer reads"),
        (opening(version=4), "version 4 of GGUF"),
        (opening(version=3 << 24), "big-endian"),
        (opening(tensors=2**40), "tensors, over the limit of 100,000"),
        (opening(keys=2**40), "keys, over the limit of 4,096"),
        (opening(keys=1) + text(b"k") + struct.pack("<I", 77), "has the type 77"),
        (opening(keys=1) + text(b"\x1b[2J") + struct.pack("<I", 0), "should be a name"),
        (opening(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "not a power of two"),
        (one_tensor(1, 1, 1, 1, 1), "has 5 axes"),
        (one_tensor(256, kind=133), "ggml's type 133"),
        (one_tensor(100, kind=gguf.GGMLQuantizationType.Q4_K), "not whole blocks of q4_k"),
    ],
)
def test_bad_header_is_refused_with_its_cause(content, cause):
    with pytest.raises(RuncastError, match=cause):
        header_of(content)


@pytest.mark.parametrize(
    "value",
    [
        struct.pack("<IQ", gguf.GGUFValueType.STRING, MAX_HEADER_BYTES),
        struct.pack("<IIQ", gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING, 2**60),
        struct.pack("<IIQ", gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.FLOAT32, 2**30),
        struct.pack("<IIQQ", gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING, 2, 2**63) + bytes(8),
    ],
)
def test_header_past_the_limit_is_refused_without_reading_it(value):
    with pytest.raises(RuncastError, match="limit of 64 MiB"):
        header_of(opening(keys=1) + text(b"k") + value, file_bytes=2**40)


@given(st.integers(0, 70), st.binary(min_size=1, max_size=8))
def test_damaged_bytes_give_a_header_or_a_message(at, damage):
    whole = opening(1, 1) + text(b"k") + struct.pack("<IIQ", 9, 8, 1) + text(b"a") + one_tensor(8)[24:] + bytes(64)
    assert header_of(whole).tensors == (("w", (8,), "f32", 32),)
    try:
        header = header_of(whole[:at] + damage + whole[at + len(damage) :])
    except RuncastError:
        return
    assert all(tensor.size_bytes <= len(whole) for tensor in header.tensors)
