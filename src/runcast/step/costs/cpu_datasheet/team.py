"""The cores that PyTorch runs a kernel on, and how work is shared among them."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from runcast.hardware.device import Device
from runcast.hardware.processor import Cores, Processor


@cache
def efficiencies(table: str) -> dict[str, float]:
    document = tomllib.loads(Path(__file__).with_name("efficiencies.toml").read_text("utf-8"))
    return dict(document[table])


class KernelWork(NamedTuple):
    """The cycles that one core would spend, and the bytes that come from the memory or go to it."""

    compute_cycles: float
    memory_cycles: float
    memory_bytes: float
    setup_cycles: float = 0.0  # of the library's call, which no other core can share


@dataclass(frozen=True, slots=True)
class Team:
    """Equal threads, one on each core."""

    processor: Processor
    threads: int
    design: str
    hertz: float
    vector_bits: int
    bytes_per_second: float  # of all of them together

    def has(self, *instructions: str) -> bool:
        """Any of them."""
        return any(each in self.processor.instructions for each in instructions)

    def speedup(self, threads: float) -> float:
        return float(threads ** efficiencies("threads")["scaling_exponent"])

    def seconds(self, work: KernelWork) -> tuple[float, bool]:
        """Also gives whether the arithmetic takes most of that time."""
        rules, cycles = efficiencies("threads"), work.compute_cycles + work.memory_cycles
        busy = min(self.threads, max(1.0, cycles / rules["least_cycles_each"]))
        shared_cycles = min(cycles, cycles / self.speedup(busy) + rules["start_cycles"])
        on_cores, on_memory = shared_cycles / self.hertz, work.memory_bytes / self.bytes_per_second
        seconds = max(on_cores, on_memory) + work.setup_cycles / self.hertz
        return seconds, on_cores >= on_memory and work.compute_cycles >= work.memory_cycles


def team_of(device: Device, processor: Processor, clock_mhz: float | None = None) -> Team:
    """PyTorch gives each thread an equal part, so small cores either set the pace or are better left idle."""
    fastest, slowest = processor.cores[0], min(processor.cores, key=_rate)
    pace, threads = fastest, fastest.count
    if _rate(slowest) * processor.core_count > _rate(fastest) * fastest.count:
        pace, threads = slowest, processor.core_count
    reach = min(device.memory_bytes_per_second, processor.fabric_bytes_per_second or device.memory_bytes_per_second)
    return Team(
        processor=processor,
        threads=threads,
        design=pace.design,
        hertz=(clock_mhz or pace.clock_mhz) * 1e6,
        vector_bits=pace.vector_bits,
        bytes_per_second=processor.read_bytes_per_second or reach * efficiencies("threads")["share_of_bandwidth"],
    )


def _rate(cores: Cores) -> float:
    return cores.clock_mhz * cores.vector_bits
