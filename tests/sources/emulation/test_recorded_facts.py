"""What a script's trace keeps as data, so that its saved profile has it too."""

import runcast
from runcast.trace.summary import trace_of
from runcast.trace.trace import RecordedLayout


def saved(prediction):
    prediction.profile.save("run.json")
    return trace_of(runcast.load("run.json"))


def test_an_optimizer_that_divides_its_state_is_zero_1(run_loop):
    lines = """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        torch.distributed.init_process_group("nccl")
        replica = torch.nn.parallel.DistributedDataParallel(model)
        del optimizer
        divided = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        for _ in range(3):
            replica(torch.randn(8, 512, device="cuda")).mean().backward()
            divided.step()
            divided.zero_grad()
    """
    trace = saved(run_loop(lines, gpus=2))
    assert trace.loop.layout == RecordedLayout(dp=2, shard="zero1")
    assert (trace.other_optimizers, trace.cuda_graphs) == ((), False)


def test_hybrid_sharding_another_optimizer_cuda_graphs_and_growth_are_kept(project):
    (project / "job.py").write_text(
        """
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("copies", "shards"))
model = fully_shard(torch.nn.Linear(512, 4096).cuda(), mesh=mesh)
optimizer, kept = torch.optim.RMSprop(model.parameters()), []
forward = torch.compile(model, mode="reduce-overhead")
for _ in range(1000):
    for _ in range(2):
        logits = forward(torch.ones(256, 512, device="cuda"))
        logits.mean().backward()
    kept.append(logits.detach())
    optimizer.step()
    optimizer.zero_grad()
"""
    )
    trace = saved(runcast.run("job.py", on="h100-sxm", gpus=4))
    assert trace.loop.layout == RecordedLayout(dp=4, accumulate=2, shard="fsdp", shard_group=2)
    assert (trace.other_optimizers, trace.cuda_graphs) == (("RMSprop",), True)
    assert trace.loop.memory_outlook.growth_bytes == 256 * 4096 * 4
