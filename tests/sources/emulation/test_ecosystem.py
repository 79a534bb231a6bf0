"""The libraries that docs/libraries.md names, each under a script."""

import json
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import runcast
from runcast.compat.deepspeed import get_model_profile
from runcast.trace.summary import trace_of

LLAMA = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "vocab_size": 1024},
    **{"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 2},
}


@pytest.fixture
def run_lines(project, need, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (project / "llama").mkdir()
    (project / "llama/config.json").write_text(json.dumps(LLAMA))

    def run(lines, needs=(), **options):
        for package in needs:
            need(find_spec(package), package)
        (project / "job.py").write_text(f"import torch{lines}")
        return runcast.run("job.py", on="a10g", **options)

    return run


class Metric(nn.Module):
    """As in torchmetrics, comparing it builds a new module, and its hash follows its state."""

    def __init__(self, *parts):
        super().__init__()
        self.parts, self.updates = nn.ModuleList(parts), 0

    def forward(self, value):
        self.updates += 1
        return value.sum()

    def __eq__(self, other):
        raise AssertionError("modules must be told apart by identity")

    def __hash__(self):
        return hash((id(self), self.updates))


def test_a_profile_keeps_modules_by_identity():
    model = nn.Sequential(nn.Linear(8, 4), Metric())
    profile = runcast.profile(model, (torch.ones(2, 8),))
    assert profile.macs == 2 * 8 * 4
    assert [op.module for op in trace_of(profile).segments[0].ops] == ["0", "1"]
    assert get_model_profile(model, input_shape=(2, 8), print_profile=False, as_string=False)[1] == 2 * 8 * 4


@pytest.mark.parametrize(("strategy", "shard"), [("ddp", "none"), ("deepspeed_stage_2", "zero2")])
def test_lightning_trains_with_torchmetrics(run_lines, strategy, shard):
    lines = f"""
import lightning, torchmetrics
class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy = torch.nn.Linear(512, 10), torchmetrics.Accuracy("multiclass", num_classes=10)
    def training_step(self, batch):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy)
        return torch.nn.functional.cross_entropy(logits, batch[1])
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
data = torch.utils.data.TensorDataset(torch.zeros(6400, 512), torch.zeros(6400, dtype=torch.long))
trainer = lightning.Trainer(max_epochs=3, strategy="{strategy}", accumulate_grad_batches=2, enable_progress_bar=False)
trainer.fit(Classifier(), torch.utils.data.DataLoader(data, batch_size=16))
"""
    ran = run_lines(lines, needs=("lightning", "torchmetrics"), gpus=4)
    assert (ran.layout.dp, ran.layout.shard, ran.layout.accumulate) == (4, shard, 2)
    assert (ran.profile.params, ran.total_steps) == (5130, 3 * 6400 // (4 * 16 * 2))
    assert ran.samples_per_second == pytest.approx(4 * 16 * 2 / ran.seconds)
    assert not [note for note in ran.notes if "failed" in note or "no gradient depends" in note]


def test_qlora_through_peft_and_bitsandbytes_holds_what_predict_says(run_lines):
    lines = """
import bitsandbytes, peft
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
scheme = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, bnb_4bit_use_double_quant=True)
model = AutoModelForCausalLM.from_pretrained("llama", quantization_config=scheme)
model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
optimizer = bitsandbytes.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad])
tokens = torch.ones(1, 16, dtype=torch.long, device="cuda")
for _ in range(100):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    ran = run_lines(lines, needs=("peft", "bitsandbytes"))
    workload = {"mode": "train", "batch": 1, "seq": 16, "quantize": "int4", "lora_rank": 16, "optimizer": "adamw-8bit"}
    told = runcast.predict("llama", on="a10g", **workload)
    assert ran.profile.params == runcast.profile("llama", **workload).params
    assert trace_of(ran.profile).options.optimizer == "adamw-8bit"
    assert ran.memory.optimizer_bytes == pytest.approx(told.memory.optimizer_bytes, rel=0.01)
    assert ran.memory.weights_bytes == pytest.approx(told.memory.weights_bytes, rel=0.02)


def test_a_quantised_checkpoint_never_takes_the_room_of_its_16_bit_weights(project, run_lines):
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    (project / "llama/config.json").write_text(json.dumps(LLAMA | {"quantization_config": scheme}))
    ran = run_lines("""
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("llama", dtype="auto", device_map="auto")
with torch.no_grad():
    model(torch.ones(1, 16, dtype=torch.long, device="cuda"))
""")
    layers, embeddings = 2 * (4 * 4096**2 + 3 * 4096 * 8192), 2 * 1024 * 4096
    assert ran.peak_memory_bytes == pytest.approx(layers * (0.5 + 2.5 / 128) + 2 * embeddings, rel=0.02)


def test_pretrained_vision_and_diffusion_models_need_no_weights(project, run_lines):
    unet = {"_class_name": "UNet2DModel", "block_out_channels": [32], "layers_per_block": 1}
    unet |= {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    (project / "unet").mkdir()
    (project / "unet/config.json").write_text(json.dumps(unet))
    ran = run_lines("""
import diffusers, timm, torchvision
unet = diffusers.UNet2DModel.from_pretrained("unet", torch_dtype=torch.float16).cuda()
assert unet(torch.ones(1, 3, 8, 8, device="cuda").half(), 1).sample.dtype == torch.float16
del unet
pair = torch.nn.ModuleList([timm.create_model("resnet18", pretrained=True)])
pair.append(torchvision.models.resnet18(weights="DEFAULT"))
optimizer = torch.optim.SGD(pair.cuda().parameters())
for _ in range(100):
    images = torch.ones(2, 3, 64, 64, device="cuda")
    sum(each(images).mean() for each in pair).backward()
    optimizer.step()
""")
    assert ran.profile.params == 2 * 11_689_512


def test_checkpoints_give_stand_ins_for_weights_and_values_for_data(project, run_lines):
    state = nn.Linear(1024, 1024).state_dict()
    torch.save({"model": state, "step": 700, "order": torch.arange(5)}, project / "last.pt")
    save_file(state, project / "last.safetensors")
    ran = run_lines("""
from safetensors.torch import load_file
model, saved = torch.nn.Linear(1024, 1024).cuda(), torch.load("last.pt")
assert saved["order"].tolist() == [0, 1, 2, 3, 4]
for state in (saved["model"], load_file("last.safetensors")):
    assert state["weight"][0, 0].item() == 0.5
    model.load_state_dict(state)
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
for _ in range(saved["step"], 1000):
    with torch.autocast("cuda"):
        loss = model(torch.ones(8, 1024, device="cuda")).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
""")
    assert (ran.total_steps, trace_of(ran.profile).options.dtype) == (300, "amp-fp16")


def test_a_loader_with_workers_runs_in_the_scripts_process_and_a_slow_one_is_named(run_loop):
    ran = run_loop("""
        import os, time
        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 400
            def __getitem__(self, index):
                time.sleep(0.02)
                return os.getpid()
        for processes in torch.utils.data.DataLoader(Slow(), batch_size=4, num_workers=1, persistent_workers=True):
            assert processes.tolist() == [os.getpid()] * 4
            train(8)
    """)
    assert ran.total_steps == 100
    assert ran.loading_seconds >= 4 * 0.02
    assert any(note.startswith("Data loading is slower") for note in ran.notes)


def test_loggers_are_switched_off_even_where_they_are_installed(project, run_loop):
    loggers = "wandb, mlflow, comet_ml, neptune, clearml, aim, swanlab, trackio, dvclive, codecarbon"
    (project / "wandb").mkdir()
    (project / "wandb/__init__.py").write_text("raise SystemExit('the real wandb ran')")
    ran = run_loop(f"""
        import {loggers}
        from huggingface_hub import HfApi
        wandb.init(config={{"steps": 70}})
        HfApi().upload_file(path_or_fileobj=b"", path_in_repo="loss.txt", repo_id="me/model")
        with mlflow.start_run(), codecarbon.EmissionsTracker():
            for step in range(wandb.config.steps):
                for logger in ({loggers}):
                    logger.log({{"loss": train(8).mean()}} if logger is wandb else step)
    """)
    assert ran.total_steps == 70
    assert not [note for note in ran.notes if "kept from reaching" in note]


def test_a_checkpoint_can_be_saved_over_the_file_that_it_came_from(run_loop):
    ran = run_loop("""
        for numbers in (2**12, 2**24):
            torch.save({"order": torch.arange(numbers), "optimizer": {}}, "last.pt")
            saved = torch.load("last.pt")
            torch.save({"order": saved["order"]}, "last.pt")
            assert torch.load("last.pt")["order"][-1] == numbers - 1
        for _ in range(30):
            train(8)
    """)
    assert ran.total_steps == 30


def test_a_model_that_stays_on_the_cpu_and_a_thread_that_plots_are_no_part_of_the_step(run_loop):
    ran = run_loop("""
        import threading
        probe = torch.nn.Linear(8, 8)
        probe(torch.ones(1, 8))
        for _ in range(30):
            plotter = threading.Thread(target=lambda logits: logits.cpu().numpy(), args=(train(8),))
            plotter.start()
            plotter.join()
    """)
    names = {op.call.name for segment in trace_of(ran.profile).segments for op in segment.ops}
    assert ran.profile.params == 513 * 32000
    assert names.isdisjoint({"collective", "read_on_host"})
