import json
import subprocess
import sys

import pytest

import runcast
from runcast.base.errors import RuncastError
from runcast.sources.choosing import source_of
from runcast.sources.inputs import ModelInputs
from runcast.sources.mlx_checkpoint import mlx_quantize_of

PLAIN = {
    "model_type": "qwen3",
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "intermediate_size": 256,
    "dtype": "bfloat16",
}
FOUR_BITS = {"group_size": 64, "bits": 4}
EIGHT_BITS = {"group_size": 64, "bits": 8}
MXFP4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}


@pytest.fixture
def config(tmp_path):
    def save(**more):
        (tmp_path / "config.json").write_text(json.dumps(PLAIN | more))
        return str(tmp_path)

    return save


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        (FOUR_BITS, "mlx-4bit"),
        (EIGHT_BITS | {"mode": "affine"}, "mlx-8bit"),
        ({"group_size": 32, "bits": 4}, "mlx-4bit-g32"),
        (MXFP4, "mlx-mxfp4"),
        (MXFP4 | {"model.layers.0.self_attn.q_proj": EIGHT_BITS}, "mlx-mxfp4-q8"),
        (MXFP4 | {"model.layers.0.mlp.gate": EIGHT_BITS}, "mlx-mxfp4"),
        (FOUR_BITS | {"model.layers.0.mlp.gate": EIGHT_BITS, "model.norm": False}, "mlx-4bit"),
        (FOUR_BITS | {"model.embed_tokens": {"bits": 3}, "lm_head": {"bits": 6}}, "mlx-mixed_3_6"),
    ],
)
def test_config_names_its_mix(config, scheme, name):
    assert mlx_quantize_of(source_of(config(quantization=scheme), ModelInputs())) == name


def test_other_models_name_none(config):
    gptq = config(quantization_config=FOUR_BITS | {"quant_method": "gptq"})
    assert [mlx_quantize_of(source_of(model, ModelInputs())) for model in (gptq, "gpt2")] == [None, None]


def test_unknown_mode_is_refused(config):
    with pytest.raises(RuncastError, match="in the mode ternary"):
        mlx_quantize_of(source_of(config(quantization=FOUR_BITS | {"mode": "ternary"}), ModelInputs()))


def test_checkpoint_is_built_as_the_plain_model_and_says_what_it_leaves_out(config):
    (plain,) = runcast.predict(config(), on=["l4"])
    scheme = FOUR_BITS | {"lm_head": EIGHT_BITS}
    (for_mlx,) = runcast.predict(config(quantization=scheme, quantization_config=scheme), on=["l4"])
    assert for_mlx.seconds == plain.seconds
    assert sum("MLX checkpoint" in note or "another number of bits" in note for note in for_mlx.notes) == 2


def test_telling_the_mix_loads_neither_torch_nor_gguf(config):
    code = (
        "import sys; from runcast.sources import choosing, inputs, mlx_checkpoint\n"
        "print(mlx_checkpoint.mlx_quantize_of(choosing.source_of(sys.argv[1], inputs.ModelInputs())))\n"
        "assert not {'torch', 'gguf'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, config(quantization=FOUR_BITS)], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "mlx-4bit\n"), done.stderr
