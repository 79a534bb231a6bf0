import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runcast
from runcast.hardware.catalogue import find_device

CONFIG = {
    **{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 4096, "intermediate_size": 16384},
    **{"num_attention_heads": 32, "vocab_size": 32000, "max_position_embeddings": 8192, "dtype": "float32"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (path := tmp_path_factory.mktemp("model") / "config.json").write_text(json.dumps(CONFIG))
    return str(path)


def options_of(advice):
    return {change.title: change.options for change in advice.changes}


@settings(max_examples=6)
@given(
    mode=st.sampled_from(["train", "forward", "generate"]),
    batch=st.sampled_from([6, 1, 48]),
    seq=st.sampled_from([2048, 64]),
    attention=st.sampled_from([None, "eager"]),
    on=st.sampled_from(["rtx-2060", "t4", "h100-sxm"]),
)
def test_each_change_gives_the_figures_that_it_promised(model, **asked):
    advice, before = runcast.advise(model, **asked), runcast.predict(model, **asked)
    assert advice.changes
    assert advice.fits == before.fits
    for change in advice.changes:
        followed = runcast.predict(model, **asked | change.options)
        assert followed == change.prediction
        assert followed.fits
        assert not advice.fits or followed.samples_per_second >= 1.05 * before.samples_per_second


def test_flags_can_be_added_to_the_command(cli, model):
    command = ("predict", model, "--mode", "train", "--batch", 24, "--seq", 1024, "--on", "l4", "--json")
    changes = json.loads(cli(*command, "--advice").stdout)[0]["advice"]["changes"]
    costs = [change["prediction"]["cost_per_million_tokens"] for change in changes]
    assert len(costs) > 1
    assert costs == sorted(costs)
    for change in changes:
        assert json.loads(cli(*command, *change["flags"].split()).stdout)[-1] == change["prediction"] | {"measured": []}
    smaller = next(change["options"] for change in changes if change["title"] == "A smaller batch")
    assert smaller["batch"] * smaller["accumulate"] == 24


def test_weights_that_do_not_fit_are_quantised_divided_or_moved(model):
    small = replace(find_device("l4"), memory_bytes=3 * 2**30)  # the weights take 3 GiB
    found = options_of(runcast.advise(model, on=small))
    assert (found["Quantisation"], found["Tensor parallelism"]) == ({"quantize": "int8"}, {"tp": 2})
    assert find_device(found["A larger GPU"]["on"]).memory_bytes < 16 * 2**30


def test_speedups_suit_the_device(model):
    ampere, turing = (options_of(runcast.advise(model, mode="train", seq=512, on=on)) for on in ("a40", "titan-rtx"))
    assert (ampere["Autocast"], ampere["TF32"]) == ({"dtype": "amp-bf16"}, {"dtype": "tf32"})
    assert (turing["Autocast"], turing.get("TF32")) == ({"dtype": "amp-fp16"}, None)


def test_users_code_runs_once_unless_advice_is_asked_for(cli, tmp_path):
    source = "import torch\ndef make():\n print('called')\n return torch.nn.Linear(512, 512), torch.ones(512, 512)"
    (path := tmp_path / "own.py").write_text(source)
    plain, asked = (cli("predict", f"{path}:make", "--on", "a40", *flags) for flags in ([], ["--advice"]))
    assert plain.stderr.count("called") == 1
    assert "Not tried, since they need a new trace: 16-bit weights, TF32, a larger batch" in " ".join(
        plain.stdout.split()
    )
    assert "Not tried" not in asked.stdout
    assert "--batch 4096" in asked.stdout


def test_measured_time_gets_no_advice(cli, model):
    command = ("predict", model, "--on", "l4", "--measured", "t4=80ms")
    assert "To run faster" not in cli(*command).stdout
    assert "leave --measured out" in cli(*command, "--advice").stderr
