import copy
import threading

import pytest
import torch
import transformers
from torch import nn

import runcast
from runcast.base.errors import RuncastError
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.losses import default_loss
from runcast.sources.workloads.stepping import running
from runcast.trace.summary import trace_of
from runcast.trace.workload_options import Options


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def test_options_and_training_leave_the_users_module_untouched():
    model = gpt2().eval()
    model.lock = threading.Lock()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for changes in ({}, {"dtype": "bf16", "attention": "eager", "lora_rank": 2, "checkpointing": True}):
        with running(load_workload(model, options=Options(mode="train", seq=4, **changes), weights=True)) as step:
            assert step().isfinite()
    assert model.state_dict().keys() == before.keys()
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert not any(part.training or getattr(part, "gradient_checkpointing", False) for part in model.modules())
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(state, torch.get_rng_state())


def test_adapters_are_all_that_trains_and_start_as_no_change():
    model, ids = gpt2().eval(), torch.tensor([[3, 4, 5]])
    adapted = load_workload(model, ids, options=Options(lora_rank=4)).module
    per_layer = 4 * ((16 + 48) + (16 + 16) + (16 + 64) + (64 + 16))
    assert sum(weight.numel() for weight in adapted.parameters() if weight.requires_grad) == 2 * per_layer
    assert torch.equal(adapted(ids).logits, model(ids).logits)
    assert adapted.lm_head.weight is adapted.transformer.wte.weight
    assert adapted.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()


def test_adapters_need_a_linear_layer():
    with pytest.raises(RuncastError, match="needs linear layers"):
        load_workload(nn.Conv2d(3, 3, 1), options=Options(lora_rank=4))


@pytest.mark.parametrize("own_support", [True, False])
def test_checkpointing_runs_each_block_twice(own_support):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)]
    model, inputs = (gpt2(), None) if own_support else (nn.Sequential(*blocks), torch.ones(1, 4))
    calls = []
    (model.transformer.h[0].ln_1 if own_support else blocks[0][0]).register_forward_hook(lambda *_: calls.append(1))
    with running(load_workload(model, inputs, options=Options(mode="train", checkpointing=True), weights=True)) as step:
        step()
    assert len(calls) == 2


def test_dtype_and_layout_reach_weights_and_inputs():
    options = Options(dtype="bf16", channels_last=True)
    workload = load_workload(nn.Conv2d(3, 4, 3), torch.ones(1, 3, 8, 8), options=options)
    for tensor in (workload.module.weight, workload.args[0]):
        assert tensor.dtype == torch.bfloat16
        assert tensor.stride(1) == 1


def test_a_forward_step_runs_in_eval_under_autocast_and_restores_the_mode():
    model = nn.Sequential(nn.Dropout(1.0), nn.Linear(4, 4, bias=False))
    with running(load_workload(model, torch.ones(1, 4), options=Options(dtype="amp-bf16"), weights=True)) as step:
        output = step()
    assert output.any()
    assert output.dtype == torch.bfloat16
    assert not output.requires_grad
    assert model[0].training


def test_a_forward_step_leaves_buffers_as_they_were():
    model = nn.Sequential(nn.BatchNorm1d(4)).eval()
    model[0].train()
    with running(load_workload(model, torch.ones(2, 4), options=Options(), weights=True)) as step:
        step()
        assert step.workload.module[0].num_batches_tracked == 1
    assert model[0].num_batches_tracked == 0
    assert not model[0].running_mean.any()


def test_a_training_step_updates_its_own_copy():
    model = nn.Linear(4, 4)
    with running(load_workload(model, torch.ones(1, 4), options=Options(mode="train"), weights=True)) as step:
        step()
        assert not torch.equal(step.workload.module.weight, model.weight)


def test_a_weightless_workload_cannot_be_run():
    with pytest.raises(RuncastError, match="meta device"), running(load_workload("alexnet", options=Options())):
        pass


def test_the_default_loss_is_the_outputs_own_or_else_trains_every_head():
    assert default_loss({"logits": torch.ones(3), "loss": torch.tensor(7.0)}) == 7
    heads = {"a": torch.ones(3, requires_grad=True), "b": [torch.ones(5, requires_grad=True)], "ids": torch.ones(9)}
    assert default_loss(heads) == 8


@pytest.mark.parametrize("how", [{"weight_free": False}, {"weight_free": True}, {"measure": True}, {"dtype": "bf16"}])
def test_parameters_inside_the_loss_are_trained_once_and_left_untouched(how):
    model, head, scale = nn.Linear(8, 8), nn.Linear(8, 100), nn.Parameter(torch.ones(()))
    own, before = list(model.parameters()), head.weight.detach().clone()

    def loss(output):
        return (head(output.float()) * scale).sum() + sum(each.norm() for each in own)

    profile = runcast.profile(model, torch.ones(2, 8), mode="train", loss=loss, **how)
    assert profile.params == 72 + 900 + 1
    storages = trace_of(profile).segments[0].storages
    held = {role: sum(each.size_bytes for each in storages if each.role == role) for role in ("weight", "optimizer")}
    weight_bytes = 72 * (2 if "dtype" in how else 4) + 901 * 4
    assert held == {"weight": weight_bytes, "optimizer": 2 * weight_bytes}
    assert all(each.grad is None for each in (head.weight, scale, *own))
    assert torch.equal(head.weight, before)


def test_an_fp16_model_trains_over_fp32_weights_unless_told_otherwise():
    model, x = nn.Linear(4, 4).half(), torch.ones(1, 4).half()
    dtypes = [
        load_workload(model, x, options=Options(**options)).options.dtype
        for options in ({"mode": "train"}, {"mode": "train", "dtype": "fp16"}, {})
    ]
    assert dtypes == ["amp-fp16", "fp16", "fp16"]


def test_qlora_keeps_embeddings_head_and_adapters_in_fp32(llama):
    profile = llama(mode="train", seq=8, lora_rank=8, quantize="int4")
    linear = 3 * (2 * 2048 * 2048 + 2 * 2048 * 512 + 3 * 2048 * 5632)
    adapters = 3 * 8 * (2 * 4096 + 2 * 2560 + 3 * 7680)
    memory = runcast.predict(profile, on="rtx-4090").memory
    assert memory.weights_bytes == pytest.approx(0.52 * linear + 4 * (2 * 32000 * 2048 + adapters), rel=0.01)
    assert memory.optimizer_bytes == 8 * adapters


def test_multihead_attention_and_stacked_experts_get_adapters():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True), torch.randn(2, 3, 16)
    workload = load_workload(layer, x, options=Options(mode="train", lora_rank=2), weights=True)
    trained = [each for each in workload.module.parameters() if each.requires_grad]
    assert sum(each.numel() for each in trained) == 2 * ((16 + 48) + (16 + 16) + 2 * (16 + 32))
    output = workload.module(x)
    torch.testing.assert_close(output, layer(x))
    output.sum().backward()
    assert all(each.grad is not None for each in trained)

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=1, vocab_size=50, **sizes))
    profile = runcast.profile(mixtral, mode="train", seq=8, lora_rank=2, weight_free=True)
    assert profile.trainable_params == 2 * (4 * (16 + 16) + 8 * ((16 + 64) + (32 + 16)))
    (step,) = (op for op in trace_of(profile).segments[0].ops if op.phase == "optimizer")
    assert sum(each.elements for each in step.call.inputs) == profile.trainable_params
