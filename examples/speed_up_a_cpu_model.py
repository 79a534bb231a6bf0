"""Speed up a model on this machine's CPU, without changing it."""

import torch
from torch import nn

import runcast


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


model = nn.Sequential(block(3, 32), block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).eval()

# The first run measures every backend that is installed. Later runs reload the saved plan.
fast = runcast.place(model, (torch.randn(1, 3, 64, 64),))
print(fast.report)

# Other batch sizes are placed too.
image = torch.randn(3, 3, 64, 64)
torch.testing.assert_close(fast(image), model(image), rtol=1e-4, atol=1e-4)

# The placed module follows new weights by itself. It runs them on eager for ten calls, and then compiles again.
nn.init.normal_(model[-1].weight)
for _ in range(12):
    torch.testing.assert_close(fast(image), model(image), rtol=1e-4, atol=1e-4)
print(f"\nWith the new weights: {fast.report.speedup:.1f}x eager, plan reused: {fast.report.reused}")
