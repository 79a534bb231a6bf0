"""Packages of GPU kernels that code does without, silently, where they are missing or cannot load."""

import sys
from itertools import takewhile
from types import ModuleType
from typing import Any

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.libraries.stand_in_modules import asking_frame, is_asked_by, is_installed
from runcast.sources.emulation.patching import on_import
from runcast.sources.emulation.user_code import UserCode, frames, module_of

# The layers of state-space and linear-attention models, which transformers otherwise spells out in plain torch.
_OF_MODELS = ("mamba_ssm", "causal_conv1d", "fla")
_PACKAGES = (
    *_OF_MODELS,
    *("apex", "xformers", "liger_kernel", "transformer_engine", "triton", "flashinfer", "sageattention", "natten"),
    *("cut_cross_entropy", "deep_gemm", "grouped_gemm", "megablocks", "quack", "flash_mla", "selective_scan_cuda"),
)


def note_missing_kernels(gpu: EmulatedGpu, code: UserCode) -> None:
    @on_import(*_PACKAGES)
    def take_note_back(module: ModuleType) -> None:
        gpu.recorder.notes.pop(_note(module.__name__), None)

    sys.meta_path.insert(0, _Listener(gpu, code))


class _Listener:
    """It finds nothing, and only learns what is looked for. Libraries look for much that they would not use."""

    def __init__(self, gpu: EmulatedGpu, code: UserCode) -> None:
        self._gpu, self._code = gpu, code

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name not in _PACKAGES or not (is_asked_by(self._code) or (name in _OF_MODELS and _is_in_a_model_file())):
            return
        if not is_installed(name) or _is_importing():
            self._gpu.note(_note(name))


def _note(package: str) -> str:
    return f"{package} could not be imported here, so the step is priced as the script runs without its kernels."


def _is_in_a_model_file() -> bool:
    return any(".modeling_" in module_of(frame) and ".models." in module_of(frame) for frame in frames())


def _is_importing() -> bool:
    """Whether the package is to be loaded, and not just looked for."""
    asking = asking_frame()
    machinery = takewhile(lambda frame: frame is not asking, frames())
    return any(frame.f_code.co_name == "_find_and_load" for frame in machinery)
