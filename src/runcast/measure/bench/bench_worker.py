"""What each fresh process of a benchmark does."""

from typing import Any

import torch

from runcast.base.errors import RuncastError
from runcast.base.timing.sampling import Budget, time_call
from runcast.measure.device_clocks import find_torch_device, torch_threads, wall_clock_for
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.stepping import running
from runcast.trace.workload_options import Options

WARMUP_CALLS = 2


def time_workload(task: dict[str, Any]) -> dict[str, Any]:
    try:
        device = find_torch_device(task["device"])
    except RuncastError as error:
        return {"refused": str(error)}
    budget = Budget(
        seconds=task["seconds"], uncertainty=0, warmup_calls=WARMUP_CALLS, warmup_seconds=task["seconds"] / 5
    )
    with torch_threads(task["threads"]):
        workload = load_workload(task["model"], options=Options.from_dict(task["options"]), weights=True)
        with running(workload, device) as step:
            samples = time_call(step, budget=budget, clock=wall_clock_for(device))
    on_cuda = device.type == "cuda"
    return {
        "seconds": samples.seconds,
        "options": workload.options.to_dict(),
        "params": sum(parameter.numel() for parameter in workload.module.parameters()),
        "notes": workload.notes,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if on_cuda else None,
        "versions": {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())} if on_cuda else {},
    }
