"""A plan's settings run what it predicted. benchmarks/settings_parsers.py checks them with the frameworks' parsers."""

import json
import shlex
from functools import cache
from importlib.util import find_spec

import pytest

import runcast
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.planning.framework_settings import settings_for
from runcast.runtimes.catalogue import FRAMEWORKS
from runcast.runtimes.choosing import runtime_for
from runcast.runtimes.recipe import Recipe
from runcast.views.reports.plan import plan_report
from runcast.views.terminal.render import report_text

SIZES = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
SIZES |= {"num_key_value_heads": 8, "vocab_size": 32000, "dtype": "bfloat16"}
JOB = {"on": "h100-sxm", "prices": {"h100-sxm": 2.0}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {}
    for kind, architecture in (("llama", "LlamaForCausalLM"), ("mixtral", "MixtralForCausalLM")):
        found[kind] = tmp_path_factory.mktemp(kind)
        config = {"model_type": kind, "architectures": [architecture], **SIZES}
        (found[kind] / "config.json").write_text(json.dumps(config))
    return found


@pytest.fixture(scope="module")
def profile(folders):
    return cache(lambda kind="llama", **more: runcast.profile(folders[kind], mode="train", batch=2, seq=1024, **more))


def settings(profile, **question):
    return settings_for(parse_jobs(profile, "h100-sxm", question)[0], 2)


def value_of(flag, text):
    words = shlex.split(text, comments=True)
    return words[words.index(flag) + 1]


@pytest.mark.parametrize("framework", ["transformers", "transformers-4", "composer", "torchtitan"])
def test_mixed_precision_under_fsdp_keeps_adams_state_in_fp32(profile, framework):
    found = runcast.predict(profile(), on="h100-sxm", framework=framework, dp=8, shard="fsdp")
    assert found.memory.optimizer_bytes == pytest.approx(2 * 4 * profile().params / 8, rel=0.001)


def test_the_trainer_gets_bf16_under_fsdp_only_if_fp32_state_was_predicted(profile):
    fsdp = {"framework": "transformers", "dp": 8, "shard": "fsdp"}
    assert "--bf16" in shlex.split(settings(profile(), **fsdp), comments=True)
    assert "--bf16" not in shlex.split(settings(profile(), master_weights=False, **fsdp), comments=True)


def test_the_trainer_keeps_whole_gradients_while_it_accumulates_under_fsdp(profile):
    question = {"on": "h100-sxm", "framework": "transformers", "dp": 8, "shard": "fsdp", "accumulate": 4}
    deferred, synced = (runcast.predict(profile(), sync_each_batch=each, **question) for each in (None, True))
    whole_in_bf16, shard_in_fp32 = 2 * profile().params, 4 * profile().params / 8
    assert deferred.peak_memory_bytes - synced.peak_memory_bytes == pytest.approx(whole_in_bf16 - shard_in_fp32, 0.01)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("workload", "choice"),
    [
        ({"quantize": "fp8"}, {}),
        ({"optimizer": "paged-adamw-8bit"}, {}),
        ({"optimizer": "adafactor"}, {}),
        ({"dtype": "fp16"}, {}),
        ({"lora_rank": 8}, {}),
        ({}, {"offload": "optimizer"}),
        ({}, {"offload": "activations"}),
        ({}, {"recompute": "attention"}),
        ({}, {"engine": "compiled"}),
        *(({}, {"loss_kernel": kind}) for kind in ("plain", "fused", "chunked")),
        *(({}, {name: None}) for name in ("master_weights", "fused_kernels", "flash_attention", "fp32_gradients")),
    ],
    ids=str,
)
def test_no_choice_of_the_prediction_is_missing_from_the_settings(profile, framework, workload, choice):
    layout = {"framework": framework, "dp": 4, "shard": FRAMEWORKS[framework].trainer.shards[0]}
    usual = runtime_for("eager", Recipe(framework=framework), layout["shard"]).training
    # None stands for the opposite of the framework's own way.
    choice = {name: not getattr(usual, name) if value is None else value for name, value in choice.items()}
    is_usual = choice.get("loss_kernel") == usual.loss_kernel
    changed = settings(profile(attention="eager", **workload), **layout, **choice)
    assert (changed == settings(profile(attention="eager"), **layout)) == is_usual


def test_a_choice_that_a_framework_lacks_is_named(profile):
    text = settings(profile(optimizer="adamw-8bit"), framework="nanotron", offload="activations")
    assert text.endswith("cannot express: optimizer adamw-8bit, offload activations.")


@pytest.mark.parametrize("virtual_stages", [1, 2, 4])
def test_torchtitan_gets_as_many_stages_as_were_planned(profile, virtual_stages):
    text = settings(profile(), framework="torchtitan", pp=2, virtual_stages=virtual_stages, accumulate=4)
    first, last, each = (
        int(value_of(f"--parallelism.pipeline_parallel_{name}", text))
        for name in ("first_stage_less_layers", "last_stage_less_layers", "layers_per_stage")
    )
    # As in torchtitan's _get_pipeline_metadata.
    assert -(-(8 + first + last) // each) == 2 * virtual_stages
    assert "--training.disable_cuda_graphs" in text
    assert shlex.split(text, comments=True)[-1] == "activation-checkpoint:none"


def test_torchtitan_keeps_frozen_weights_in_16_bits(profile):
    assert value_of("--training.dtype", settings(profile(), framework="torchtitan")) == "float32"
    assert value_of("--training.dtype", settings(profile(lora_rank=8), framework="torchtitan")) == "bfloat16"


@pytest.mark.parametrize(("tp", "ep", "expert_tp"), [(2, 8, "1"), (8, 4, "2"), (2, 1, "2")])
def test_megatron_divides_experts_as_was_predicted(profile, tp, ep, expert_tp):
    text = settings(profile("mixtral"), framework="megatron", tp=tp, ep=ep, dp=8 // tp)
    assert value_of("--expert-tensor-parallel-size", text) == expert_tp
    assert value_of("--moe-token-dispatcher-type", text) == "alltoall"
    for needed in ("--moe-grouped-gemm", "--cross-entropy-loss-fusion", "CUDA_DEVICE_MAX_CONNECTIONS=1"):
        assert needed in text
    assert "--moe" not in settings(profile(), framework="megatron", tp=tp)


def test_deepspeed_overlaps_its_exchanges_and_offloads_only_with_zero(profile):
    plan = runcast.plan(profile(), framework="deepspeed", offload="optimizer", global_batch=64, **JOB)
    assert max(choice.dp for choice in plan.pareto) > 1
    for choice in plan.pareto:
        zero = json.loads(choice.settings.partition("\nAlso")[0])["zero_optimization"]
        assert (zero["overlap_comm"], zero["offload_optimizer"]["device"]) == (True, "cpu")
        assert zero["stage"] == (1 if choice.dp == 1 else int(choice.shard[-1]))


def test_torchtune_gets_a_plan_and_an_unfused_optimizer_with_tp(profile):
    lines = settings(profile(), framework="torchtune", tp=2).splitlines()
    assert "tensor_parallel_plan._component_=torchtune.models.llama3.base_llama_tp_plan" in lines
    assert "optimizer.fused=False" in lines


def test_a_plan_without_a_framework_is_torchtitans_and_names_the_release(profile):
    plan = runcast.plan(profile(), global_batch=64, **JOB)
    assert plan.best.recipe.framework == "torchtitan"
    assert any("torchtitan 0.3.0" in note for note in plan.notes)


def test_a_narrow_terminal_shows_the_settings_line_for_line(profile, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    plan = runcast.plan(profile(quantize="fp8"), global_batch=64, **JOB)
    assert max(map(len, plan.best.settings.splitlines())) > 50
    assert plan.best.settings in report_text(plan_report(plan))


TRAIN = """
import sys
import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(sys.argv[2:])
ids = torch.ones(1024, dtype=torch.long)
samples = [{"input_ids": ids, "labels": ids}] * 8192
Trainer(AutoModelForCausalLM.from_pretrained(sys.argv[1]), arguments, train_dataset=samples).train()
"""


def test_the_trainer_runs_a_plans_settings_in_its_time_and_memory(folders, tmp_path, need):
    need(find_spec("accelerate"), "accelerate")
    question = {"mode": "train", "batch": 8, "seq": 1024, "framework": "transformers", "global_batch": 128, **JOB}
    replicated = runcast.plan(folders["llama"], **question).pareto[0]
    # Only a sharded layout is within this.
    best = runcast.plan(folders["llama"], max_memory_bytes=replicated.peak_memory_bytes - 2**29, **question).pareto[0]
    assert (best.shard, best.accumulate > 1) == ("fsdp", True)
    (tmp_path / "train.py").write_text(TRAIN)
    arguments = [str(folders["llama"]), *shlex.split(best.settings, comments=True)]
    ran = runcast.run(tmp_path / "train.py", arguments, on="h100-sxm", gpus=best.layout.devices, steps=2)
    assert ran.peak_memory_bytes == pytest.approx(best.peak_memory_bytes, rel=0.05)
    assert ran.seconds == pytest.approx(best.seconds, rel=0.05)


def test_a_tied_embedding_is_still_gathered_when_its_gradients_are_summed(tmp_path, need):
    need(find_spec("accelerate"), "accelerate")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES}
    # So wide that the peak is at the end of the backward pass, and not at the loss.
    config |= {"tie_word_embeddings": True, "hidden_size": 8192, "intermediate_size": 128, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 64}))
    (tmp_path / "train.py").write_text(TRAIN)
    fsdp = {"framework": "transformers", "dp": 8, "shard": "fsdp"}
    profile = runcast.profile(tmp_path, mode="train", batch=1, seq=1024)
    flags = shlex.split(settings_for(parse_jobs(profile, "h100-sxm", fsdp)[0], 1), comments=True)
    ran = runcast.run(tmp_path / "train.py", [str(tmp_path), *flags], on="h100-sxm", gpus=8, steps=2)
    planned = runcast.predict(profile, on="h100-sxm", **fsdp)
    assert ran.peak_memory_bytes == pytest.approx(planned.peak_memory_bytes, rel=0.05)
