"""What this machine says of itself, and how much of it this process may use."""

import math
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from runcast.base.timing.cores import physical_cores
from runcast.hardware.host import HostGpu, nvidia_gpus
from runcast.hardware.host_cpu import Cpu, describe_cpu, sysctl


@dataclass(frozen=True, slots=True, kw_only=True)
class System:
    """A figure that the system does not tell is 0 or empty."""

    cpu: Cpu
    usable_cores: int  # physical ones
    memory_bytes: int
    peak_clock_mhz: float = 0.0
    board: str = ""  # such as "Raspberry Pi 5 Model B Rev 1.0"
    nvidia_gpus: tuple[HostGpu, ...] = ()
    gpu_cores: int = 0  # of a Mac
    set_aside_bytes: int = 0  # that the firmware gave to integrated graphics, and that `memory_bytes` lacks
    gpu_limit_bytes: int = 0  # what the system is set to let integrated graphics take


@cache
def describe_system() -> System:
    return _mac() if sys.platform == "darwin" else linux_system(Path("/"))


def _mac() -> System:
    cpu, limit_mib = describe_cpu(), sysctl("iogpu.wired_limit_mb")
    query = ["/usr/sbin/ioreg", "-r", "-c", "AGXAccelerator", "-d", "1"]
    registry = subprocess.run(query, capture_output=True, text=True, errors="replace", check=False).stdout
    gpu_cores = re.search(r'"gpu-core-count" = (\d+)', registry)
    return System(
        cpu=cpu,
        usable_cores=cpu.cores,
        memory_bytes=psutil.virtual_memory().total,
        gpu_cores=int(gpu_cores[1]) if gpu_cores else 0,
        gpu_limit_bytes=int(limit_mib) * 2**20 if limit_mib.isdigit() else 0,
    )


def linux_system(root: Path) -> System:
    """Any system that lacks Linux's files under `root` gives what psutil knows."""
    cpu = describe_cpu()
    cores = min([cpu.cores, len(physical_cores()), *(math.ceil(quota) for quota in _cpu_quotas(root))])
    clocks_khz = [_number(path) for path in root.glob("sys/devices/system/cpu/cpufreq/policy*/cpuinfo_max_freq")]
    set_aside, lent = _integrated_radeon_bytes(root)
    return System(
        cpu=cpu,
        usable_cores=cores,
        memory_bytes=min([psutil.virtual_memory().total, *_memory_limits(root)]),
        peak_clock_mhz=max(clocks_khz, default=0) / 1000,
        board=_text(root / "proc/device-tree/model").strip("\0"),
        nvidia_gpus=nvidia_gpus(),
        set_aside_bytes=set_aside,
        gpu_limit_bytes=set_aside + lent,
    )


def _integrated_radeon_bytes(root: Path) -> tuple[int, int]:
    """What is set aside for it, and what it may borrow besides. Of two Radeons, neither is known to be it."""
    cards = list(root.glob("sys/class/drm/card*/device/mem_info_vram_total"))
    if len(cards) != 1:
        return 0, 0
    return _number(cards[0]), _number(cards[0].with_name("mem_info_gtt_total"))


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for folder in _control_groups(root, "cpu"):
        quota, _, period = _text(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = _text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # no limit is "max" or -1
            yield int(quota) / int(period)


def _memory_limits(root: Path) -> Iterator[int]:
    for folder in _control_groups(root, "memory"):
        if limit := _number(folder / "memory.max") or _number(folder / "memory.limit_in_bytes"):
            yield limit


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits all hold, in either version."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
            yield from (mount / each for each in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int:
    return int(text) if (text := _text(path)).isdigit() else 0
