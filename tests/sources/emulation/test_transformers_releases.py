"""What must hold under the oldest torch and transformers that runcast takes. CI runs this file under those too."""

import json

import pytest
import transformers

from runcast.trace.summary import trace_of

CONFIG = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 512},
    **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2},
}
PARAMS = 2 * 512 * 64 + 2 * (4 * 64 * 64 + 3 * 64 * 128 + 2 * 64) + 64
LOADS_FP32 = int(transformers.__version__.partition(".")[0]) < 5


@pytest.fixture
def model_folder(project):
    (project / "tiny").mkdir()
    (project / "tiny/config.json").write_text(json.dumps(CONFIG))


def test_from_pretrained_gives_the_type_that_this_release_loads(model_folder, run_loop):
    lines = f"""
        from transformers import AutoModelForCausalLM
        load = AutoModelForCausalLM.from_pretrained
        assert load("tiny", dtype="auto").dtype == torch.bfloat16
        assert load("tiny", torch_dtype=torch.float16).dtype == torch.float16
        llama = load("tiny").cuda()
        assert llama.dtype == torch.{"float32" if LOADS_FP32 else "bfloat16"}
        llama.generate(torch.ones(2, 8, dtype=torch.long).cuda(), max_new_tokens=5, do_sample=False)
    """
    profile = run_loop(lines).profile
    assert (profile.params, trace_of(profile).options.mode) == (PARAMS, "generate")


@pytest.mark.parametrize(("arguments", "shard"), [("", "none"), ("fsdp='full_shard auto_wrap'", "fsdp")])
def test_the_trainer_trains_on_several_gpus(model_folder, run_loop, arguments, shard):
    lines = f"""
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        data = [dict.fromkeys(("input_ids", "labels"), list(range(16)))] * 640
        settings = TrainingArguments("out", max_steps=50, bf16=True, report_to=[], {arguments})
        Trainer(AutoModelForCausalLM.from_pretrained("tiny"), settings, train_dataset=data).train()
    """
    ran = run_loop(lines, gpus=4)
    layout = trace_of(ran.profile).loop.layout
    assert (ran.profile.params, ran.total_steps, layout.dp, layout.shard) == (PARAMS, 50, 4, shard)


def test_fsdp_1_with_its_original_parameters_reports_the_whole_model(run_loop):
    lines = """
        from torch.distributed.fsdp import FullyShardedDataParallel
        torch.distributed.init_process_group("nccl")
        sharded = FullyShardedDataParallel(torch.nn.Linear(64, 64, bias=False).cuda(), use_orig_params=True)
        optimizer = torch.optim.AdamW(sharded.parameters())
        for step in range(4):
            sharded(torch.ones(8, 64, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert list(sharded.state_dict()) == ["weight"]
    """
    ran = run_loop(lines, gpus=4)
    assert ran.profile.params == 64 * 64
    assert not any("failed" in note for note in ran.notes)
