"""Reads the trace in one file, or those of a folder of ranks."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Literal

from runcast.base.collector import collector_paused
from runcast.base.files.writing import StrPath
from runcast.sources.profiler.caveats import caveats
from runcast.sources.profiler.cpu_kernels import cpu_kernels
from runcast.sources.profiler.events import SortedEvents
from runcast.sources.profiler.gpu_names import catalogue_name
from runcast.sources.profiler.kineto_file import HOW_TO_RECORD, NoTraceError
from runcast.sources.profiler.linking import link
from runcast.sources.profiler.ranks import read_ranks
from runcast.sources.profiler.recorded import ProfiledGpu, ProfiledMemory, ProfilerTrace
from runcast.sources.profiler.steps import find_steps


def read_trace(path: StrPath) -> ProfilerTrace:
    """Of a folder, this gives the rank that the others wait for, with every rank's times in its `ranks`."""
    path = Path(path).expanduser()
    return read_ranks(path, read_file) if path.is_dir() else read_file(path)


def read_file(path: Path) -> ProfilerTrace:
    with collector_paused():
        events = SortedEvents(path)
        link(events)
        kernels = events.kernels or cpu_kernels(events.operators)
        if not kernels:
            raise NoTraceError(f"{path} holds no operators and no kernels of torch.profiler's. {HOW_TO_RECORD}")
        found = find_steps(kernels, events.operators, events.calls)
    busy: dict[int, float] = defaultdict(float)
    for kernel in events.kernels:
        busy[kernel.device] += kernel.seconds
    busiest = max(busy, key=busy.__getitem__, default=None)
    platform = _platform(events)
    gpu = _gpu(events, busiest)
    trace = ProfilerTrace(
        path=str(path),
        platform=platform,
        gpu=gpu,
        device=catalogue_name(gpu, {"cuda": "nvidia", "rocm": "amd"}.get(platform, "intel")) if gpu else None,
        rank=events.distributed.rank,
        world_size=events.distributed.world_size,
        steps=found.steps,
        steps_found_by=found.found_by,
        kernels=tuple(kernels),
        operators=tuple(events.operators),
        memory=_memory(events, busiest),
        has_shapes=any(operator.inputs for operator in events.operators),
        has_stacks=events.has_stacks,
    )
    return replace(trace, notes=(*found.notes, *caveats(trace, events)))


def _platform(events: SortedEvents) -> Literal["cuda", "rocm", "cpu", "other"]:
    if not events.kernels:
        return "cpu"
    names = {call.name for call in events.calls}
    if any(name.startswith("hip") for name in names) or any(gpu.warp_size == 64 for gpu in events.gpus):
        return "rocm"
    if any(name.startswith("cu") for name in names) or (not names and events.gpus):
        return "cuda"
    return "other"


def _memory(events: SortedEvents, index: int | None) -> ProfiledMemory | None:
    """torch and ROCm's tracer number the GPUs differently, so this takes the fullest."""
    if index is None:
        return events.memory.get(None)
    on_gpus = [memory for device, memory in events.memory.items() if device is not None]
    return max(on_gpus, key=lambda memory: memory.allocated_bytes, default=None)


def _gpu(events: SortedEvents, index: int | None) -> ProfiledGpu | None:
    """ROCm numbers its agents with the CPUs among them, so an index may name no GPU."""
    if index is None or not events.gpus:
        return None
    found = next((gpu for gpu in events.gpus if gpu.id == index), events.gpus[0])
    return ProfiledGpu(found.name, found.total_global_mem, found.num_sms, (found.compute_major, found.compute_minor))
