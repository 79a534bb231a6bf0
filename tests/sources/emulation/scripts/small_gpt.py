"""A small GPT in fp32 with its attention written out. Each argument makes one of the changes that advice names."""

import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

asked = dict(word.partition("=")[::2] for word in sys.argv[1:])
batch, width, accumulate = (int(asked.get(*each)) for each in (("batch", 8), ("width", 768), ("accumulate", 1)))
TOKENS = 1024


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))
        self.register_buffer("future", torch.ones(TOKENS, TOKENS).tril() == 0)

    def forward(self, x):
        q, k, v = (each.unflatten(2, (-1, 64)).transpose(1, 2) for each in self.qkv(self.norm(x)).split(width, 2))
        if "fused" in asked:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = (q @ k.mT / 8).masked_fill(self.future, -torch.inf).softmax(-1) @ v
        return x + self.mlp(mixed.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(32000, width), nn.Linear(width, 32000)
        self.blocks = nn.ModuleList(Block() for _ in range(6))

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in asked else block(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


model = Model().cuda()
if asked.keys() & {"ddp", "fsdp"}:
    torch.distributed.init_process_group("nccl")
if "ddp" in asked:
    model = nn.parallel.DistributedDataParallel(model)
for part in (*model.blocks, model) if "fsdp" in asked else ():
    fully_shard(part)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(1000):
    for _ in range(accumulate):
        with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in asked):
            loss = model(torch.randint(32000, (batch, TOKENS)).cuda())
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
