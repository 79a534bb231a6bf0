"""A GAN's loop, after much of what scripts do besides training. Each `assert` holds on a real GPU."""

import os
import shutil
import sqlite3
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import wandb
from flash_attn import flash_attn_func
from safetensors.torch import load_file, save_file
from torch import nn

assert (os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"], torch.cuda.device_count()) == ("8", "4", 4)
assert torch.accelerator.current_accelerator().type == "cuda"
assert torch.cuda.get_device_capability() == (8, 0)
assert 39 < torch.cuda.get_device_properties(0).total_memory / 2**30 < 40.1
dist.init_process_group("nccl")
count, names = torch.tensor(3, device="cuda"), [None] * 8
dist.all_reduce(count)
dist.all_gather_object(names, "rank")
assert (count.item(), names) == (24, ["rank"] * 8)
assert wandb.init(mode="online", config={"lr": 0.1}).config.lr == 0.1

huge = torch.zeros(2**28, device="cuda")
assert (huge.is_cuda, huge.is_meta, str(huge.device), huge.cpu().device.type) == (True, False, "cuda:0", "cpu")
assert 2**30 <= torch.cuda.memory_allocated() < 2**30 + 2**20
del huge
moved = []
worker = threading.Thread(target=lambda: moved.append(torch.arange(3).pin_memory().cuda(non_blocking=True)))
worker.start()
worker.join()
assert moved[0].tolist() == [0, 1, 2]
assert flash_attn_func(*[torch.ones(1, 8, 2, 64, device="cuda").half()] * 3, causal=True).shape == (1, 8, 2, 64)

maker = nn.Sequential(nn.LazyLinear(256), nn.SyncBatchNorm(256), nn.Linear(256, 1024)).cuda()
maker(torch.ones(2, 16, device="cuda"))
critic = nn.Linear(1024, 32).to(0)
assert torch.arange(2, device=0).device == torch.device(0) == critic.weight.device
critic.load_state_dict(torch.load("checkpoints/best.pt", map_location="cuda"))
torch.save(critic.state_dict(), "checkpoints/best.pt")
assert torch.load("checkpoints/best.pt")["weight"].shape == (32, 1024)
os.makedirs("out/deep")
save_file(critic.state_dict(), "out/deep/weights.safetensors")
critic.load_state_dict(load_file("out/deep/weights.safetensors"))
np.save("out/values.npy", np.arange(3))
with open("log.txt", "a") as log:
    log.write(" and more")
assert Path("log.txt").read_text() == "kept and more"
os.rename("checkpoints", "old")
assert os.listdir("old") == ["best.pt"]
shutil.rmtree("old")
assert not os.path.exists("checkpoints")
sqlite3.connect("runs.db").execute("create table runs (loss)")
subprocess.run("rm log.txt; touch by-a-shell", shell=True, check=True)


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(1024)


loader = torch.utils.data.DataLoader(Slow(), batch_size=2, pin_memory=True)
makes, judges = torch.optim.Adam(maker.parameters(), fused=True), torch.optim.SGD(critic.parameters(), momentum=0.9)
scaler = torch.amp.GradScaler()
for _ in range(7):
    for real in loader:
        with torch.autocast("cuda"):
            fake = maker(torch.randn(2, 16, device="cuda"))
            loss = critic(real.cuda()).mean() - critic(fake.detach()).mean()
        scaler.scale(loss).backward()
        scaler.step(judges)
        with torch.autocast("cuda"):
            loss = critic(fake).mean()
        scaler.scale(loss).backward()
        scaler.unscale_(makes)
        nn.utils.clip_grad_norm_(maker.parameters(), 1.0)
        scaler.step(makes)
        scaler.update()
        makes.zero_grad()
        judges.zero_grad()
        print(f"loss {loss:.2f}")
