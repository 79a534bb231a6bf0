"""How long `runcast run` takes for Llama 3.1 8B under FSDP, against importing the script's own libraries.

Then how that time grows with gradient accumulation. The target: 640 micro-batches take at most twice as long as 8.

python benchmarks/run_speed.py [--only imports|accumulation]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from runcast.sources.workloads.presets import PRESETS

TORCH = """
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
"""
OWN_MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(4096) for _ in range(2))
        sizes = [(4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096), (4096, 14336), (4096, 14336), (14336, 4096)]
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = (nn.Linear(*s, bias=False) for s in sizes)

    def forward(self, x):
        h = self.norms[0](x)
        q, k, v = (f(h).unflatten(2, (-1, 128)).transpose(1, 2) for f in (self.q, self.k, self.v))
        h = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))

blocks = [Block() for _ in range(32)]
model = nn.Sequential(nn.Embedding(128256, 4096), *blocks, nn.Linear(4096, 128256, bias=False)).bfloat16()
loss = lambda tokens: nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
"""
TRANSFORMERS = TORCH + "from transformers import LlamaForCausalLM\n"
PRETRAINED = """
model = LlamaForCausalLM.from_pretrained(".").train()
blocks = model.model.layers
loss = lambda tokens: model(tokens, labels=tokens, use_cache=False).loss
"""
TRAINING = """
torch.distributed.init_process_group("nccl")
for part in (*blocks, model):
    fully_shard(part)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(100_000):
    loss(torch.randint(1000, (1, 4096), device="cuda")).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
SCRIPTS = {"With torch alone": (TORCH, OWN_MODEL), "With transformers": (TRANSFORMERS, PRETRAINED)}

SMALL_MODEL = """
import sys, torch, transformers
count = int(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_config(transformers.GPT2Config(n_layer=6))
data = [dict.fromkeys(("input_ids", "labels"), torch.ones(512, dtype=torch.long))] * 1_000_000
loader = torch.utils.data.DataLoader(data, batch_size=4)
"""
OWN_LOOP = """
optimizer = torch.optim.AdamW(model.cuda().parameters())
loss = lambda batch: model(**{name: each.cuda() for name, each in batch.items()}).loss
"""
INNER_LOOP = """
batches = iter(loader)
for step in range(300):
    for micro_batch in range(count):
        loss(next(batches)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
REMAINDER = """
for at, batch in enumerate(loader):
    loss(batch).backward()
    if (at + 1) % count == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
ACCELERATE = """
import accelerate
accelerator = accelerate.Accelerator(gradient_accumulation_steps=count)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
"""
TRAINER = """
settings = transformers.TrainingArguments("out", per_device_train_batch_size=4, gradient_accumulation_steps=count)
transformers.Trainer(model, settings, train_dataset=data).train()
"""
LIGHTNING = """
import lightning

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

lightning.Trainer(max_epochs=1, accumulate_grad_batches=count).fit(Task(), loader)
"""
# By title, the library that it needs, and its training.
ACCUMULATING = {
    "an inner loop": ("transformers", OWN_LOOP + INNER_LOOP),
    "a remainder": ("transformers", OWN_LOOP + REMAINDER),
    "accelerate": ("accelerate", ACCELERATE),
    "the Trainer": ("accelerate", TRAINER),
    "Lightning": ("lightning", LIGHTNING),
}
MICRO_BATCHES = (8, 640)


def timed(words: list[str], folder: str) -> tuple[float, float]:
    """Seconds on the clock, and on the CPU."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - start, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(title: str, imports: str, model: str, rounds: int) -> None:
    commands = {"the imports": ["-c", imports]} | {
        f"{gpus:,} GPUs": ["-m", "runcast", "run", "--on", "h100-sxm", "--gpus", str(gpus), "train.py"]
        for gpus in (8, 1024)
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(dict(PRESETS["llama-3.1-8b"])))
        Path(folder, "train.py").write_text(imports + model + TRAINING)
        samples = [[timed(words, folder) for words in commands.values()] for _ in range(rounds)]
    medians = [[median(each) for each in zip(*column, strict=True)] for column in zip(*samples, strict=True)]
    print(f"{title:20}{'clock':>9}{'ratio':>6}{'CPU':>10}{'ratio':>6}")
    for name, figures in zip(commands, medians, strict=True):
        print(
            f"  {name:18}", *(f"{own:6.1f} s{own / base:6.2f} " for own, base in zip(figures, medians[0], strict=True))
        )


def compare_accumulation(rounds: int) -> None:
    print(f"{'Micro-batches':20}", *(f"{count:8}" for count in MICRO_BATCHES), f"{'ratio':>6}")
    for title, (library, training) in ACCUMULATING.items():
        if find_spec(library) is None:
            print(f"  {title:18} needs {library}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(SMALL_MODEL + training)
            commands = [["-m", "runcast", "run", "train.py", str(count)] for count in MICRO_BATCHES]
            samples = [[timed(words, folder)[0] for words in commands] for _ in range(rounds)]
        few, many = map(median, zip(*samples, strict=True))
        print(f"  {title:18} {few:6.1f} s {many:6.1f} s {many / few:6.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("imports", "accumulation"))
    asked = parser.parse_args()
    if asked.only != "accumulation":
        for title, (imports, model) in SCRIPTS.items():
            compare(title, imports, model, asked.rounds)
        print(f"The largest process took {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.2f} GiB.")
    if asked.only != "imports":
        compare_accumulation(asked.rounds)


if __name__ == "__main__":
    main()
