"""Kernels from the Hugging Face hub. Those of flash-attn are its stand-in, and need no download."""

import re
from types import ModuleType
from typing import Any, NoReturn

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.libraries import flash_attention
from runcast.sources.emulation.patching import always, around, assign, on_import

_FLASH_ATTENTION = re.compile(r"flash[-_]?att(?:n|ention)[-_]?(\d?)", re.IGNORECASE)
_LOADERS = ("get_kernel", "get_locked_kernel", "load_kernel")


def stand_in_for_hub_kernels(gpu: EmulatedGpu) -> None:
    @on_import("kernels")
    def installed(module: ModuleType) -> None:
        _divert(gpu, module)


def fill_kernels(gpu: EmulatedGpu, module: ModuleType) -> None:
    """Where the package `kernels` is not installed."""

    def missing(repo_id: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise FileNotFoundError(f"runcast has no stand-in for the hub's kernel {repo_id}")

    assign(module, **dict.fromkeys(_LOADERS, missing), has_kernel=always(False))
    _divert(gpu, module)


def flash_attention_module(gpu: EmulatedGpu, name: str) -> ModuleType:
    """`name` is that of the package with the same functions: flash_attn for version 2, flash_attn_interface for 3."""
    module = ModuleType(name)
    flash_attention.fill(module, gpu.refuse)
    assign(module, flash_attn_interface=module)
    return module


def _divert(gpu: EmulatedGpu, module: ModuleType) -> None:
    def note_missing(repo_id: str) -> None:
        gpu.note(f"The hub's kernel {repo_id} did not load here. The step is priced as the script runs without it.")

    @around(module, *_LOADERS)
    def load(original: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if found := _FLASH_ATTENTION.search(repo_id):
            return flash_attention_module(gpu, "flash_attn" if found[1] in ("", "2") else "flash_attn_interface")
        try:
            return original(repo_id, *args, **kwargs)
        except Exception:
            note_missing(repo_id)
            raise

    @around(module, "has_kernel")
    def has_kernel(original: Any, repo_id: str, *args: Any, **kwargs: Any) -> bool:
        is_there = False
        try:
            is_there = bool(_FLASH_ATTENTION.search(repo_id) or original(repo_id, *args, **kwargs))
        finally:
            if not is_there:
                note_missing(repo_id)
        return is_there
