"""Describing this machine, with nothing that names its owner: no user, host name, path or serial number."""

import hashlib
import json
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from runcast.hardware.host_cpu import Cpu, describe_cpu

_LIBRARIES = ("runcast", "torch", "transformers", "timm", "numpy", "onnxruntime", "openvino")
_GOVERNOR = Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")


@dataclass(frozen=True, slots=True)
class HostGpu:
    name: str
    memory_bytes: int | None
    driver: str


@dataclass(frozen=True, slots=True)
class Host:
    cpu: Cpu
    memory_bytes: int
    gpus: tuple[HostGpu, ...]
    os: str
    governor: str | None
    libraries: Mapping[str, str]

    @property
    def hardware_id(self) -> str:
        """Identifies the machine's build: equal for machines that are alike, and unchanged by reboots and updates."""
        cpu = self.cpu
        # The kernel reserves a varying part of memory, so only its order of magnitude is stable.
        memory = (self.memory_bytes - 1).bit_length()
        build = [cpu.name, cpu.model, cpu.architecture, cpu.cores, cpu.threads, memory, [g.name for g in self.gpus]]
        return hashlib.sha256(json.dumps(build).encode()).hexdigest()[:12]

    def to_dict(self) -> dict[str, Any]:
        """Describes the host as plain JSON data."""
        return {"hardware_id": self.hardware_id, **json.loads(json.dumps(asdict(self)))}


@cache
def describe_host() -> Host:
    return Host(
        cpu=describe_cpu(),
        memory_bytes=psutil.virtual_memory().total,
        gpus=nvidia_gpus(),
        os=_operating_system(),
        governor=_governor(),
        libraries=_library_versions(),
    )


def parse_nvidia_smi(text: str) -> tuple[HostGpu, ...]:
    rows = [[cell.strip() for cell in line.rsplit(",", 2)] for line in text.splitlines() if line.count(",") >= 2]
    return tuple(HostGpu(name, int(mib) * 2**20 if mib.isdigit() else None, driver) for name, mib, driver in rows)


def nvidia_gpus() -> tuple[HostGpu, ...]:
    if (program := shutil.which("nvidia-smi")) is None:
        return ()
    query = [program, "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader,nounits"]
    try:
        return parse_nvidia_smi(subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout)
    except (OSError, subprocess.SubprocessError):  # the tool is installed, but no driver answers
        return ()


def _operating_system() -> str:
    # The rest of a kernel's release is free text, which can name who built it.
    release = re.match(r"[\d.]*", platform.mac_ver()[0] or platform.release())
    return f"{platform.system()} {release[0].rstrip('.') if release else ''}".strip()


def _governor() -> str | None:
    try:
        return _GOVERNOR.read_text().strip()
    except OSError:
        return None


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
