"""What a campaign's worker does with each task of `record` and `calibrate`."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from math import ceil
from typing import Any

import psutil
import torch

from runcast.base.errors import RuncastError, describe
from runcast.base.timing.clocks import Clock
from runcast.base.timing.samples import Samples
from runcast.base.timing.sampling import Budget, time_call
from runcast.hardware.host import describe_host
from runcast.measure.device_clocks import clock_for, device_title, find_torch_device, wall_clock_for
from runcast.measure.operators.allocator import KeptMemory
from runcast.measure.operators.configurations import Configuration, build, is_own, trace_configuration
from runcast.measure.operators.machine_speed import MachineSpeed
from runcast.measure.operators.operands import Operands
from runcast.measure.operators.replay import Run, in_turn, replay
from runcast.runtimes.eager import eager_kernels
from runcast.runtimes.kernels import Kernel
from runcast.sources.workloads.copying import copy_module
from runcast.sources.workloads.stepping import RunnableStep, running
from runcast.sources.workloads.tensors import tensors_in
from runcast.step.costs.calibrated.stored import encode_kernels
from runcast.trace.trace import Op
from runcast.trace.trace_file import call_from
from runcast.trace.workload_options import Options

_MAX_COPIES = 64
_MODEL_IN_OPERATORS = 15  # a running model gets the time of so many operators
_ATTEMPTS, _FAULT_SHARE = 3, 0.03  # a timing with more of page faults in it is taken again
_GPU_SAMPLE_SECONDS = 1e-3  # an event costs microseconds, so a GPU's samples are runs of many launches


class _Bench:
    """What a worker keeps from one task to the next."""

    def __init__(self, torch_device: str, threads: int) -> None:
        self.device, host = find_torch_device(torch_device), describe_host()
        self.cpu = self.device.type == "cpu"
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self._memory = KeptMemory() if self.cpu else None
        self._machine_speed = MachineSpeed() if self.cpu else None
        self.operands = Operands(self.device)
        memory_bytes = torch.cuda.mem_get_info(self.device)[1] if self.device.type == "cuda" else host.memory_bytes
        self._about = {"device": device_title(self.device), "memory_bytes": memory_bytes}

    def time(self, run: Run, budget: Budget, clock: Clock | None = None) -> dict[str, Any]:
        if self._memory is None or self._machine_speed is None:
            samples, conditions = time_call(run, budget=budget, clock=clock or clock_for(self.device)), dict[str, Any]()
        else:
            samples, conditions = _time_on_cpu(run, budget, self._memory, self._machine_speed)
        rounded = [max(float(f"{each:.5g}"), 1e-9) for each in samples.seconds]
        return {**self._about, **conditions, "samples_seconds": rounded}

    def time_inside(self, step: RunnableStep, seconds: float, visit: int = 1) -> dict[str, Any]:
        """Times the operators inside a running step.

        It gives nothing on an accelerator, which would wait for the code that watches it.
        """
        if self._memory is None or self._machine_speed is None:
            return {}
        from runcast.measure.operators.in_place import time_in_place

        inside = time_in_place(step, self._machine_speed, seconds, visit)
        return {**self._about, "fresh_byte_seconds": self._memory.fresh_byte_seconds(), "inside": inside}


def _time_on_cpu(
    run: Run, budget: Budget, memory: KeptMemory, machine_speed: MachineSpeed
) -> tuple[Samples, dict[str, Any]]:
    fresh_byte_seconds, faulted = memory.fresh_byte_seconds(), list[int]()

    def note_conditions() -> None:
        machine_speed.read()
        faulted.append(memory.faulted_bytes())

    for _ in range(_ATTEMPTS):
        faulted.clear()
        samples = time_call(run, budget=budget, before=note_conditions)
        conditions = {"pace_seconds": machine_speed.take(), "fresh_byte_seconds": fresh_byte_seconds}
        fresh = [after - before for before, after in pairwise([*faulted, memory.faulted_bytes()])]
        if statistics.median(fresh) * fresh_byte_seconds <= _FAULT_SHARE * samples.median_seconds:
            break
        memory.reserve(2 * sum(fresh))
    return samples, conditions


_bench = cache(_Bench)


def measure(task: Mapping[str, Any]) -> dict[str, Any]:
    bench = _bench(task["torch_device"], task["threads"])
    budget = Budget(
        seconds=task["seconds"],
        min_samples=3,
        max_samples=40,
        uncertainty=0.02,
        warmup_seconds=min(task["seconds"] / 10, 0.02),
        min_sample_seconds=0 if bench.cpu else _GPU_SAMPLE_SECONDS,
    )
    timers = {"call": _time_call, "network": _time_network, "model": _time_model}
    timer = next((timers[key] for key in timers if key in task), _time_operator)
    return timer(task, bench, budget)


def _kernels(ops: Iterable[Op], bench: _Bench) -> Counter[Kernel]:
    return Counter(kernel for op in ops for kernel in eager_kernels(op.call, cpu=bench.cpu))


def _time_call(task: Mapping[str, Any], bench: _Bench, budget: Budget) -> dict[str, Any]:
    call = call_from(task["call"])
    _check_memory(sum(tensor.stored_bytes for tensor in (*call.inputs, *call.outputs)), bench)
    torch.set_float32_matmul_precision("high" if task["tf32"] and not bench.cpu else "highest")
    try:
        result = bench.time(replay(call, task["cold"], bench.operands), budget)
    finally:
        bench.operands.restore()
        torch.set_float32_matmul_precision("highest")
    kernels = Counter(eager_kernels(call, cpu=bench.cpu, tf32=task["tf32"]))
    return {**result, "kernels": encode_kernels(kernels.items())}


def _check_memory(size_bytes: int, bench: _Bench) -> None:
    """Linux grants more than it has and then swaps or kills, so the refusal has to come from here."""
    if bench.cpu and size_bytes > psutil.virtual_memory().available + psutil.Process().memory_info().rss:
        raise MemoryError(f"its operands alone take {size_bytes:,} bytes")


def _time_operator(task: Mapping[str, Any], bench: _Bench, budget: Budget) -> dict[str, Any]:
    backward = task["pass"] == "backward"
    made = build(task["operator"], task["parameters"], task["dtype"], bench.device, backward=backward)
    weight_bytes = sum(weight.nbytes for weight in made.module.parameters())
    # Each copy of a backward pass also holds what its forward pass saved.
    copy_bytes = weight_bytes + backward * sum(tensor.nbytes for tensor in tensors_in((made.args, made.kwargs)))
    count = min(ceil(bench.operands.pool_bytes / copy_bytes), _MAX_COPIES) if weight_bytes else 1
    copies = [made, *(replace(made, module=copy_module(made.module, torch.clone)) for _ in range(count - 1))]
    with torch.set_grad_enabled(backward):
        runs = [_backward(each) if backward else _forward(each) for each in copies]
        result = bench.time(in_turn(runs), budget)
    try:
        ops = [op for op in trace_configuration(made).ops if is_own(op) and op.phase == task["pass"]]
    except Exception as error:  # the timing stands, though no fit can use it
        return {**result, "detail": f"not traced, so left out of fits: {describe(error)}"}
    return {**result, "kernels": encode_kernels(_kernels(ops, bench).items())}


def _forward(made: Configuration) -> Run:
    return partial(made.module.get_submodule("operator"), *made.args, **made.kwargs)


def _backward(made: Configuration) -> Run:
    output = next(iter(tensors_in(made.module(*made.args, **made.kwargs))), None)
    if output is None or not output.requires_grad:
        raise RuncastError("its output has no gradient. Record it with --pass forward.")
    wanted = [each for each in (*tensors_in((made.args, made.kwargs)), *made.module.parameters()) if each.requires_grad]
    return partial(torch.autograd.grad, output, wanted, torch.randn_like(output), retain_graph=True, allow_unused=True)


def _time_network(task: Mapping[str, Any], bench: _Bench, budget: Budget) -> dict[str, Any]:
    from runcast.measure.calibration.networks import network_workload  # brings in transformers, which takes seconds

    with running(network_workload(task["network"], weights=True), bench.device) as step:
        whole = replace(budget, warmup_calls=2, min_samples=5, min_sample_seconds=0)
        return bench.time(step, whole, wall_clock_for(bench.device)) | bench.time_inside(step, budget.seconds)


def _time_model(task: Mapping[str, Any], bench: _Bench, budget: Budget) -> dict[str, Any]:
    from runcast.sources.workloads.loading import load_workload

    name, options = task["model"]
    with running(load_workload(name, options=Options.from_dict(options), weights=True), bench.device) as step:
        step()
        return bench.time_inside(step, _MODEL_IN_OPERATORS * budget.seconds, task["parameters"]["visit"])
