import pytest

from runcast import RuncastError
from runcast.runtimes.local.quantize_names import (
    LLAMA_CPP_MIXES,
    MLX_MIXES,
    QUALITY_ORDER,
    NamedMix,
    named_mix,
    quantize_name,
)


@pytest.mark.parametrize(
    ("engine", "text", "usual"),
    [
        ("llama.cpp", " Q4_K_M ", "q4_k_m"),
        ("llama.cpp", "q4-k-m", "q4_k_m"),
        ("llama.cpp", "q4_k", "q4_k_m"),
        ("llama.cpp", "fp16", "f16"),
        ("llama.cpp", "8b-instruct-q4_K_M", "q4_k_m"),
        ("llama.cpp", "llama3.1:8b-instruct-fp16", "f16"),
        ("llama.cpp", "27b-it-bf16", "bf16"),
        ("llama.cpp", "MXFP4", "mxfp4_moe"),
        ("llama.cpp", "UD-Q4_K_XL", "ud-q4_k_xl"),
        ("llama.cpp", "IQ3_S-3.00bpw", "iq3_s-3.00bpw"),
        ("mlx", "4", "mlx-4bit"),
        ("mlx", "4bit", "mlx-4bit"),
        ("mlx", "4-Bit", "mlx-4bit"),
        ("mlx", "Qwen3-4B-6bit", "mlx-6bit"),
        ("mlx", "mlx-4bit-g64", "mlx-4bit"),
        ("mlx", "mlx-5bit-g32", "mlx-5bit-g32"),
        ("mlx", "bf16", "mlx-bf16"),
        ("mlx", "fp16", "mlx-f16"),
        ("mlx", "MXFP4-Q8", "mlx-mxfp4-q8"),
        ("mlx", "mixed-4-6", "mlx-mixed_4_6"),
    ],
)
def test_names_as_people_write_them(engine, text, usual):
    assert quantize_name(engine, text) == usual
    assert quantize_name(engine, usual) == usual


@pytest.mark.parametrize(("engine", "mixes"), [("llama.cpp", LLAMA_CPP_MIXES), ("mlx", MLX_MIXES)])
def test_every_choice_is_its_own_name(engine, mixes):
    assert [quantize_name(engine, each.upper()) for each in mixes] == list(mixes)
    assert set(QUALITY_ORDER[engine]) < set(mixes)


@pytest.mark.parametrize(
    ("engine", "text"),
    [
        *(("llama.cpp", text) for text in ("APEX-I-Quality", "", "q4", "q9_k", "mlx-bf16", "4bit")),
        *(("mlx", text) for text in ("q4_k_m", "7bit", "14bit", "4bit-g48")),
    ],
)
def test_a_name_of_no_type_is_refused_with_the_choices(engine, text):
    with pytest.raises(RuncastError, match=r"names no type.*Choose one of"):
        quantize_name(engine, text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("q3_k_l", NamedMix("q3_k_l")),
        ("q4_k_l", NamedMix("q4_k_m", has_wide_ends=True, is_approximate=True)),
        ("q3_k_xl", NamedMix("q3_k_l", has_wide_ends=True, is_approximate=True)),
        ("ud-q3_k_xl", NamedMix("q3_k_m", is_approximate=True)),
        ("iq4_xs-3.93bpw", NamedMix("iq4_xs", is_approximate=True, bits_per_weight=3.93)),
    ],
)
def test_a_publisher_s_mix_takes_the_nearest_known_one(name, expected):
    assert named_mix(name) == expected
