"""The right clock for each kind of torch device, and torch's thread count."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from runcast.base.errors import RuncastError
from runcast.base.timing.clocks import WALL, Clock, WallClock
from runcast.base.timing.cores import check_threads
from runcast.hardware.host import describe_host


@dataclass(frozen=True, slots=True)
class CudaClock:
    """Events in the device's own queue. Making one does not wait, so the host runs ahead as usual."""

    device: torch.device

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def clock_for(device: torch.device | str) -> Clock:
    """Gives the clock for operators: CUDA events where there are some, else wall time."""
    device = torch.device(device)
    return CudaClock(device) if device.type == "cuda" else wall_clock_for(device)


def wall_clock_for(device: torch.device | str) -> Clock:
    """Gives the clock for whole steps, which runs until the device has finished, host work included."""
    device = torch.device(device)
    return WALL if device.type == "cpu" else WallClock(partial(torch.accelerator.synchronize, device))


def find_torch_device(name: str | None) -> torch.device:
    """Finds a torch device by name. None means this machine's accelerator if it has one, else its CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator is not None:
        present += [accelerator.type, *(f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))]
    if name.strip().lower() not in present:
        raise RuncastError(f'this machine has no torch device "{name}". It has: {", ".join(present)}.')
    return torch.device(name.strip().lower())


def device_title(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = describe_host().cpu.name
    return cpu if device.type == "cpu" else f"{cpu} {device.type}"


@contextmanager
def torch_threads(threads: int | None) -> Iterator[int]:
    """Yields the count in use. None leaves it as it is."""
    before = torch.get_num_threads()
    if threads is None:
        yield before
        return
    torch.set_num_threads(check_threads(threads))
    try:
        yield threads
    finally:
        torch.set_num_threads(before)
