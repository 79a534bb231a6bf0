"""FSDP 1, or FSDP 2 over tensor parallelism with selective checkpointing."""

import sys
from functools import partial

import torch
from model import Block, Model
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.utils import checkpoint

if sys.argv[1] == "1":
    torch.distributed.init_process_group("nccl")
    model = fsdp.FullyShardedDataParallel(Model(), auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]), device_id=0)
else:
    mesh = init_device_mesh("cuda", (8, 2), mesh_dim_names=("dp", "tp"))
    with torch.device("meta"):
        model = Model(tied=False)
    saved = [torch.ops.aten._scaled_dot_product_flash_attention.default]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, saved)
    for block in model.blocks:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh["tp"], plan)
        block.forward = partial(checkpoint.checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
        fsdp.fully_shard(block, mesh=mesh["dp"])
    fsdp.fully_shard(model, mesh=mesh["dp"])
    assert model.head.weight.is_meta
    model.to_empty(device="cuda")
    torch.nn.init.normal_(model.head.weight)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.zeros(64, 512, dtype=torch.long, device="cuda")).backward()
    optimizer.step()
    optimizer.zero_grad()
