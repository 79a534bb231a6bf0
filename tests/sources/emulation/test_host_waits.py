"""Copies to the GPU, syncs, and work that stays on the CPU."""

import pytest

import runcast
from runcast.base.errors import RuncastError
from runcast.trace.summary import trace_of


def waits(prediction):
    ops = (op for segment in trace_of(prediction.profile).segments for op in segment.ops)
    names = ("copy_from_host", "empty_cache", "read_on_host", "_local_scalar_dense")
    return [(op.call.name, int(op.line.partition(":")[2])) for op in ops if op.call.name in names]


def test_only_copies_that_block_are_in_the_step_and_each_wait_has_its_line(run_loop):
    found = run_loop("""
        pageable, locked = torch.ones(8192, 512), torch.ones(8192, 512, pin_memory=True)
        side = torch.cuda.Stream()
        for step in range(100):
            x = pageable.cuda()
            x = x + pageable.to("cuda", non_blocking=True)
            x = x + locked.cuda()
            x = x + locked.cuda(non_blocking=True)
            x = x + pageable.clone().pin_memory().to("cuda", non_blocking=True)
            with torch.cuda.stream(side):
                ahead = pageable.cuda()
            loss = model(x + ahead).mean()
            loss.backward()
            loss.item()
            loss.cpu()
            loss.to("cpu", non_blocking=True)
            torch.cuda.current_stream().synchronize()
            torch.cuda.empty_cache()
            optimizer.step()
            optimizer.zero_grad()
        """)
    copies = [("copy_from_host", line) for line in (5, 6, 7)]
    syncs = [("_local_scalar_dense", 14), ("read_on_host", 15), ("read_on_host", 17), ("empty_cache", 18)]
    assert waits(found) == copies + syncs
    at_the_slots_rate = 3 * 8192 * 512 * 4 / 32e9  # PCIe 4
    assert at_the_slots_rate < found.bound_seconds["link"] < 1.6 * at_the_slots_rate
    doubled = runcast.predict(found.profile, on="a10g", batch=2 * 8192, engine="compiled")
    assert doubled.bound_seconds["link"] == pytest.approx(2 * found.bound_seconds["link"], rel=0.05)


def test_a_self_test_on_the_cpu_is_no_part_of_the_job(run_loop):
    found = run_loop("""
        probe = torch.nn.Linear(2, 2)
        own = torch.optim.SGD(probe.parameters())
        for _ in range(4):
            probe(torch.ones(1, 2)).sum().backward()
            own.step()
        for step in range(100):
            train()
        """)
    assert (found.total_steps, found.profile.params) == (100, 513 * 32000)


def test_endless_training_on_the_cpu_is_refused(run_loop):
    lines = """
        small = torch.nn.Linear(2, 2)
        while True:
            small(torch.ones(1, 2)).sum().backward()
        """
    with pytest.raises(RuncastError, match="keeps its model on the CPU") as refusal:
        run_loop(lines, timeout=60)
    assert "limit" not in str(refusal.value)
