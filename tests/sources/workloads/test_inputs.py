import json

import pytest
import torch
import transformers
from torch import nn

from runcast.base.errors import RuncastError
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.stepping import running
from runcast.trace.workload_options import Options

TEXT = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 99}
SIDES = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
MARKS = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3}
CONFIGS = {
    "llama": TEXT,
    "bert": TEXT,
    "roberta": {**TEXT, "max_position_embeddings": 34},
    "t5": {"num_layers": 1, "d_model": 16, "d_ff": 16, "num_heads": 2, "vocab_size": 99, **MARKS},
    "vit": {**TEXT, "image_size": 32},
    "whisper": {**SIDES, **MARKS, "d_model": 16, "vocab_size": 99, "max_source_positions": 10},
    "wav2vec2": {**TEXT, "conv_dim": [8] * 7},
    "clip": {"text_config": TEXT, "vision_config": {**TEXT, "image_size": 32}},
}


@pytest.fixture
def load(tmp_path):
    def tiny(model_type, kwargs=None, **options):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({"model_type": model_type, **CONFIGS[model_type]}))
        return load_workload(path, kwargs=kwargs, options=Options(**options), weights=True)

    return tiny


@pytest.mark.parametrize(
    ("model_type", "task"),
    [
        *[("bert", task) for task in ("masked-lm", "pretraining", "question-answering", "multiple-choice")],
        *[("bert", f"{kind}-classification") for kind in ("sequence", "token")],
        *[(model_type, None) for model_type in ("llama", "t5", "vit", "whisper", "clip")],
        ("llama", "sequence-classification"),
        ("wav2vec2", "ctc"),
    ],
)
def test_inferred_training_inputs_give_the_models_own_loss(load, model_type, task):
    workload = load(model_type, task=task, mode="train", batch=2)
    output = workload.module(**workload.kwargs)
    assert output.loss.isfinite()
    assert output.get("past_key_values") is None


@pytest.mark.parametrize(
    ("model_type", "seq", "columns"), [("llama", 5, 5 + 6), ("t5", 5, 1 + 6), ("whisper", None, 6)]
)
def test_generation_yields_exactly_the_new_tokens_asked_for(load, model_type, seq, columns):
    with running(load(model_type, mode="generate", batch=2, seq=seq, new_tokens=6)) as step:
        assert step().shape == (2, columns)


def test_prompts_are_padded_on_the_left_only_for_generation(load):
    assert load("llama", seq=[1, 3], mode="generate").kwargs["attention_mask"].tolist() == [[0, 0, 1], [1, 1, 1]]
    training = load("llama", seq=[1, 3], mode="train").kwargs
    assert training["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]
    assert training["labels"][0, 1:].tolist() == [-100, -100]


def test_settings_add_to_inferred_inputs_at_any_batch(load):
    workload = load("llama", {"num_beams": 4, "max_new_tokens": 3}, mode="generate", seq=[2, 4]).at_batch(3)
    assert (workload.options.seq, workload.options.new_tokens) == ((2, 4, 2), 3)
    assert workload.kwargs["num_beams"] == 4
    assert workload.kwargs["input_ids"].shape == (3, 4)


def test_the_limit_allows_for_positions_that_start_after_the_padding(load):
    longest = load("roberta", seq=32)
    assert longest.module(**longest.kwargs).logits.shape[1] == 32
    with pytest.raises(RuncastError, match="limit of 32"):
        load("roberta", seq=33)


def test_a_built_vision_transformer_runs_at_another_image_size():
    model = transformers.ViTModel(transformers.ViTConfig(**CONFIGS["vit"]))
    with running(load_workload(model, options=Options(image_size=64), weights=True)) as step:
        assert step().last_hidden_state.shape[1] == 1 + (64 // 16) ** 2


def test_sizes_are_read_from_given_inputs():
    ids, mask = torch.ones(2, 3, dtype=torch.long), torch.tensor([[1, 1, 0], [1, 1, 1]])
    options = load_workload(
        nn.Embedding(4, 4), kwargs={"input_ids": ids, "attention_mask": mask}, options=Options()
    ).options
    assert (options.batch, options.seq) == (2, (2, 3))
    options = load_workload(nn.LSTM(4, 4), torch.ones(5, 3, 4), options=Options()).options
    assert (options.batch, options.seq) == (3, 5)


def test_resized_inputs_keep_their_sharing_and_take_no_memory_when_large():
    x = torch.ones(2, 8, 16)
    attention = nn.MultiheadAttention(16, 2, batch_first=True)
    query, key, _ = load_workload(attention, (x, x, x), options=Options(batch=10**6)).args
    assert query is key
    assert query.is_meta
    assert query.shape == (10**6, 8, 16)


def test_a_module_that_needs_no_tensor_is_given_none():
    class Sampler(nn.Conv2d):
        def forward(self, count):
            return self.weight.repeat(count, 1, 1, 1)

    workload = load_workload(Sampler(1, 1, 1), kwargs={"count": 2}, options=Options())
    assert (workload.args, workload.kwargs) == ((), {"count": 2})


def test_a_size_that_given_inputs_lack_is_refused():
    with pytest.raises(RuncastError, match="cannot set seq"):
        load_workload(nn.Linear(4, 4), torch.ones(2, 4), options=Options(seq=9))
