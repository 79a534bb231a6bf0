"""A plain loop, on a GPU if there is one. Its words choose among: small, ddp, amp, compile, accumulate, vary."""

import contextlib
import sys

import torch
from model import Model

words = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() and "cpu" not in words else "cpu"
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), fused=True if "compile" in words else None)
model.to(device)
if "compile" in words:
    model = torch.compile(model)
if "ddp" in words:
    torch.distributed.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(model)
passes = 4 if "accumulate" in words else 1


def batch(step):
    shape = (2, 8) if "small" in words else (64, 128 * (1 + step % 4) if "vary" in words else 512)
    return torch.zeros(shape, dtype=torch.long).to(device)


for step in range(2 if device == "cpu" else 5000):
    if "evaluate" in words and step % 2 == 0:
        with torch.no_grad():
            print(sum(model(batch(0)).item() for _ in range(200 if step == 0 else 1)))
    for done in range(1, passes + 1):
        quiet = model.no_sync() if "ddp" in words and done < passes else contextlib.nullcontext()
        with quiet:
            with torch.autocast(device, torch.bfloat16, enabled="amp" in words):
                loss = model(batch(step))
            loss.backward()
    optimizer.step()
    optimizer.zero_grad()
