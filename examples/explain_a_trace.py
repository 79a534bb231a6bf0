"""Take a profiler trace of a training loop, see where its step goes, and predict it on other GPUs.

The loop uses a GPU if there is one. Its data set is slow on purpose, so that there is something to find.

python explain_a_trace.py
"""

import tempfile
import time

import torch
from torch import nn
from torch.profiler import profile, schedule, tensorboard_trace_handler
from torch.utils.data import DataLoader, Dataset

import runcast


class SlowData(Dataset):
    def __len__(self) -> int:
        return 320

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.002)  # as if it decoded an image
        return torch.randn(512), index % 10


device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())

with tempfile.TemporaryDirectory() as traces:
    with profile(
        schedule=schedule(wait=5, warmup=2, active=3, repeat=1),
        on_trace_ready=tensorboard_trace_handler(traces, use_gzip=True),
        record_shapes=True,
        profile_memory=True,
    ) as profiler:
        for inputs, labels in DataLoader(SlowData(), batch_size=32):
            nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()

    # In a terminal: runcast explain traces/ --on t4,h100-sxm
    explanation = runcast.explain(traces, on=["t4", "h100-sxm"])

print(f"A step takes {explanation.step_seconds * 1000:.1f} ms:")
for part, seconds in explanation.breakdown_seconds.items():
    print(f"  {part}: {seconds / explanation.step_seconds:.0%}")
for finding in explanation.findings:
    print(f"{finding.title} {finding.advice}")
for each in explanation.predictions:
    kernels_ms, step_ms = each.kernel_seconds * 1000, each.seconds * 1000
    print(f"On {each.device}, its kernels would take {kernels_ms:.2f} ms, and the step {step_ms:.1f} ms.")
