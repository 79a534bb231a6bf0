"""llama.cpp, and the programs that are built on it, such as Ollama and LM Studio."""

import re

from runcast.base.errors import RuncastError
from runcast.runtimes.local.setup import LocalSetup
from runcast.runtimes.local_facts import NEWEST_ERA, CommandModel, LocalEngine, StartCommand
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.shell_words import Flags, command_line

_UBATCH_SIZE, _BATCH_SIZE = 512, 2048
# By this build, of October 2025, the GPU backends had fused a layer's small operators and tuned their kernels for
# experts, and CPUs repacked K-quants for their matrix kernels.
_FIRST_CURRENT_BUILD, _OLDER_ERA = 6850, "older"
_ANY_FILE = "MODEL.gguf"


def _era_of(version: str | None, on_cpu: bool) -> str:
    if version is None:
        return NEWEST_ERA
    text = version.strip().lower()
    if re.fullmatch(r"llamafile[ -]?0\.[0-9](\.\d+)?", text):  # a llama.cpp of 2024, with fast CPU kernels of its own
        return NEWEST_ERA if on_cpu else _OLDER_ERA
    if not (build := re.fullmatch(r"b?(\d{3,6})", text)):
        raise RuncastError(f'cannot read "{version[:100]}" as a build of llama.cpp. Write it like b7941.')
    return NEWEST_ERA if int(build[1]) >= _FIRST_CURRENT_BUILD else _OLDER_ERA


def _command(model: CommandModel, setup: LocalSetup, layers: int) -> StartCommand:
    flags: Flags = {"hf-repo" if model.is_on_hub else "model": model.location or _ANY_FILE}
    flags |= {"ctx-size": setup.context * setup.sequences, "parallel": setup.sequences}
    flags["n-gpu-layers"] = min(setup.n_gpu_layers, layers + 1) if setup.gpus else 0
    if setup.n_cpu_moe:
        flags["n-cpu-moe"] = setup.n_cpu_moe
    if setup.n_cpu_moe or flags["n-gpu-layers"] <= layers:
        flags["threads"] = setup.threads
    flags["flash-attn"] = "on" if setup.flash_attention else "off"
    if setup.cache_type != "f16":
        flags |= {"cache-type-k": setup.cache_type, "cache-type-v": setup.cache_type}
    if setup.ubatch_size != _UBATCH_SIZE:
        flags["ubatch-size"] = setup.ubatch_size
    if setup.ubatch_size > _BATCH_SIZE:
        flags["batch-size"] = setup.ubatch_size
    notes = () if model.location else (f"{_ANY_FILE} stands for a {model.quantize.upper()} file of {model.name}.",)
    return StartCommand(command_line(["llama-server"], flags), notes)


RUNTIMES = [
    Runtime(
        name="llama.cpp",
        local=LocalEngine(
            backends={
                "cpu": ("cpu",),
                "nvidia": ("cuda", "vulkan"),
                "apple": ("metal",),
                "amd": ("vulkan", "rocm"),
                "intel": ("vulkan", "sycl"),
                "unknown": ("vulkan", "cuda", "rocm", "sycl", "metal"),
            },
            ubatch_size=_UBATCH_SIZE,
            splits=True,
            era_of=_era_of,
            command=_command,
        ),
    )
]
