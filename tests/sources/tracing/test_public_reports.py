"""Faults that users have reported against other profilers."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.modules import module as module_hooks
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import runcast

SDPA = F.scaled_dot_product_attention


def test_packed_sequences_count_their_real_tokens(profile):
    assert profile(nn.LSTM(8, 16), pack_padded_sequence(randn(5, 4, 8), [5, 3, 2, 1])).macs == 16_896


def test_generate_takes_arguments_that_are_not_tensors(profile, tiny_gpt2):
    kwargs = {"input_ids": torch.full((1, 4), 5), "max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    assert profile(tiny_gpt2, kwargs=kwargs, mode="generate").macs == 85_056


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_weight_free_model_takes_a_mask(device):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes))
    ones = torch.ones(1, 32, dtype=torch.long, device=device)
    assert runcast.profile(model, (), {"input_ids": ones * 7, "attention_mask": ones}).macs == 13_533_184


def test_attention_is_counted_on_a_cpu(profile):
    assert profile(lambda q: SDPA(q, q, q), randn(1, 12, 64, 64)).macs == 6_291_456


def test_a_compiled_function_still_compiles_after_its_profile(profile):
    compilations = []

    def backend(graph, inputs):
        compilations.append(graph)
        return graph

    compiled = torch.compile(lambda x: (x @ x).sin(), backend=backend)
    assert profile(compiled, randn(8, 8)).macs == 512
    compiled(randn(8, 8))
    compiled(randn(8, 8))
    assert len(compilations) == 1


def test_flex_attention_is_counted(profile):
    assert profile(lambda q: flex_attention(q, q, q), randn(1, 2, 128, 16)).macs == 1_048_576


def test_checkpointed_activations_are_not_held():
    body = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
    outputs = []
    body[1].register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output.untyped_storage())))
    gc.disable()
    try:
        with runcast.profiling(body):
            for _ in range(5):
                checkpoint(body, randn(8, 64), use_reentrant=False).sum().backward()
            alive = sum(output() is not None for output in outputs)
    finally:
        gc.enable()
    assert (len(outputs), alive) == (10, 0)


@pytest.mark.filterwarnings("ignore")
def test_quantised_layers_are_counted():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 32)), {nn.Linear})
    result = runcast.profile(model, (randn(4, 64),))
    assert (result.macs, result.params, result.uncounted) == (8_192, 64 * 32 + 32, [])


def test_lstm_is_counted(profile):
    assert profile(nn.LSTM(10, 20), randn(5, 3, 10)).macs == 36_000


def test_a_linear_layer_counts_its_sequence(profile):
    assert profile(nn.Linear(64, 256), randn(1, 100, 64)).macs == 1_638_400


def test_a_shared_layer_counts_once_under_each_parent(profile):
    layer = nn.Linear(100, 100)
    result = profile(nn.Sequential(*(nn.Sequential(layer) for _ in range(3))), randn(1, 100))
    assert (result.macs, result.params) == (30_000, 10_100)
    assert [result.modules[parent].macs for parent in "012"] == [10_000] * 3


def test_the_matmul_operator_is_counted(profile):
    assert profile(lambda a, b: a @ b, randn(4, 8), randn(8, 2)).macs == 64


def test_counts_do_not_grow_on_repeats(profile):
    assert [profile(lambda q: SDPA(q, q, q), randn(1, 2, 8, 4)).macs for _ in range(3)] == [1_024] * 3


def test_inference_mode_is_counted_outside_and_inside_the_model(profile):
    layer = nn.Linear(8, 4)
    with torch.inference_mode():
        assert profile(layer, randn(2, 8)).macs == 64
        assert profile(nn.Linear(8, 4), randn(2, 8), mode="train").macs == 128
    assert profile(torch.inference_mode()(lambda x: layer(x).reshape(-1).softmax(0)), randn(2, 8)).macs == 64


def test_nothing_is_left_in_the_state_dict(profile):
    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU())
    profile(model, randn(1, 4))
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


def test_a_profile_does_not_keep_the_model(profile):
    model = nn.Linear(8, 8)
    weight = weakref.ref(model.weight.untyped_storage())
    result = profile(model, randn(1, 8), mode="train")
    del model
    gc.collect()
    assert weight() is None
    assert result.params == 72


def test_a_failed_profile_leaves_no_hook_and_does_not_change_the_next(profile):
    model = nn.Linear(4, 4)
    with pytest.raises(runcast.RuncastError, match="Linear failed while being traced"):
        profile(model, randn(1, 5))
    assert not model._forward_hooks
    assert not model._forward_pre_hooks
    assert not module_hooks._global_forward_hooks
    assert not module_hooks._global_forward_pre_hooks
    assert profile(nn.Linear(4, 4), randn(1, 4)).macs == 16


def test_a_stride_may_be_a_list(profile):
    assert profile(lambda x, w: F.conv2d(x, w, stride=[2, 2]), randn(1, 3, 8, 8), randn(4, 3, 3, 3)).macs == 972


def test_a_convolution_may_be_unbatched(profile):
    assert profile(nn.Conv2d(3, 4, 3), randn(3, 8, 8)).macs == 3_888
