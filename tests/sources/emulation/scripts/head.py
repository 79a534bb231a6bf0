"""One wide layer, whose output takes 500 MiB for a batch of 4,096. Tests write the loops round it."""

import torch

model = torch.nn.Linear(512, 32000).cuda()
optimizer = torch.optim.AdamW(model.parameters())


def forward(batch=4096):
    return model(torch.randn(batch, 512, device="cuda"))


def train(batch=4096):
    logits = forward(batch)
    logits.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return logits.detach()


@torch.no_grad()
def evaluate(batch):
    return forward(batch).mean().item()
