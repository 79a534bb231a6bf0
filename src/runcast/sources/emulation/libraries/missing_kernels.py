"""Packages of GPU kernels that code does without, silently, where they are missing or cannot load."""

import linecache
import re
import sys
from functools import cache
from itertools import takewhile
from types import ModuleType
from typing import Any

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.libraries.stand_in_modules import asking_frame, is_asked_by, is_installed
from runcast.sources.emulation.patching import around, on_import
from runcast.sources.emulation.user_code import UserCode, frames
from runcast.sources.tracing.logical.scans import packages_stood_for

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

    @on_import("transformers.modeling_utils")
    def watch_models(module: Any) -> None:
        @around(module.PreTrainedModel, "post_init")
        def post_init(original: Any, model: Any) -> None:
            original(model)
            for package in _named_in(sys.modules.get(type(model).__module__)):
                if package not in sys.modules:
                    gpu.note(_note(package))

    sys.meta_path.insert(0, _Listener(gpu, code))


class _Listener:
    """It finds nothing, and only learns what is looked for. Libraries look for much that they would not use."""

    def __init__(self, gpu: EmulatedGpu, code: UserCode) -> None:
        self._gpu, self._code = gpu, code

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in _PACKAGES and is_asked_by(self._code) and (not is_installed(name) or _is_importing()):
            self._gpu.note(_note(name))


def _note(package: str) -> str:
    return f"{package} could not be imported here, so the step is priced as the script runs without its kernels."


@cache
def _named_in(model_file: ModuleType | None) -> list[str]:
    source = "".join(linecache.getlines(getattr(model_file, "__file__", None) or ""))
    named = [package for package in _OF_MODELS if re.search(rf"""(from |["']){package}\b""", source)]
    return [package for package in named if package not in packages_stood_for(vars(model_file))]


def _is_importing() -> bool:
    """Whether the package is to be loaded, and not just looked for."""
    asking = asking_frame()
    machinery = takewhile(lambda frame: frame is not asking, frames())
    return any(frame.f_code.co_name == "_find_and_load" for frame in machinery)
