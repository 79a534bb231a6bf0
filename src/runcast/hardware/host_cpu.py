"""Describing this machine's processor, x86 or Arm."""

import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
# The kernel's flag, and the name that people know it by; the widest last.
_VECTOR_FLAGS = {
    "sse4_2": "SSE4.2",
    "avx": "AVX",
    "fma": "FMA",
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512f": "AVX-512",
    "avx512_vnni": "AVX-512 VNNI",
    "avx512_bf16": "AVX-512 BF16",
    "avx512_fp16": "AVX-512 FP16",
    "amx_tile": "AMX",
    "neon": "NEON",
    "asimd": "NEON",
    "asimddp": "DotProd",
    "i8mm": "I8MM",
    "bf16": "BF16",
    "sve": "SVE",
    "sve2": "SVE2",
    "sme": "SME",
}
# On Arm, Linux gives only the numbers of the designer and the core.
_ARM_CORES = {
    "0x41:0xd03": "Arm Cortex-A53",
    "0x41:0xd05": "Arm Cortex-A55",
    "0x41:0xd08": "Arm Cortex-A72",
    "0x41:0xd0b": "Arm Cortex-A76",
    "0x41:0xd0c": "Arm Neoverse N1",
    "0x41:0xd40": "Arm Neoverse V1",
    "0x41:0xd49": "Arm Neoverse N2",
    "0x41:0xd4f": "Arm Neoverse V2",
}
_MAC_CACHES = {"L1": "hw.l1dcachesize", "L2": "hw.l2cachesize", "L3": "hw.l3cachesize"}


@dataclass(frozen=True, slots=True)
class Cpu:
    """A processor, as the system describes it.

    `model` is the maker's number for the design, which tells apart virtual machines that share a vague name.
    """

    name: str
    model: str
    architecture: str
    cores: int
    threads: int
    vector_instructions: tuple[str, ...]
    cache_bytes: Mapping[str, int]  # one instance of each level's data cache; empty where the system does not say


def describe_cpu() -> Cpu:
    architecture = _ARCHITECTURES.get(platform.machine().lower(), platform.machine().lower())
    name, model = platform.processor() or architecture, ""
    vectors: tuple[str, ...] = ("NEON",) if architecture == "aarch64" else ()
    caches: dict[str, int] = {}
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        name, model, vectors = parse_cpuinfo(cpuinfo.read_text(errors="replace"))
        caches = read_caches(Path("/sys/devices/system/cpu/cpu0/cache"))
    elif sys.platform == "darwin":
        name = sysctl("machdep.cpu.brand_string")
        caches = {level: int(size) for level, key in _MAC_CACHES.items() if (size := sysctl(key)).isdigit()}
    threads = psutil.cpu_count() or 1
    cores = psutil.cpu_count(logical=False) or threads
    return Cpu(name or architecture, model, architecture, cores, threads, vectors, caches)


def parse_cpuinfo(text: str) -> tuple[str, str, tuple[str, ...]]:
    """The name, the model and the vector instructions in Linux's /proc/cpuinfo."""
    cpus = [dict(re.findall(r"^(.+?)[ \t]*:[ \t]*(.*)$", block, re.MULTILINE)) for block in text.split("\n\n")]
    first = cpus[0]
    flags = set((first.get("flags") or first.get("Features", "")).split())
    vectors = tuple(dict.fromkeys(known for flag, known in _VECTOR_FLAGS.items() if flag in flags))
    if parts := list(
        dict.fromkeys(f"{cpu.get('CPU implementer')}:{cpu['CPU part']}" for cpu in cpus if "CPU part" in cpu)
    ):
        return " + ".join(_ARM_CORES.get(part, f"Arm core {part}") for part in parts), "+".join(parts), vectors
    model = "-".join(first[key] for key in ("vendor_id", "cpu family", "model") if key in first)
    return " ".join(first.get("model name", "").split()), model, vectors


def read_caches(folder: Path) -> dict[str, int]:
    sizes = {}
    for cache in sorted(folder.glob("index*")):
        try:
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
        except OSError:  # many Arm kernels list a cache without its size
            continue
        if kind != "Instruction" and (match := re.fullmatch(r"(\d+)([KM]?)", size)):
            sizes[f"L{level}"] = int(match[1]) * {"": 1, "K": 2**10, "M": 2**20}[match[2]]
    return sizes


def sysctl(key: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", key], capture_output=True, text=True, check=False).stdout.strip()
