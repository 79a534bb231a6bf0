"""What a script's trace keeps as data, so that its saved profile has it too."""

import pytest

import runcast
from runcast.hardware.catalogue import find_device
from runcast.sources.emulation.launching import facts_of, launch
from runcast.sources.emulation.script_job import GaveUpOnMemory, ScriptJob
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


def test_gathers_of_the_model_or_among_tensor_parallel_ranks_are_no_sharding(run_loop):
    lines = """
        import torch.distributed as dist
        from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
        dist.init_process_group("nccl")
        pair = dist.new_group([0, 1])

        def gather(own, group=None):
            dist.all_gather([torch.empty_like(own) for _ in range(dist.get_world_size(group))], own, group)

        class Halves(torch.nn.Linear):
            def forward(self, x):
                gather(x)
                dist.all_reduce(y := super().forward(x), group=pair)
                return y

        class Gathering(torch.optim.RMSprop):
            def step(self):
                gather(self.param_groups[0]["params"][0].grad, pair)

        whole = torch.nn.Sequential(Halves(512, 512)).cuda()
        copied = FullyShardedDataParallel(whole, sharding_strategy=ShardingStrategy.NO_SHARD)
        optimizer = Gathering(copied.parameters())
        for _ in range(3):
            copied(torch.randn(8, 512, device="cuda")).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    assert saved(run_loop(lines, gpus=4)).loop.layout == RecordedLayout(dp=2, tp=2)


def test_giving_up_on_memory_has_an_error_of_its_own(project):
    lines = ["from head import *", "try:", "    train(2**18)", "except torch.OutOfMemoryError:", "    exit(1)"]
    (project / "job.py").write_text("\n".join(lines))
    job = ScriptJob("job.py", False, [], 1, 1, facts_of(find_device("a10g")), None, 120, memory_limit_bytes=2**30)
    with pytest.raises(GaveUpOnMemory):
        launch(job, output_to_stderr=True)
