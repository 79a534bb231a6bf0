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


def flash_version(name: str) -> int | None:
    """2 or 3, for a name such as "kernels-community/flash-attn3" or "flash_attention_2". Later ones count as 3."""
    found = _FLASH_ATTENTION.search(name)
    return min(max(int(found[1] or 2), 2), 3) if found else None


def flash_attention_module(gpu: EmulatedGpu, version: int) -> ModuleType:
    module = ModuleType("flash_attn" if version == 2 else "flash_attn_interface")
    flash_attention.fill(module, gpu.refuse)
    assign(module, flash_attn_interface=module)
    return module


def _divert(gpu: EmulatedGpu, module: ModuleType) -> None:
    def note_missing(repo_id: str) -> None:
        gpu.note(f"The hub's kernel {repo_id} did not load here. The step is priced as the script runs without it.")

    @around(module, *_LOADERS)
    def load(original: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if version := flash_version(repo_id):
            return flash_attention_module(gpu, version)
        try:
            return original(repo_id, *args, **kwargs)
        except Exception:
            note_missing(repo_id)
            raise

    @around(module, "has_kernel")
    def has_kernel(original: Any, repo_id: str, *args: Any, **kwargs: Any) -> bool:
        is_there = False
        try:
            is_there = bool(flash_version(repo_id) or original(repo_id, *args, **kwargs))
        finally:
            if not is_there:
                note_missing(repo_id)
        return is_there
