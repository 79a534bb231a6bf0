"""Runs llama.cpp's programs, and reads their figures."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import NamedTuple

MIB = 2**20
_ATTEMPTS = 10  # llama-fit-params may exit before its log is written, or write its table into a line of it
# llama.cpp's BLAS backend takes the host's products from a GPU, and makes llama-fit-params count a buffer twice.
# Builds for CUDA, ROCm, Vulkan and plain CPUs lack it, so it is switched off by a library that registers nothing.
_NO_BLAS = "void *ggml_backend_blas_reg(void) { return 0; }"


class Settings(NamedTuple):
    context: int = 4096  # of each sequence
    ubatch_size: int = 512
    flash_attention: bool = True
    cache_type: str = "f16"
    sequences: int = 1
    gpus: int = 0
    n_gpu_layers: int = 999
    n_cpu_moe: int = 0

    def arguments(self) -> list[object]:
        return [
            *("-c", self.context * self.sequences, "-np", self.sequences, "-ub", self.ubatch_size),
            *("-fa", "on" if self.flash_attention else "off", "-ctk", self.cache_type, "-ctv", self.cache_type),
            *("-ngl", self.n_gpu_layers, "-ncmoe", self.n_cpu_moe),
        ]


class LlamaCpp:
    def __init__(self, programs: Path, scratch: Path, vulkan_driver: Path | None) -> None:
        self.programs, library = programs, scratch / "no_blas.so"
        subprocess.run(["cc", "-shared", "-o", library, "-xc", "-"], input=_NO_BLAS, text=True, check=True)
        self.environment = os.environ | {"LD_PRELOAD": str(library), "VK_DRIVER_FILES": str(vulkan_driver or "none")}

    def run(self, program: str, *arguments: object, gpus: int = 0, until: str | None = None) -> str:
        """Its output, to its end or to the first line that has `until`."""
        # One software device can be listed several times.
        devices = {"GGML_VK_VISIBLE_DEVICES": ",".join("0" * gpus)} if gpus else {}
        command, log = [str(each) for each in (self.programs / program, *arguments)], ""
        with subprocess.Popen(command, env=self.environment | devices, stdout=PIPE, stderr=STDOUT) as process:
            for line in process.stdout or ():
                log += line.decode(errors="replace")
                if until and until.encode() in line:
                    process.kill()
                    return log
        if process.returncode or until:
            raise RuntimeError(f"{' '.join(command)} failed:\n{log[-2000:]}")
        return log

    def quantize(self, source: Path, target: Path | None, mix: str, importance: Path) -> tuple[dict[str, str], int]:
        """Each tensor's new type, and the bytes of all. With no `target` it is a dry run."""
        options = ["--imatrix", importance] if mix.startswith(("iq", "q2_k_s")) else []
        files = [source, target] if target else ["--dry-run", source]
        log = self.run("llama-quantize", *options, *files, mix)
        types = dict(re.findall(r"\] (\S+) +- \[.*-> +[\d.]+ MiB \((\w+)\)", log))
        return types, round(float(re.findall(r"quant size += +([\d.]+) MiB", log)[0]) * MIB)

    def loaded_buffers(self, model: Path, settings: Settings) -> Counter[tuple[str, str]]:
        """In MiB, by device and kind, as llama-server really allocates them."""
        socket = model.with_suffix(".sock")
        socket.unlink(missing_ok=True)
        arguments = ("-m", model, *settings.arguments(), "--host", socket, "--no-mmap", "-fit", "off", "-v")
        return _logged_buffers(self.run("llama-server", *arguments, gpus=settings.gpus, until="reserve took"))

    def planned_buffers(self, model: Path, settings: Settings) -> Counter[tuple[str, str]]:
        """The same with nothing allocated, for a model of any size. Weights and caches are rounded down to MiB."""
        arguments = ("-m", model, *settings.arguments(), "-fitp", "on", "-v")
        for _ in range(_ATTEMPTS):
            log = self.run("llama-fit-params", *arguments, gpus=settings.gpus)
            rows = re.findall(r"^(Host|Vulkan\d) (\d+) (\d+) \d+ $", log, re.MULTILINE)
            if "reserve took" in log and len(rows) == 1 + settings.gpus:
                break
        else:
            raise RuntimeError(f"llama-fit-params gave no figures for {settings}:\n{log[-2000:]}")
        sizes = _logged_buffers(log)
        for device, weights, cache in rows:
            sizes[_device(device), "model"] = int(weights)
            sizes[_device(device), "cache"] = int(cache)
        return sizes


def _logged_buffers(log: str) -> Counter[tuple[str, str]]:
    kinds = {"model": "model", "KV": "cache", "RS": "cache", "compute": "compute", "output": "compute"}
    sizes: Counter[tuple[str, str]] = Counter()
    for device, kind, size in re.findall(r"(\w+) +(\w+) buffer size = +([\d.]+) MiB", log):
        sizes[_device(device), kinds[kind]] += float(size)
    return sizes


def _device(name: str) -> str:
    return f"gpu{name[-1]}" if name[-1].isdigit() else "host"
