import json
from dataclasses import astuple
from textwrap import dedent

import pytest

import runcast
from runcast.trace.summary import trace_of

LLAMA = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 8000, "num_hidden_layers": 3},
    **{"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4},
}
ON_HOST = {"device": "cpu", "pin_memory": True}
LAYERS = "torch.nn.Sequential(*(torch.nn.Linear({0}, {0}, bias=False) for _ in range({1})))"


@pytest.fixture
def run_lines(project):
    (project / "llama").mkdir()
    (project / "llama/config.json").write_text(json.dumps(LLAMA))

    def run(lines, **options):
        (project / "job.py").write_text(f"import torch{dedent(lines)}")
        return runcast.run("job.py", **{"on": "h100-sxm", "gpus": 8, **options})

    return run


def told(**options):
    workload = {"mode": "train", "batch": 4, "seq": 512, "dtype": "bf16", "framework": "deepspeed"}
    return runcast.predict("llama", on="h100-sxm", **workload | options)


@pytest.mark.parametrize(
    ("zero", "options"),
    [
        ({"stage": 0}, {"dp": 8}),
        ({"stage": 1}, {"dp": 8, "shard": "zero1", "accumulate": 2}),
        ({"stage": 3}, {"dp": 8, "shard": "zero3", "accumulate": 20}),
        ({"stage": 2, "offload_optimizer": ON_HOST}, {"shard": "zero2", "accumulate": 4, "offload": "optimizer"}),
        (
            {"stage": 3, "offload_optimizer": ON_HOST, "offload_param": ON_HOST},
            {"dp": 4, "shard": "zero3", "offload": "optimizer", "offload_parameters": True},
        ),
    ],
)
@pytest.mark.usefixtures("run_lines")
def test_a_script_and_its_saved_profile_agree_with_predict(project, zero, options):
    gpus, accumulate, name = options.get("dp", 1), options.get("accumulate", 1), f"zero{zero['stage']}.json"
    config = {
        **{"train_batch_size": 4 * accumulate * gpus, "train_micro_batch_size_per_gpu": 4},
        **{"optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}, "scheduler": {"type": "WarmupLR", "params": {}}},
        **{"bf16": {"enabled": True}, "gradient_clipping": 1.0, "zero_optimization": zero},
    }
    (project / name).write_text(json.dumps(config))
    ran = runcast.run("zero.py", ["--deepspeed", "--deepspeed_config", name], on="h100-sxm", gpus=gpus)
    expected = told(**options)
    assert (ran.layout, ran.recipe, ran.fits) == (expected.layout, expected.recipe, True)
    assert (ran.seconds, ran.tokens_per_second) == pytest.approx((expected.seconds, expected.tokens_per_second), 0.02)
    assert astuple(ran.memory) == pytest.approx(astuple(expected.memory), rel=0.01, abs=2**20)
    assert ran.total_steps == 6400 // config["train_batch_size"]
    assert ran.job_hours == pytest.approx(ran.total_steps * ran.seconds / 3600)

    ran.profile.save("step.json")
    opened = runcast.predict("step.json", on="h100-sxm")
    assert (opened.layout, opened.recipe, opened.memory) == (ran.layout, ran.recipe, ran.memory)
    assert (opened.seconds, opened.job_hours) == pytest.approx((ran.seconds, ran.job_hours))
    if accumulate == 20:
        more = runcast.predict("step.json", on="h100-sxm", dp=16)
        assert (more.layout, more.job_hours) == (told(**options | {"dp": 16}).layout, None)
        assert more.memory.optimizer_bytes == pytest.approx(ran.memory.optimizer_bytes / 2)


def test_the_trainer_fills_in_auto_and_evaluates_with_the_state_on_the_host(run_lines):
    ran = run_lines("""
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}
        config = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
        config |= {"gradient_accumulation_steps": "auto", "bf16": {"enabled": "auto"}, "zero_optimization": zero}
        args = TrainingArguments(
            "out", deepspeed=config, bf16=True, per_device_train_batch_size=4, gradient_accumulation_steps=2,
            per_device_eval_batch_size=4, eval_strategy="epoch", num_train_epochs=2, prediction_loss_only=True,
        )
        model = AutoModelForCausalLM.from_pretrained("llama", use_cache=False)
        data = [{"input_ids": [1] * 512, "labels": [1] * 512}] * 6400
        trainer = Trainer(model=model, args=args, train_dataset=data, eval_dataset=data[:64])
        trainer.train()
        trainer.save_model()
    """)
    expected = told(dp=8, shard="zero3", accumulate=2, offload="optimizer")
    assert (ran.layout, ran.recipe, ran.fits, ran.total_steps) == (expected.layout, expected.recipe, True, 200)
    assert ran.peak_memory_bytes == pytest.approx(expected.peak_memory_bytes, rel=0.02)
    assert not [note for note in ran.notes if "failed" in note]


def test_accelerate_hands_its_plugin_to_the_engine(run_lines):
    ran = run_lines(f"""
        from accelerate import Accelerator, DeepSpeedPlugin
        plugin = DeepSpeedPlugin(zero_stage=2, gradient_accumulation_steps=50)
        accelerator = Accelerator(mixed_precision="fp16", deepspeed_plugin=plugin)
        model = {LAYERS.format(1024, 4)}
        loader = torch.utils.data.DataLoader(torch.zeros(160_000, 1).expand(-1, 1024), batch_size=4)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch.half()).mean())
                optimizer.step()
                optimizer.zero_grad()
    """)
    assert (ran.layout.words(), ran.total_steps) == (["dp 8", "zero2", "accumulate 50"], 100)
    assert ran.memory.optimizer_bytes == 12 * ran.profile.params / 8
    assert ran.samples_per_second == pytest.approx(8 * 4 * 50 / ran.seconds)


@pytest.mark.parametrize("is_built_partitioned", [True, False])
def test_a_model_larger_than_the_gpu_fits_only_if_it_is_built_under_zero_init(run_lines, is_built_partitioned):
    """Its 16-bit weights take 16 GiB, and a T4 has 15."""
    lines = f"""
        import deepspeed
        config = {{"train_batch_size": 64, "fp16": {{"enabled": True}}, "zero_optimization": {{"stage": 3}}}}
        with deepspeed.zero.Init(config_dict_or_path=config, enabled={is_built_partitioned}):
            model = torch.nn.Sequential(*(torch.nn.Sequential({LAYERS.format(8192, 2)}) for _ in range(64)))
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
        assert torch.cuda.memory_allocated() == 2**34 / 64
        for _ in range(10):
            engine.backward(engine(torch.ones(1, 8192, device="cuda").half()).mean())
            engine.step()
    """
    ran = run_lines(lines, on="t4", gpus=64)
    assert ran.fits is is_built_partitioned
    assert ran.out_of_memory_at == (None if is_built_partitioned else "job.py:6")


def test_the_rest_of_the_package_serves_a_script(run_lines):
    ran = run_lines(f"""
        import deepspeed
        import deepspeed.comm as dist
        from deepspeed.accelerator import get_accelerator
        from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
        from deepspeed.runtime.utils import see_memory_usage

        deepspeed.init_distributed()
        device = get_accelerator().current_device_name()
        count = torch.tensor(1, device=device)
        dist.all_reduce(count)
        assert (count.item(), dist.get_world_size(), dist.get_local_rank()) == (8, 8, 0)
        teacher, model = torch.nn.Linear(1024, 1024, bias=False).cuda().requires_grad_(False), {LAYERS.format(1024, 4)}
        zero = {{"stage": 3, "zero_hpz_partition_size": 4, "overlap_comm": False, "reduce_bucket_size": 1e6}}
        config = {{"train_batch_size": 64, "bf16": {{"enabled": True}}, "zero_optimization": zero}}
        engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=torch.optim.RMSprop, config=config)
        with deepspeed.zero.GatheredParameters(model[0].weight, modifier_rank=0):
            assert (model[0].weight.shape, model[0].weight.dtype) == ((1024, 1024), torch.bfloat16)
        assert engine.load_checkpoint("saved") == (None, None)
        engine.save_checkpoint("saved", client_state={{"epoch": 3}})
        assert engine.load_checkpoint("saved")[1]["epoch"] == 3
        for _ in range(100):
            inputs = teacher(torch.ones(8, 1024, device=device)).bfloat16().requires_grad_()
            engine.backward(deepspeed.checkpointing.checkpoint(engine, inputs).mean())
            engine.step()
            see_memory_usage("after a step")
    """)
    trained = 4 * 1024**2
    assert trace_of(ran.profile).options.checkpointing
    assert ran.memory.optimizer_bytes == 8 * trained / 8  # a master weight, and RMSprop's one state
    assert ran.memory.weights_bytes >= 4 * 1024**2 + 2 * trained / 8  # the teacher is whole
    for words in ("RMSprop is priced as", "overlap_comm is off", "zero_hpz_partition_size", "up to 9.91 MiB"):
        assert any(words in note for note in ran.notes), words


def test_fitting_is_unknown_where_deepspeeds_buckets_could_tip_it(run_lines):
    ran = run_lines(f"""
        import deepspeed
        zero = {{"stage": 2, "overlap_comm": True, "reduce_bucket_size": 2e10}}
        config = {{"train_batch_size": 8, "optimizer": {{"type": "Adam"}}, "zero_optimization": zero}}
        engine, *_ = deepspeed.initialize(model={LAYERS.format(64, 2)}, config=config)
        for _ in range(100):
            engine.backward(engine(torch.ones(1, 64, device="cuda")).mean())
            engine.step()
    """)
    assert ran.fits is None
    assert any("up to 149 GiB" in note for note in ran.notes)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("deepspeed.pipe.PipelineModule([model], num_stages=2)", "DeepSpeed's pipeline"),
        ("deepspeed.moe.layer.MoE(64, model)", "DeepSpeed's mixture of experts"),
        ("deepspeed.init_inference(model)", "DeepSpeed's inference engine"),
        ("deepspeed.ops.op_builder.CPUAdamBuilder()", "deepspeed.ops.op_builder.CPUAdamBuilder"),
        ("start(optimizer={'type': 'OneBitAdam'})", "DeepSpeed's optimizer OneBitAdam"),
        (
            "start(zero_optimization={'stage': 3, 'offload_param': {'device': 'nvme'}})",
            ".* to NVMe",
        ),
    ],
)
def test_what_is_not_priced_is_refused_by_name(run_lines, call, words):
    with pytest.raises(runcast.RuncastError, match=f"cannot stand in for at job.py:\\d: {words}"):
        run_lines(f"""
            import deepspeed
            model = torch.nn.Linear(64, 64)
            start = lambda **config: deepspeed.initialize(model=model, config={{"train_batch_size": 8, **config}})
            {call}
        """)


def test_the_engines_own_count_ends_the_job_and_an_evaluation_holds_no_offloaded_state(run_lines):
    ran = run_lines(f"""
        import deepspeed
        zero = {{"stage": 2, "offload_optimizer": {{"device": "cpu"}}}}
        config = {{"train_batch_size": 32, "gradient_accumulation_steps": 4, "zero_optimization": zero}}
        config |= {{"bf16": {{"enabled": True}}, "optimizer": {{"type": "AdamW"}}}}
        engine, *_ = deepspeed.initialize(model={LAYERS.format(2048, 1)}, config=config)
        while engine.global_steps < 700:
            engine.backward(engine(torch.ones(1, 2048, device="cuda").bfloat16()).mean())
            engine.step()
        with torch.no_grad():
            engine(torch.ones(2**16, 2048, device="cuda", dtype=torch.bfloat16))
    """)
    assert (ran.total_steps, ran.fits) == (700, True)
    assert ran.peak_memory_bytes == pytest.approx(2 * 2048**2 + 2 * 2 * 2**16 * 2048, rel=0.001)
